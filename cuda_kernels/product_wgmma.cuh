// Large 16-bit products on Hopper. A block stays on its multiprocessor and takes one 128 x TILE_N tile after
// another. Its warps form a pipeline, so the tensor cores wait neither for loads nor for stores:
//
//   one thread has the copy engine fill a ring of STAGES stages, each 64 steps of k;
//   two multipliers, of four warps each, sum 64 rows each and leave the totals in their slabs;
//   the finishers, of one warp each, take them from there, compute the epilogue and store.
//
// The blocks of a cluster take tiles that lie one below the other, and each fetches a share of b for all.
//
// Generated: the constants, the counts, a_matrix, b_matrix, multiply, multiply_last, Totals, Held,
// load_item, store_item.

// Tensor maps are among the arguments, and must be aligned.
struct __align__(64) AlignedArguments : Arguments {};
#undef KERNEL
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 1) CLUSTER_ATTRIBUTE \
    raster_kernel(const __grid_constant__ AlignedArguments arguments)

constexpr u32 BOX = 64, BOX_BYTES = BOX * BOX * 2;  // operands travel in square boxes
constexpr u32 MULTIPLIERS = 2, WARPGROUP = 128;
constexpr u32 B_BOXES = TILE_N / BOX, STAGE_BYTES = (MULTIPLIERS + B_BOXES) * BOX_BYTES;
constexpr u32 SLABS_AT = STAGES * STAGE_BYTES, SLAB_BYTES = BOX * SLAB_PITCH;
constexpr u32 BARRIERS_AT = SLABS_AT + MULTIPLIERS * SLAB_BYTES;

// Each stage and each slab has two barriers: one says that it is full, the other that it is free again.
FUNCTION u32 stage_full(u32 stage) { return shared_address(BARRIERS_AT + 16u * stage); }
FUNCTION u32 stage_free(u32 stage) { return stage_full(stage) + 8u; }
FUNCTION u32 slab_full(u32 slab) { return stage_full(STAGES + slab); }
FUNCTION u32 slab_free(u32 slab) { return stage_free(STAGES + slab); }

struct Ring {
    u32 stage = 0u, parity = 0u;
    FUNCTION void advance() {
        if (++stage == STAGES) stage = 0u, parity ^= 1u;
    }
};

#define FOR_EACH_TILE(number) \
    for (u32 number = GROUP / CLUSTER; number < u32(OWN(tile_count)(ROW)); number += gridDim.x / CLUSTER)

struct Tile { Index batch; i32 m, n; };

// Tiles are numbered down the columns of a band of rows, so those that run together share both operands.
FUNCTION Tile tile_at(ROW_PARAMETER, u32 number) {
    u32 down = OWN(tiles_down)(ROW), across = OWN(tiles_across)(ROW);
    u32 within = number % (down * across), top = within / (BAND * across) * BAND;
    u32 height = min(down - top, u32(BAND)), in_band = within - top * across;
    u32 m = (top + in_band % height) * CLUSTER + GROUP % CLUSTER;
    return {Index(number / (down * across)), i32(m * MULTIPLIERS * BOX), i32(in_band / height * TILE_N)};
}

FUNCTION bool is_narrow(ROW_PARAMETER, Tile at) {
    return LAST_TILE_N < TILE_N && at.n == (OWN(tiles_across)(ROW) - 1) * TILE_N;
}

FUNCTION void fetch_tiles(ROW_PARAMETER) {
    Ring ring;
    FOR_EACH_TILE(number) {
        Tile at = tile_at(ROW, number);
        i32 a = OWN(a_matrix)(ROW, at.batch), b = OWN(b_matrix)(ROW, at.batch);
        u32 boxes = is_narrow(ROW, at) ? LAST_TILE_N / BOX : B_BOXES;
        ROLLED for (i32 k = 0; k < i32(OWN(depth)(ROW)); k += BOX, ring.advance()) {
            u32 to = shared_address(ring.stage * STAGE_BYTES), full = stage_full(ring.stage);
            await(stage_free(ring.stage), ring.parity ^ 1u);
            arrive_expecting(full, (MULTIPLIERS + boxes) * BOX_BYTES);
            UNROLLED for (u32 box = 0u; box < MULTIPLIERS; ++box) {
                i32 m = at.m + box * BOX;
                copy_box(to + box * BOX_BYTES, &A_MAP, A_ALONG_K ? k : m, A_ALONG_K ? m : k, a, full);
            }
            UNROLLED for (u32 turn = 0u; turn < B_BOXES; turn += CLUSTER) {
                u32 box = turn + GROUP % CLUSTER, place = to + (MULTIPLIERS + box) * BOX_BYTES;
                i32 n = at.n + box * BOX;
                if (box < boxes) copy_box_to_all(place, &B_MAP, B_ALONG_K ? k : n, B_ALONG_K ? n : k, b, full);
            }
        }
    }
    // The block must outlive the last arrivals from the others in its cluster.
    if (CLUSTER > 1) {
        for (u32 k = 0u; k < STAGES; ++k, ring.advance()) await(stage_free(ring.stage), ring.parity ^ 1u);
    }
}

