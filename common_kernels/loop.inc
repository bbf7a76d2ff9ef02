// A sequential loop. A workgroup, or a team of them, carries its slices through STEPS iterations, with
// their state in shared memory, the loads that never change in registers, and the next inputs on their way.
//
// Generated: STEPS, LIMITED, iteration_count, part, fill_images, Held, hold, Fetched, fetch, iterate.
FUNCTION void OWN(run)(ROW_PARAMETER, Index group) {
    Index first = OWN(part)(ROW) * STEPS, last = min(first + STEPS, OWN(iteration_count)(ROW)) - 1;
    if (LIMITED != 0 && last < first) return;  // only where needed: it slows the loop by a tenth
    OWN(Held) held;
    OWN(Fetched) next;
    OWN(hold)(ROW, group, held);
    OWN(fetch)(ROW, group, first, next);
    OWN(fill_images)(ROW, group);
    TEAM_BARRIER();
    ROLLED for (Index iteration = first; iteration <= last; ++iteration) {
        OWN(Fetched) fetched = next;
        OWN(fetch)(ROW, group, min(iteration + 1, last), next);
        OWN(iterate)(ROW, group, iteration, iteration == last, held, fetched);
    }
    TEAM_BARRIER();  // a block's shared memory must outlast the others' stores to it
}
