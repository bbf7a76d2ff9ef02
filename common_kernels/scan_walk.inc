// A recurrence whose state stays in registers: each thread takes its lanes through all of time. Threads may
// be few, so each has the loads of DEPTH turns in flight while it computes the DEPTH turns before them.
//
// Generated: DEPTH, item_count, turn_count, State, Held, start, load_turn, take_turn, finish.
FUNCTION void OWN(run)(ROW_PARAMETER, Index group) {
    Index item = group * THREADS + Index(THREAD), turns = OWN(turn_count)(ROW);
    if (item >= OWN(item_count)(ROW)) return;
    OWN(State) state = OWN(start)(ROW, item);
    OWN(Held) now[DEPTH], next[DEPTH];
    // Past the end the last turn is loaded again, which costs less than a branch between loads.
    UNROLLED for (int k = 0; k < DEPTH; ++k) OWN(load_turn)(ROW, item, min(Index(k), turns - 1), next[k]);
    ROLLED for (Index first = 0; first < turns; first += DEPTH) {
        UNROLLED for (int k = 0; k < DEPTH; ++k) {
            now[k] = next[k];
            OWN(load_turn)(ROW, item, min(first + DEPTH + k, turns - 1), next[k]);
        }
        UNROLLED for (int k = 0; k < DEPTH; ++k) {
            state = OWN(take_turn)(ROW, first + k, first + k < turns, state, now[k]);
        }
    }
    OWN(finish)(ROW, item, state);
}
