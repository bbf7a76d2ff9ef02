// The register-tiled product. Each turn brings DEPTH terms of both sides into shared memory, as panels with
// m or n fastest. Nothing waits for memory: while a thread multiplies one term it reads the next from shared
// memory, and the next turn's panels are on their way from global memory.
//
// Generated: DEPTH, TURNS, DOWN and ACROSS (threads), A_PITCH, B_PITCH, Prepared, prepare, Fetched, fetch,
// share_panels, finish.
#define RUN (16 / TOTAL_BYTES)
#define STAGE_BYTES (DEPTH * (A_PITCH + B_PITCH))

// A thread's rows and columns come in runs of a chunk, interleaved with those of the other threads.
FUNCTION OWN(Term) OWN(shared_term)(u32 stage, u32 down, u32 across, int k) {
    OWN(Term) term;
    UNROLLED for (int run = 0; run < ROWS / RUN; ++run) {
        Chunk chunk = shared128(stage + down * 16u, u32(k * A_PITCH + run * DOWN * 16));
        UNROLLED for (int i = 0; i < RUN; ++i) term.a[run * RUN + i] = OWN(lane)(chunk, i);
    }
    UNROLLED for (int run = 0; run < COLUMNS / RUN; ++run) {
        Chunk chunk = shared128(stage + across * 16u, u32(DEPTH * A_PITCH + k * B_PITCH + run * ACROSS * 16));
        UNROLLED for (int j = 0; j < RUN; ++j) term.b[run * RUN + j] = OWN(lane)(chunk, j);
    }
    return term;
}

FUNCTION void OWN(run)(ROW_PARAMETER, Index group) {
    // Four neighbouring threads form a square: shared memory serves a chunk to two neighbours as one read.
    u32 down = THREAD / (2 * ACROSS) * 2 + THREAD % 2, across = THREAD / 2 % ACROSS;

    OWN(Prepared) prepared;
    OWN(Fetched) fetched;
    OWN(prepare)(ROW, group, prepared);
    OWN(fetch)(ROW, prepared, Index(0), fetched);
    u32 stage = 0u;
    OWN(share_panels)(ROW, prepared, fetched, stage);
    if (TURNS > 1) OWN(fetch)(ROW, prepared, Index(1), fetched);
    BARRIER();

    OWN(Sums) sums = OWN(empty_sums)();
    OWN(Term) next = OWN(shared_term)(stage, down, across, 0);
    ROLLED for (int turn = 0; turn < TURNS; ++turn) {
        UNROLLED for (int k = 1; k <= DEPTH; ++k) {
            if (k == DEPTH) {
                // After the last turn this shares the same panels again, and nothing multiplies them.
                stage = STAGE_BYTES - stage;
                OWN(share_panels)(ROW, prepared, fetched, stage);
                BARRIER();
                // A compiler delays loads to save registers, but not into the loop's next turn.
                if (turn + 2 < TURNS) OWN(fetch)(ROW, prepared, Index(turn + 2), fetched);
            }
            OWN(Term) term = next;
            next = OWN(shared_term)(stage, down, across, k % DEPTH);
            sums = OWN(add_term)(sums, term);
        }
    }
    OWN(finish)(ROW, group, Index(down), Index(across), sums);
}

#undef RUN
#undef STAGE_BYTES
