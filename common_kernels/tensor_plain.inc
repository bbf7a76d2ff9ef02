// A workgroup takes one tile, whose sides come through registers by plain loads. Each kind of step has its own
// code, which spares registers. A tile that holds only the last few rows or columns multiplies only those.
#define ADVANCE_STEADILY(part) \
    ROLLED for (; step < STEADY_END - 1; ++step) advance(ROW, corner, step, true, part, sums)

MULTIPLYING(multiply_last_step, M_FRAGMENTS, N_FRAGMENTS, TERMS - (STEPS - 1) * DEPTH)

FUNCTION void OWN(run)(ROW_PARAMETER, Index group) {
    // Backwards, since the end of what the launch before wrote is still in the cache.
    Corner corner = corner_of(ROW, GROUPS - 1 - group);
    Sums sums[M_FRAGMENTS * N_FRAGMENTS];
    UNROLLED for (u32 k = 0u; k < M_FRAGMENTS * N_FRAGMENTS; ++k) sums[k] = no_sums();
    advance(ROW, corner, -1, false, WHOLE_TILE, sums);
    int step = 0;
#if FEW_LAST_COLUMNS
    if (corner.n + ACROSS * SUBGROUP_COLUMNS > COLUMNS) { ADVANCE_STEADILY(FIRST_COLUMNS); }
#endif
#if FEW_LAST_ROWS
    if (corner.m + DOWN * SUBGROUP_ROWS > ROWS) { ADVANCE_STEADILY(FIRST_ROWS); }
#endif
    ADVANCE_STEADILY(WHOLE_TILE);
#if STEPS > STEADY_END
    advance(ROW, corner, STEPS - 2, false, WHOLE_TILE, sums);
#endif
    BARRIER();
    multiply_last_step(stage_of(0), sums);
    BARRIER();
    store_sums(ROW, corner.batch, corner.m, corner.n, sums);
}
