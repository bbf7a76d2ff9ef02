// The register-tiled product. Each turn brings DEPTH terms of both sides into shared memory, as panels with
// m or n fastest. Nothing waits for memory: while a thread multiplies one term it reads the next from shared
// memory, and the next turn's panels are on their way from global memory.
//
// Generated: DEPTH, TURNS, REST, DOWN, ACROSS and STACKED (threads), A_PITCH, B_PITCH, finish; for the whole
// turns Prepared, prepare, Fetched, fetch and share_panels; for the terms that they leave over, share_rest.
#define RUN (16 / TOTAL_BYTES)

// A thread's rows and columns come in runs of a chunk, interleaved with those of the other threads.
FUNCTION OWN(Term) OWN(shared_term)(u32 down, u32 across, int k) {
    OWN(Term) term;
    UNROLLED for (int run = 0; run < ROWS / RUN; ++run) {
        Chunk chunk = shared128(down * 16u, u32(k * A_PITCH + run * DOWN * 16));
        UNROLLED for (int i = 0; i < RUN; ++i) term.a[run * RUN + i] = OWN(lane)(chunk, i);
    }
    UNROLLED for (int run = 0; run < COLUMNS / RUN; ++run) {
        Chunk chunk = shared128(across * 16u, u32(DEPTH * A_PITCH + k * B_PITCH + run * ACROSS * 16));
        UNROLLED for (int j = 0; j < RUN; ++j) term.b[run * RUN + j] = OWN(lane)(chunk, j);
    }
    return term;
}

FUNCTION void OWN(run)(ROW_PARAMETER, Index group) {
    // Four neighbouring threads form a square: shared memory serves a chunk to two neighbours as one read.
    // They are not STACKED where a whole subgroup should store along one row.
    u32 down = THREAD / (STACKED * ACROSS) * STACKED + THREAD % STACKED, across = THREAD / STACKED % ACROSS;

    OWN(Sums) sums = OWN(empty_sums)();
#if TURNS
    OWN(Prepared) prepared;
    OWN(Fetched) fetched;
    OWN(prepare)(ROW, group, prepared);
    OWN(fetch)(ROW, prepared, Index(0), fetched);
#endif

#if REST
    // These come first and apart, so that no turn need mind the end of k.
    OWN(share_rest)(ROW, group);
    BARRIER();
    ROLLED for (int k = 0; k < REST; ++k) sums = OWN(add_term)(sums, OWN(shared_term)(down, across, k));
    if (TURNS > 0) BARRIER();
#endif

#if TURNS
    OWN(share_panels)(ROW, prepared, fetched);
    if (TURNS > 1) OWN(fetch)(ROW, prepared, Index(1), fetched);
    BARRIER();
    OWN(Term) next = OWN(shared_term)(down, across, 0);
    ROLLED for (int turn = 0; turn < TURNS; ++turn) {
        UNROLLED for (int k = 1; k <= DEPTH; ++k) {
            if (k == DEPTH && TURNS > 1) {
                // After the last turn this shares the same panels again, and nothing multiplies them.
                BARRIER();
                OWN(share_panels)(ROW, prepared, fetched);
                BARRIER();
                // A compiler delays loads to save registers, but not into the loop's next turn.
                if (turn + 2 < TURNS) OWN(fetch)(ROW, prepared, Index(turn + 2), fetched);
            }
            OWN(Term) term = next;
            next = OWN(shared_term)(down, across, k % DEPTH);
            sums = OWN(add_term)(sums, term);
        }
    }
#endif
    OWN(finish)(ROW, group, Index(down), Index(across), sums);
}

#undef RUN
