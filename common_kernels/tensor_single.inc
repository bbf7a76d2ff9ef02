// A workgroup takes one tile. Its first and last steps share their code, which realigning makes long.
FUNCTION void OWN(run)(ROW_PARAMETER, Index group) {
    Corner corner = corner_of(ROW, group);
    Sums sums[M_FRAGMENTS * N_FRAGMENTS];
    UNROLLED for (u32 k = 0u; k < M_FRAGMENTS * N_FRAGMENTS; ++k) sums[k] = no_sums();
#if STEPS == 1
    advance(ROW, corner, -1, false, WHOLE_TILE, sums);
    advance(ROW, corner, 0, false, WHOLE_TILE, sums);
#else
    ROLLED for (int step = -AHEAD; step < STEPS; ++step) {
#if STEADY_END > AHEAD
        if (step == 0) {
            ROLLED for (; step < STEADY_END - AHEAD; ++step) advance(ROW, corner, step, true, WHOLE_TILE, sums);
        }
#endif
        advance(ROW, corner, step, false, WHOLE_TILE, sums);
    }
#endif
    BARRIER();
    store_sums(ROW, corner.batch, corner.m, corner.n, sums);
}
