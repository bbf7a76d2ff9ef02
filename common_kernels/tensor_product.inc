// The tensor-core product. While one step's tiles are multiplied, a later step's are on their way to shared
// memory. The loop around the steps is in tensor_{single,plain,resident,overlapped}.inc.
//
// Generated: the sizes, GROUPS, FEW_LAST_ROWS, FEW_LAST_COLUMNS; Batch, open_batch.
#define STEPS ((TERMS + DEPTH - 1) / DEPTH)
#if STAGES > 1
#define AHEAD (STAGES - 1)
#else
#define AHEAD 1
#endif

struct Corner { Batch batch; Index m; Index n; };

FUNCTION u32 stage_of(int step) { return OWN_TEAM * TEAM_BYTES + u32(step) % STAGES * STAGE_BYTES; }

// A function for the subgroup's first so many fragments along m and n, and terms. A Vulkan driver was
// ten times slower where the bounds of loops over fragments, or their indices, were not plainly constant.
#define MULTIPLYING(name, M_END, N_END, K_END) \
FUNCTION void name(u32 stage, UPDATED_ARRAY(Sums) sums[M_FRAGMENTS * N_FRAGMENTS]) { \
    UNROLLED for (u32 k = 0u; k < u32(K_END); k += FRAGMENT_K) { \
        Fragment_b b[N_END]; \
        UNROLLED for (u32 j = 0u; j < N_END; ++j) b[j] = fragment_b(stage, OWN_COLUMN + j * FRAGMENT_N, k); \
        UNROLLED for (u32 i = 0u; i < M_END; ++i) { \
            Fragment_a a = fragment_a(stage, OWN_ROW + i * FRAGMENT_M, k); \
            UNROLLED for (u32 j = 0u; j < N_END; ++j) { \
                sums[i * N_FRAGMENTS + j] = multiply_fragments(a, b[j], sums[i * N_FRAGMENTS + j]); \
            } \
        } \
    } \
}
MULTIPLYING(multiply_step, M_FRAGMENTS, N_FRAGMENTS, DEPTH)
MULTIPLYING(multiply_first_rows, 1, N_FRAGMENTS, DEPTH)
MULTIPLYING(multiply_first_columns, M_FRAGMENTS, 1, DEPTH)

// The part of a tile that lies inside the product.
#define WHOLE_TILE 0
#define FIRST_ROWS 1
#define FIRST_COLUMNS 2

// Multiplies one step and stages a later one. A steady step needs no test: both exist, and are whole.
FUNCTION void advance(ROW_PARAMETER, Corner corner, int step, bool steady, int part,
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
    if (multiplies && part == WHOLE_TILE) multiply_step(stage_of(step), sums);
#if FEW_LAST_ROWS
    if (part == FIRST_ROWS) multiply_first_rows(stage_of(step), sums);
#endif
#if FEW_LAST_COLUMNS
    if (part == FIRST_COLUMNS) multiply_first_columns(stage_of(step), sums);
#endif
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
