// The tensor-core product. While one step's tiles are multiplied, a later step's are on their way to shared
// memory.
//
// Generated: the sizes; Batch, open_batch.
#define STEPS ((TERMS + DEPTH - 1) / DEPTH)
#if STAGES > 1
#define AHEAD (STAGES - 1)
#else
#define AHEAD 1
#endif

struct Corner { Batch batch; Index m; Index n; };

FUNCTION u32 stage_of(int step) { return OWN_TEAM * TEAM_BYTES + u32(step) % STAGES * STAGE_BYTES; }

FUNCTION void multiply_step(u32 stage, UPDATED_ARRAY(Sums) sums[M_FRAGMENTS * N_FRAGMENTS]) {
    UNROLLED for (u32 k = 0u; k < DEPTH; k += FRAGMENT_K) {
        Fragment_b b[N_FRAGMENTS];
        UNROLLED for (u32 j = 0u; j < N_FRAGMENTS; ++j) b[j] = fragment_b(stage, OWN_COLUMN + j * FRAGMENT_N, k);
        UNROLLED for (u32 i = 0u; i < M_FRAGMENTS; ++i) {
            Fragment_a a = fragment_a(stage, OWN_ROW + i * FRAGMENT_M, k);
            UNROLLED for (u32 j = 0u; j < N_FRAGMENTS; ++j) {
                sums[i * N_FRAGMENTS + j] = multiply_fragments(a, b[j], sums[i * N_FRAGMENTS + j]);
            }
        }
    }
}

// Multiplies one step and stages a later one. A steady step needs no test: both exist, and are whole.
FUNCTION void advance(ROW_PARAMETER, Corner corner, int step, bool steady,
                      UPDATED_ARRAY(Sums) sums[M_FRAGMENTS * N_FRAGMENTS]) {
    int later = step + AHEAD;
    bool multiplies = steady || step >= 0, stages = steady || later < STEPS;
    // Loads into registers start before the barrier, so that no compiler can put them off. But loads that
    // must mind a buffer's ends would hold too many registers while the fragments are multiplied.
    bool early = steady || ALIGNED;
    Fetched_a a;
    Fetched_b b;
    if (stages && early) {
        fetch_a(ROW, corner.batch, corner.m, later, steady, a);
        fetch_b(ROW, corner.batch, corner.n, later, steady, b);
    }
    if (multiplies) {
        AWAIT_COPIES(AHEAD - 1);
        BARRIER();
    }
    if (stages) {
        copy_a(ROW, corner.batch, corner.m, later, steady, stage_of(later));
        copy_b(ROW, corner.batch, corner.n, later, steady, stage_of(later));
    }
    COMMIT_COPIES();
    if (multiplies) multiply_step(stage_of(step), sums);
    if (stages && !early) {
        fetch_a(ROW, corner.batch, corner.m, later, steady, a);
        fetch_b(ROW, corner.batch, corner.n, later, steady, b);
    }
    if (STAGES == 1 && multiplies && stages) BARRIER();
    if (stages) {
        share_a(ROW, corner.m, later, steady, stage_of(later), a);
        share_b(ROW, corner.n, later, steady, stage_of(later), b);
    }
}

FUNCTION Corner corner_of(ROW_PARAMETER, Index tile_number) {
    Count m_tiles = Count((ROWS - 1) / (DOWN * SUBGROUP_ROWS) + 1);
    Count n_tiles = Count((COLUMNS - 1) / (ACROSS * SUBGROUP_COLUMNS) + 1);
    Count batch = Count(tile_number) / (m_tiles * n_tiles), rest = Count(tile_number) % (m_tiles * n_tiles);
    Corner corner;
    corner.m = Index(rest / n_tiles) * (DOWN * SUBGROUP_ROWS);
    corner.n = Index(rest % n_tiles) * (ACROSS * SUBGROUP_COLUMNS);
    open_batch(ROW, Index(batch) * TEAMS + Index(OWN_TEAM), corner.batch);
    return corner;
}

#if PERSISTENT
// A workgroup takes one tile after another. The next one's first step sets off before this one's last is
// multiplied, and so ahead of its stores, which would hold the loads up.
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
        ROLLED for (int step = 0; step < STEADY_END - 1; ++step) advance(ROW, corner, step, true, sums);
#endif
#if STEPS > 1 && STEPS > STEADY_END
        advance(ROW, corner, STEPS - 2, false, sums);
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
#else
FUNCTION void OWN(run)(ROW_PARAMETER, Index group) {
    Corner corner = corner_of(ROW, group);
    Sums sums[M_FRAGMENTS * N_FRAGMENTS];
    UNROLLED for (u32 k = 0u; k < M_FRAGMENTS * N_FRAGMENTS; ++k) sums[k] = no_sums();
#if STEPS == 1
    advance(ROW, corner, -1, false, sums);
    advance(ROW, corner, 0, false, sums);
#else
    ROLLED for (int step = -AHEAD; step < STEPS; ++step) {
#if STEADY_END > AHEAD
        if (step == 0) {
            ROLLED for (; step < STEADY_END - AHEAD; ++step) advance(ROW, corner, step, true, sums);
        }
#endif
        advance(ROW, corner, step, false, sums);
    }
#endif
    BARRIER();
    store_sums(ROW, corner.batch, corner.m, corner.n, sums);
}
#endif
