// The convolution on tensor cores. Each step brings a fragment's depth of channels of a patch of the image
// into shared memory, and every tap multiplies that same patch, shifted. The weights come straight from
// global memory. A step's taps are multiplied in phases, and during each phase the next one's weights are on
// their way, with a share of the next step's patch. More phases mean fewer registers waiting for memory.
//
// Generated: the sizes; tap_shift; ImageSpot, find_image, ImageHeld, fetch_image, share_image;
// first_weights; finish.
#define OWN_FILTER (SUBGROUP_NUMBER % DOWN * M_FRAGMENTS)
#define OWN_POSITION (SUBGROUP_NUMBER / DOWN * N_FRAGMENTS * FRAGMENT_N)
#define FRAGMENT_BYTES (FRAGMENT_M * FRAGMENT_K * 2)
#define PHASES ((TAPS + PHASE_TAPS - 1) / PHASE_TAPS)
#define STRIP_FRAGMENTS (SUBGROUP / FRAGMENT_N)

FUNCTION u32 position_of(int turn) { return u32(turn) * THREADS + THREAD; }
FUNCTION bool is_mine(int turn) { return (turn + 1) * THREADS <= POSITIONS || position_of(turn) < POSITIONS; }
FUNCTION bool is_due(int step, int phase, int turn) {
    return turn % PHASES == phase && step + 1 < STEPS && is_mine(turn);
}

#if !WGMMA
#define PUBLISH_PATCH() BARRIER()
#define BEGIN_TAPS()
#define END_TAPS()

FUNCTION void multiply_tap(u32 at, UPDATED_ARRAY(Fragment_a) a[M_FRAGMENTS],
                           UPDATED_ARRAY(Sums) sums[M_FRAGMENTS * N_FRAGMENTS]) {
    UNROLLED for (u32 j = 0u; j < N_FRAGMENTS; ++j) {
        Fragment_b b;
        LOAD_FRAGMENT_b(b, at + j * FRAGMENT_N * POSITION_PITCH, POSITION_PITCH, true);
        UNROLLED for (u32 i = 0u; i < M_FRAGMENTS; ++i) {
            sums[i * N_FRAGMENTS + j] = multiply_fragments(a[i], b, sums[i * N_FRAGMENTS + j]);
        }
    }
}
#endif

// The weights of one phase's taps. `first` is where each of the subgroup's rows of fragments starts.
FUNCTION void fetch_weights(u64 first[M_FRAGMENTS], int step, int phase,
                            UPDATED_ARRAY(Fragment_a) into[PHASE_TAPS][M_FRAGMENTS]) {
    UNROLLED for (int k = 0; k < PHASE_TAPS; ++k) {
        int tap = phase * PHASE_TAPS + k;
        UNROLLED for (int i = 0; i < M_FRAGMENTS; ++i) {
            u64 taps = first[i] + u64(u32(step) * (TAPS * FRAGMENT_BYTES));
            if (tap < TAPS) LOAD_PACKED(into[k][i], taps + u64(tap * FRAGMENT_BYTES));
        }
    }
}

// Through shared memory, so that neighbouring threads store neighbouring pixels.
FUNCTION void store_sums(ROW_PARAMETER, Index group, UPDATED_ARRAY(Sums) sums[M_FRAGMENTS * N_FRAGMENTS]) {
    u32 strip = SUBGROUP_NUMBER * (FRAGMENT_M * STRIP_PITCH);
    UNROLLED for (u32 first = 0u; first < N_FRAGMENTS; first += STRIP_FRAGMENTS) {
        u32 column = first * FRAGMENT_N + LANE_NUMBER;
        bool present = first + STRIP_FRAGMENTS <= N_FRAGMENTS || column < N_FRAGMENTS * FRAGMENT_N;
        UNROLLED for (u32 i = 0u; i < M_FRAGMENTS; ++i) {
            UNROLLED for (u32 j = 0u; j < STRIP_FRAGMENTS; ++j) {
                u32 k = i * N_FRAGMENTS + min(first + j, N_FRAGMENTS - 1u);
                if (first + j < N_FRAGMENTS) share_sums(strip + j * (4u * FRAGMENT_N), STRIP_PITCH, sums[k]);
            }
            STRIP_BARRIER();
            ROLLED for (u32 top = 0u; top < FRAGMENT_M; top += FINISHED) {
                OWN(Sums) totals;
                UNROLLED for (u32 k = 0u; k < FINISHED; ++k) {
                    u32 at = strip + top * STRIP_PITCH + 4u * LANE_NUMBER;
                    totals.at[k] = OWN(from_bits)(shared32(at, k * STRIP_PITCH));
                }
                Index filters = Index(((OWN_FILTER + i) * FRAGMENT_M + top) / FINISHED);
                OWN(finish)(ROW, group, filters, Index(OWN_POSITION + column), present, totals);
            }
            STRIP_BARRIER();
        }
    }
}

FUNCTION void OWN(run)(ROW_PARAMETER, Index group) {
    u64 first[M_FRAGMENTS];
    UNROLLED for (int i = 0; i < M_FRAGMENTS; ++i) first[i] = OWN(first_weights)(ROW, group, Index(OWN_FILTER + i));
    Fragment_a coming[PHASE_TAPS][M_FRAGMENTS];
    fetch_weights(first, 0, 0, coming);

    OWN(ImageSpot) spots[TURNS];
    OWN(ImageHeld) held[TURNS];
    UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
        OWN(find_image)(ROW, group, Index(min(position_of(turn), POSITIONS - 1u)), spots[turn]);
        OWN(fetch_image)(ROW, spots[turn], Index(0), held[turn]);
    }
    UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
        if (is_mine(turn)) OWN(share_image)(ROW, spots[turn], held[turn], position_of(turn) * POSITION_PITCH);
    }

    Sums sums[M_FRAGMENTS * N_FRAGMENTS];
    UNROLLED for (int k = 0; k < M_FRAGMENTS * N_FRAGMENTS; ++k) sums[k] = no_sums();
    u32 stage = 0u;
    ROLLED for (int step = 0; step < STEPS; ++step, stage = STAGE_BYTES - stage) {
        PUBLISH_PATCH();
        UNROLLED for (int phase = 0; phase < PHASES; ++phase) {
            Fragment_a weights[PHASE_TAPS][M_FRAGMENTS];
            UNROLLED for (int k = 0; k < PHASE_TAPS; ++k) {
                UNROLLED for (int i = 0; i < M_FRAGMENTS; ++i) weights[k][i] = coming[k][i];
            }
            if (phase + 1 < PHASES) fetch_weights(first, step, phase + 1, coming);
            else if (step + 1 < STEPS) fetch_weights(first, step + 1, 0, coming);
            UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
                if (is_due(step, phase, turn)) OWN(fetch_image)(ROW, spots[turn], Index(step + 1), held[turn]);
            }
            BEGIN_TAPS();
            TAP_LOOP for (int k = 0; k < PHASE_TAPS; ++k) {
                int tap = phase * PHASE_TAPS + k;
                u32 position = OWN_POSITION + OWN(tap_shift)(u32(tap));
                bool exists = TAPS % PHASE_TAPS == 0 || tap < TAPS;
                if (exists) multiply_tap(stage + position * POSITION_PITCH, weights[k], sums);
            }
            END_TAPS();
            UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
                u32 at = STAGE_BYTES - stage + position_of(turn) * POSITION_PITCH;
                if (is_due(step, phase, turn)) OWN(share_image)(ROW, spots[turn], held[turn], at);
            }
        }
    }
    BARRIER();
    store_sums(ROW, group, sums);
}
