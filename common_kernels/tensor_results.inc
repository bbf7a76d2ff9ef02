// The sums of a tensor-core product leave through shared memory, so that neighbouring threads store
// neighbours. A subgroup's strip there holds one row of its fragments, or two LAYERS of them in the halves of
// each word where the epilogue needs only their rounding to 16 bits.
//
// Generated: RAGGED, TESTS_WHOLE_STRIPS, LAYERS, STRIP_PITCH, VECTOR, TOGETHER; Held, load_item, store_item.
#define ROW_ITEMS (SUBGROUP_COLUMNS / VECTOR)
#define STRIP_ITEMS (FRAGMENT_M * ROW_ITEMS)
#define ROUND_ITEMS (TOGETHER * SUBGROUP)

// A thread starts the loads of several items together. Those of a strip that is all `inside` need no test.
FUNCTION void store_strip(ROW_PARAMETER, Batch batch, Index m, Index n, u32 strip, u32 layers, bool inside) {
    ROLLED for (u32 first = 0u; first < STRIP_ITEMS; first += ROUND_ITEMS) {
        Held held[TOGETHER * LAYERS];
        UNROLLED for (u32 k = 0u; k < TOGETHER; ++k) {
            u32 own = k * SUBGROUP + LANE_NUMBER;
            bool present = STRIP_ITEMS % ROUND_ITEMS == 0 || first + own < STRIP_ITEMS;
#if ROUND_ITEMS % ROW_ITEMS == 0 && (ROW_ITEMS % SUBGROUP == 0 || SUBGROUP % ROW_ITEMS == 0)
            // In this form a compiler sees that a thread keeps its columns, and that its rows are evenly spaced.
            u32 down = first / ROW_ITEMS + k * SUBGROUP / ROW_ITEMS + LANE_NUMBER % SUBGROUP / ROW_ITEMS;
            u32 across = k * SUBGROUP % ROW_ITEMS + LANE_NUMBER % SUBGROUP % ROW_ITEMS;
#else
            u32 down = (first + own) / ROW_ITEMS, across = (first + own) % ROW_ITEMS;
#endif
            if (!present) down = 0u;
            u32 at = strip + down * STRIP_PITCH + across * (4u * VECTOR);
            UNROLLED for (u32 layer = 0u; layer < LAYERS; ++layer) {
                Index line = m + Index(down + layer * FRAGMENT_M), item = n + Index(across);
                load_item(ROW, batch, line, item, at, 16u * layer, present && layer < layers, inside, held[k * LAYERS + layer]);
            }
        }
        UNROLLED for (u32 k = 0u; k < TOGETHER * LAYERS; ++k) store_item(ROW, held[k]);
    }
}

FUNCTION void empty_strip(ROW_PARAMETER, Batch batch, Index m, Index n, u32 strip, u32 layers) {
    STRIP_BARRIER();
    if (TESTS_WHOLE_STRIPS && m + Index(layers * FRAGMENT_M) <= ROWS && n + SUBGROUP_COLUMNS <= COLUMNS) {
        store_strip(ROW, batch, m, Index(Count(n) / Count(VECTOR)), strip, layers, true);
    } else if (!RAGGED || (m < ROWS && n < COLUMNS)) {
        store_strip(ROW, batch, m, Index(Count(n) / Count(VECTOR)), strip, layers, false);
    }
    STRIP_BARRIER();
}

// For the tile at (m, n), once no thread reads its stages any more.
FUNCTION void store_sums(ROW_PARAMETER, Batch batch, Index m, Index n,
                         UPDATED_ARRAY(Sums) sums[M_FRAGMENTS * N_FRAGMENTS]) {
    u32 strip = OWN_TEAM * TEAM_BYTES + OWN_SUBGROUP * (FRAGMENT_M * STRIP_PITCH);
    UNROLLED for (u32 i = 0u; i < M_FRAGMENTS / LAYERS * LAYERS; i += LAYERS) {
        UNROLLED for (u32 j = 0u; j < N_FRAGMENTS; ++j) {
            Sums words = sums[i * N_FRAGMENTS + j];
#if LAYERS == 2
            words = paired(words, sums[(i + 1u) * N_FRAGMENTS + j]);
#endif
            share_sums(strip + j * (4u * FRAGMENT_N), STRIP_PITCH, words);
        }
        empty_strip(ROW, batch, m + Index(OWN_ROW + i * FRAGMENT_M), n + Index(OWN_COLUMN), strip, LAYERS);
    }
#if M_FRAGMENTS % LAYERS
    UNROLLED for (u32 j = 0u; j < N_FRAGMENTS; ++j) {
        Sums last = sums[(M_FRAGMENTS - 1) * N_FRAGMENTS + j];
        share_sums(strip + j * (4u * FRAGMENT_N), STRIP_PITCH, paired(last, last));
    }
    empty_strip(ROW, batch, m + Index(OWN_ROW + SUBGROUP_ROWS - FRAGMENT_M), n + Index(OWN_COLUMN), strip, 1u);
#endif
}