// One wgmma takes a slice of 16 steps of k: 32 bytes along a line, or 16 whole lines. Descriptions count in
// 16 bytes.
template <bool NARROW, u32 SLICES>
FUNCTION void multiply_stage(f32 (&totals)[TILE_N / 2], Ring& ring, u32 multiplier, bool adding) {
    constexpr u32 A_STEP = (A_ALONG_K ? 32 : 2048) / 16, B_STEP = (B_ALONG_K ? 32 : 2048) / 16;
    u32 first = shared_address(ring.stage * STAGE_BYTES);
    u64 a = describe_matrix(first + multiplier * BOX_BYTES, BOX_BYTES);
    u64 b = describe_matrix(first + MULTIPLIERS * BOX_BYTES, BOX_BYTES);
    await(stage_full(ring.stage), ring.parity);
    begin_multiplying();
    UNROLLED for (u32 k = 0u; k < SLICES; ++k) {
        if (NARROW) OWN(multiply_last)(totals, a + k * A_STEP, b + k * B_STEP, adding || k);
        else OWN(multiply)(totals, a + k * A_STEP, b + k * B_STEP, adding || k);
    }
    end_multiplying();  // the other multiplier keeps the tensor cores busy across this wait
    if (THREAD % 32u < CLUSTER) arrive_in(THREAD % 32u, stage_free(ring.stage));
    ring.advance();
}

// Where k ends early in a stage, that stage has only LAST_SLICES.
template <bool NARROW>
FUNCTION void multiply_tile(ROW_PARAMETER, f32 (&totals)[TILE_N / 2], Ring& ring, u32 multiplier) {
    i32 whole = i32(OWN(depth)(ROW)) / i32(BOX) * i32(BOX), end = LAST_SLICES ? whole : i32(OWN(depth)(ROW));
    ROLLED for (i32 k = 0; k < end; k += BOX) multiply_stage<NARROW, BOX / 16u>(totals, ring, multiplier, k > 0);
    if constexpr (LAST_SLICES > 0) multiply_stage<NARROW, LAST_SLICES>(totals, ring, multiplier, whole > 0);
}

// A warp has 16 rows. Of every 8 columns, a lane has two neighbours in row lane / 4, and two more 8 rows down.
FUNCTION void fill_slab(u32 slab, const f32* totals) {
    u32 lane = THREAD % 32u, top = SLABS_AT + slab * SLAB_BYTES + THREAD % WARPGROUP / 32u * 16u * SLAB_PITCH;
    UNROLLED for (u32 n = 0u; n < SLAB_N; n += TOTAL_BYTES == 2 ? 16u : 8u) {
        const f32* t = totals + n / 2u;
        if (TOTAL_BYTES == 2) {
            share_matrices(shared_address(top + lane % 16u * SLAB_PITCH + lane / 16u * 16u + n * 2u),
                           round_pair(t[0], t[1]), round_pair(t[2], t[3]),
                           round_pair(t[4], t[5]), round_pair(t[6], t[7]));
        } else {
            u32 at = top + lane / 4u * SLAB_PITCH + lane % 4u * 8u + n * 4u;
            SHARED(float2, at) = make_float2(t[0], t[1]);
            SHARED(float2, at + 8u * SLAB_PITCH) = make_float2(t[2], t[3]);
        }
    }
}

FUNCTION void multiply_tiles(ROW_PARAMETER, u32 multiplier) {
    Ring ring;
    u32 slab_parity = 0u;
    f32 totals[TILE_N / 2];
    FOR_EACH_TILE(number) {
        if (is_narrow(ROW, tile_at(ROW, number))) multiply_tile<true>(ROW, totals, ring, multiplier);
        else multiply_tile<false>(ROW, totals, ring, multiplier);
        UNROLLED for (f32& total : totals) settle(total);
        UNROLLED for (u32 n = 0u; n < TILE_N; n += SLAB_N) {
            await(slab_free(multiplier), slab_parity ^= 1u);
            fill_slab(multiplier, totals + n / 2u);
            arrive(slab_full(multiplier));
        }
    }
}

