// A workgroup takes one tile after another. The next one's first step sets off before this one's last is
// multiplied, and so ahead of its stores, which would hold the loads up.
//
// Generated: TILES.
FUNCTION void OWN(run)(ROW_PARAMETER, Index group) {
    Corner next = corner_of(ROW, group);
    Fetched_a a;
    Fetched_b b;
    fetch_a(ROW, next.batch, next.m, 0, false, a);
    fetch_b(ROW, next.batch, next.n, 0, false, b);
    ROLLED for (Index number = group; number < TILES; number += GROUPS) {
        Corner corner = next;
        Sums sums[M_FRAGMENTS * N_FRAGMENTS];
        UNROLLED for (u32 k = 0u; k < M_FRAGMENTS * N_FRAGMENTS; ++k) sums[k] = no_sums();
        share_a(ROW, corner.m, 0, false, stage_of(0), a);
        share_b(ROW, corner.n, 0, false, stage_of(0), b);
#if STEADY_END > 1
        ROLLED for (int step = 0; step < STEADY_END - 1; ++step) {
            advance(ROW, corner, step, true, WHOLE_TILE, sums);
        }
#endif
#if STEPS > 1 && STEPS > STEADY_END
        advance(ROW, corner, STEPS - 2, false, WHOLE_TILE, sums);
#endif
        next = corner_of(ROW, min(number + GROUPS, TILES - 1));
        fetch_a(ROW, next.batch, next.m, 0, false, a);
        fetch_b(ROW, next.batch, next.n, 0, false, b);
        BARRIER();
        multiply_step(stage_of(0), sums);
        BARRIER();
        store_sums(ROW, corner.batch, corner.m, corner.n, sums);
        BARRIER();
    }
}
