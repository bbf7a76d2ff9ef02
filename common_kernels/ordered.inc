// Stores that may meet, made in order: each thread owns the destinations of one item. A long walk takes
// several dispatches of STEPS each, which keeps every one within the drivers' limits.
//
// Generated: STEPS, item_count, step_count, part, store_step.
FUNCTION void OWN(run)(ROW_PARAMETER, Index group) {
    Index item = group * THREADS + Index(THREAD);
    if (item >= OWN(item_count)(ROW)) return;
    Index first = OWN(part)(ROW) * STEPS, end = min(first + STEPS, OWN(step_count)(ROW));
    for (Index turn = first; turn < end; ++turn) OWN(store_step)(ROW, item, turn);
}