// An item is LANES neighbours in a row, which has ITEMS. The epilogue's own loads set off before the totals
// are waited for.
template <u32 ITEMS, u32 TOGETHER>
FUNCTION void finish_items(ROW_PARAMETER, u32 slab, u32 parity, u32 turn, Tile corner) {
    OWN(Held) held[TOGETHER];
    u32 at[TOGETHER];
    UNROLLED for (u32 k = 0u; k < TOGETHER; ++k) {
        u32 number = (turn * TOGETHER + k) * 32u + THREAD % 32u;
        u32 line = number / ITEMS, item = number % ITEMS;
        if (ITEMS == TOGETHER * 32u) line = turn, item = k * 32u + THREAD % 32u;  // the same, more simply
        at[k] = SLABS_AT + slab * SLAB_BYTES + line * SLAB_PITCH + item * LANES * TOTAL_BYTES;
        OWN(load_item)(ROW, corner.batch, Index(corner.m + line), Index(u32(corner.n) / LANES + item), held[k]);
    }
    await(slab_full(slab), parity);
    Totals totals[TOGETHER];
    UNROLLED for (u32 k = 0u; k < TOGETHER; ++k) totals[k] = SHARED(Totals, at[k]);
    UNROLLED for (u32 k = 0u; k < TOGETHER; ++k) OWN(store_item)(ROW, totals[k], held[k]);
}

// The finishers take turns at the rows that exist, carrying on from one slab into the next.
template <u32 COLUMNS, u32 TOGETHER>
FUNCTION void finish_slab(ROW_PARAMETER, u32 slab, u32 parity, u32& turn, Tile corner) {
    u32 lines = min(max(i32(OWN(rows)(ROW)) - corner.m, 0), i32(BOX));
    u32 turns = (lines * (COLUMNS / LANES) + TOGETHER * 32u - 1u) / (TOGETHER * 32u);
    ROLLED for (; turn < turns; turn += FINISHERS) {
        finish_items<COLUMNS / LANES, TOGETHER>(ROW, slab, parity, turn, corner);
    }
    turn -= turns;
}

FUNCTION void finish_tiles(ROW_PARAMETER, u32 turn) {
    u32 parity = 0u;
    FOR_EACH_TILE(number) {
        Tile at = tile_at(ROW, number);
        ROLLED for (u32 n = 0u; n < TILE_N; n += SLAB_N, parity ^= 1u) {
            ROLLED for (u32 slab = 0u; slab < MULTIPLIERS; ++slab) {
                Tile corner = {at.batch, i32(at.m + slab * BOX), i32(at.n + n)};
                if (LAST_TILE_N < SLAB_N && is_narrow(ROW, at)) {
                    finish_slab<LAST_TILE_N, (UNROLL > 1 ? 4 : 1)>(ROW, slab, parity, turn, corner);
                } else {
                    finish_slab<SLAB_N, UNROLL>(ROW, slab, parity, turn, corner);
                }
                await(slab_full(slab), parity);  // in case it had no turn
                arrive(slab_free(slab));
            }
        }
    }
}

FUNCTION void OWN(run)(ROW_PARAMETER, Index group) {
    if (THREAD < STAGES) {
        make_barrier(stage_full(THREAD), 1u);
        make_barrier(stage_free(THREAD), CLUSTER * MULTIPLIERS * WARPGROUP / 32u);
    }
    if (THREAD < MULTIPLIERS) {
        make_barrier(slab_full(THREAD), WARPGROUP);
        make_barrier(slab_free(THREAD), FINISHERS * 32u);
    }
    publish_barriers();

    u32 warp = __shfl_sync(~0u, THREAD / 32u, 0);  // which tells the compiler that its threads agree
    u32 multiplying = MULTIPLIERS * WARPGROUP / 32u;
    if (warp < multiplying) multiply_tiles(ROW, warp / 4u);
    else if (warp < multiplying + FINISHERS) finish_tiles(ROW, warp - multiplying);
    else if (THREAD % 32u == 0u) fetch_tiles(ROW);
}
