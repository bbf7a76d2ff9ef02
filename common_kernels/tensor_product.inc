// The tensor-core product. While one step's tiles are multiplied, a later step's are on their way to shared
// memory. The sums then leave through shared memory too, so that neighbouring threads store neighbours.
//
// Generated: the sizes; Batch, open_batch; Held, load_item, store_item.
#define STEPS ((TERMS + DEPTH - 1) / DEPTH)
#if STAGES > 1
#define AHEAD (STAGES - 1)
#else
#define AHEAD 1
#endif
#define OWN_ROW (OWN_SUBGROUP / ACROSS * SUBGROUP_ROWS)
#define OWN_COLUMN (OWN_SUBGROUP % ACROSS * SUBGROUP_COLUMNS)
#define STRIP_ITEMS (FRAGMENT_M * SUBGROUP_COLUMNS / VECTOR)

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

// The epilogue of one row of a subgroup's fragments. A thread starts the loads of several items together.
FUNCTION void store_strip(ROW_PARAMETER, Batch batch, Index m, Index n, u32 strip) {
    ROLLED for (u32 first = 0u; first < STRIP_ITEMS; first += TOGETHER * SUBGROUP) {
        Held held[TOGETHER];
        UNROLLED for (u32 k = 0u; k < TOGETHER; ++k) {
            u32 item = first + k * SUBGROUP + LANE_NUMBER;
            bool present = STRIP_ITEMS % (TOGETHER * SUBGROUP) == 0 || item < STRIP_ITEMS;
            if (!present) item = 0u;
            u32 down = item / (SUBGROUP_COLUMNS / VECTOR), across = item % (SUBGROUP_COLUMNS / VECTOR);
            u32 at = strip + down * STRIP_PITCH + across * (4u * VECTOR);
            load_item(ROW, batch, m + Index(down), n / VECTOR + Index(across), at, present, held[k]);
        }
        UNROLLED for (u32 k = 0u; k < TOGETHER; ++k) store_item(ROW, held[k]);
    }
}

FUNCTION void OWN(run)(ROW_PARAMETER, Index group) {
    Count m_tiles = Count((ROWS - 1) / (DOWN * SUBGROUP_ROWS) + 1);
    Count n_tiles = Count((COLUMNS - 1) / (ACROSS * SUBGROUP_COLUMNS) + 1);
    Count batch = Count(group) / (m_tiles * n_tiles), rest = Count(group) % (m_tiles * n_tiles);
    Corner corner;
    corner.m = Index(rest / n_tiles) * (DOWN * SUBGROUP_ROWS);
    corner.n = Index(rest % n_tiles) * (ACROSS * SUBGROUP_COLUMNS);
    open_batch(ROW, Index(batch) * TEAMS + Index(OWN_TEAM), corner.batch);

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
    u32 strip = OWN_TEAM * TEAM_BYTES + OWN_SUBGROUP * (FRAGMENT_M * STRIP_PITCH);
    UNROLLED for (u32 i = 0u; i < M_FRAGMENTS; ++i) {
        UNROLLED for (u32 j = 0u; j < N_FRAGMENTS; ++j) {
            share_sums(strip + j * (4u * FRAGMENT_N), STRIP_PITCH, sums[i * N_FRAGMENTS + j]);
        }
        STRIP_BARRIER();
        Index m = corner.m + Index(OWN_ROW + i * FRAGMENT_M), n = corner.n + Index(OWN_COLUMN);
        store_strip(ROW, corner.batch, m, n, strip);
        STRIP_BARRIER();
    }
}
