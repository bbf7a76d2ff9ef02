// The convolution in float32 arithmetic. Each step brings four channels of a patch of the image, and of the
// tile's filters, into shared memory, a chunk for each position or tap. Every tap multiplies the same patch,
// shifted. Meanwhile the next step's chunks are on their way from global memory.
//
// Generated: the sizes; tap_shift, pixel_position; for the image and for the weights, what a thread works
// out once (Spot, find) and what it does in each step (Held, fetch, bits); finish.
#define WEIGHT_CHUNKS (DOWN * ROWS * TAPS)
#define BLOCK_BYTES ((ROWS * TAPS + 1) * 16)
#define STAGE_BYTES (POSITIONS * 16 + DOWN * BLOCK_BYTES)
#define IMAGE_TURNS ((POSITIONS + THREADS - 1) / THREADS)
#define WEIGHT_TURNS ((WEIGHT_CHUNKS + THREADS - 1) / THREADS)

struct Spots { OWN(ImageSpot) image[IMAGE_TURNS]; OWN(WeightSpot) weights[WEIGHT_TURNS]; };
struct Fetched { OWN(ImageHeld) image[IMAGE_TURNS]; OWN(WeightHeld) weights[WEIGHT_TURNS]; };

FUNCTION u32 chunk_number(int turn) { return u32(turn) * THREADS + THREAD; }
FUNCTION bool is_mine(int turn, int chunks) { return (turn + 1) * THREADS <= chunks || chunk_number(turn) < chunks; }

FUNCTION void fetch_step(ROW_PARAMETER, Spots spots, int step, OUT(Fetched) fetched) {
    UNROLLED for (int turn = 0; turn < IMAGE_TURNS; ++turn) {
        OWN(fetch_image)(ROW, spots.image[turn], Index(step), fetched.image[turn]);
    }
    UNROLLED for (int turn = 0; turn < WEIGHT_TURNS; ++turn) {
        OWN(fetch_weights)(ROW, spots.weights[turn], Index(step), fetched.weights[turn]);
    }
}

FUNCTION void share_step(ROW_PARAMETER, Spots spots, Fetched fetched, u32 stage) {
    UNROLLED for (int turn = 0; turn < IMAGE_TURNS; ++turn) {
        u32 at = stage + chunk_number(turn) * 16u;
        if (is_mine(turn, POSITIONS)) OWN(share_image)(ROW, spots.image[turn], fetched.image[turn], at);
    }
    UNROLLED for (int turn = 0; turn < WEIGHT_TURNS; ++turn) {
        u32 at = stage + (POSITIONS + chunk_number(turn) + chunk_number(turn) / (ROWS * TAPS)) * 16u;
        if (is_mine(turn, WEIGHT_CHUNKS)) OWN(share_weights)(ROW, spots.weights[turn], fetched.weights[turn], at);
    }
}

FUNCTION f32 channel(Chunk chunk, int k) {
    return OWN(from_bits)(k == 0 ? chunk.x : k == 1 ? chunk.y : k == 2 ? chunk.z : chunk.w);
}

FUNCTION void OWN(run)(ROW_PARAMETER, Index group) {
    // Four neighbouring threads form a square: shared memory serves a chunk to two neighbours as one read.
    u32 down = THREAD / (2 * ACROSS) * 2 + THREAD % 2, across = THREAD / 2 % ACROSS;
    u32 pixels[COLUMNS];
    UNROLLED for (int j = 0; j < COLUMNS; ++j) {
        pixels[j] = 16u * u32(OWN(pixel_position)(ROW, group, Index(j * ACROSS + across)));
    }
    Spots spots;
    UNROLLED for (int turn = 0; turn < IMAGE_TURNS; ++turn) {
        OWN(find_image)(ROW, group, Index(min(chunk_number(turn), POSITIONS - 1u)), spots.image[turn]);
    }
    UNROLLED for (int turn = 0; turn < WEIGHT_TURNS; ++turn) {
        OWN(find_weights)(ROW, group, Index(min(chunk_number(turn), WEIGHT_CHUNKS - 1u)), spots.weights[turn]);
    }
    Fetched fetched;
    fetch_step(ROW, spots, 0, fetched);

    OWN(Sums) sums;
    UNROLLED for (int k = 0; k < ROWS * COLUMNS; ++k) sums.at[k] = 0.0f;
    u32 stage = 0u;
    ROLLED for (int step = 0; step < STEPS; ++step, stage = STAGE_BYTES - stage) {
        share_step(ROW, spots, fetched, stage);
        if (step + 1 < STEPS) fetch_step(ROW, spots, step + 1, fetched);
        BARRIER();
        u32 filters = stage + POSITIONS * 16 + down * BLOCK_BYTES;
        UNROLLED for (u32 tap = 0u; tap < TAPS; ++tap) {
            Chunk weights[ROWS];
            UNROLLED for (u32 i = 0u; i < ROWS; ++i) weights[i] = shared128(filters, (i * TAPS + tap) * 16u);
            UNROLLED for (int j = 0; j < COLUMNS; ++j) {
                Chunk pixel = shared128(stage + pixels[j], OWN(tap_shift)(tap) * 16u);
                UNROLLED for (int k = 0; k < DEPTH; ++k) {
                    UNROLLED for (int i = 0; i < ROWS; ++i) {
                        sums.at[j * ROWS + i] = fma(channel(pixel, k), channel(weights[i], k), sums.at[j * ROWS + i]);
                    }
                }
            }
        }
    }
    OWN(finish)(ROW, group, Index(down), Index(across), sums);
}
