// How a tile learns the total of all those before it, while they are still running.
//
// Each tile posts its own total on its line's board, and the last tile of each BAND posts the band's. A tile
// then needs only the earlier tiles of its band and the earlier bands. No chain of waits is longer than two,
// and totals always combine in the same order. Each word holds half a total and, above it, a mark.
//
// Generated: BAND, WAITS.
#define POSTED (u64(1) << 32)
#define FINISHED (u64(3) << 32)
#define ENTRY_BYTES (8 * HALVES)
#define POLLED (BAND / SUBGROUP)

FUNCTION u64 band_entry(u64 board, Index band) { return board + u64(1 + band) * u64(ENTRY_BYTES); }
FUNCTION u64 tile_entry(u64 board, Index number) { return band_entry(board, BAND + number); }

FUNCTION void post(u64 entry, Total total, u64 mark) {
    store_posted(entry, mark | u64(u32(total_bits(total))));
    if (HALVES > 1) store_posted(entry + u64(8), mark | (total_bits(total) >> 32));
}

// One subgroup combines the `count` totals from `first` on. False if it gave up waiting for one.
FUNCTION bool gather(u64 first, u32 count, Index patience, OUT(Total) total) {
    u32 lane = THREAD % u32(SUBGROUP);
    u64 words[POLLED * HALVES];
    UNROLLED for (u32 k = 0u; k < u32(POLLED * HALVES); ++k) {
        u64 nothing = POSTED | u64(u32(total_bits(IDENTITY) >> (32u * (k % u32(HALVES)))));
        words[k] = k / u32(HALVES) * u32(SUBGROUP) + lane < count ? u64(0) : nothing;
    }
    u32 arrived = 0u;
    ROLLED for (Index polls = 0; arrived == 0u && (WAITS != 0 || polls < patience); ++polls) {
        UNROLLED for (u32 k = 0u; k < u32(POLLED * HALVES); ++k) {
            u32 word = (k / u32(HALVES) * u32(SUBGROUP) + lane) * u32(HALVES) + k % u32(HALVES);
            if (words[k] < POSTED) words[k] = load_posted(first + u64(8u * word));
        }
        arrived = 1u;
        UNROLLED for (u32 k = 0u; k < u32(POLLED * HALVES); ++k) arrived &= u32(words[k] >> 32);
    }
    total = IDENTITY;
    UNROLLED for (int k = 0; k < POLLED; ++k) {
        total = combine(total, total_from(join(u32(words[k * HALVES]), u32(words[(k + 1) * HALVES - 1]))));
    }
    total = total_of_lane(scan_span(total, u32(SUBGROUP)), u32(SUBGROUP - 1));
    if (WAITS != 0) return true;
    UNROLLED for (u32 gap = 1u; gap < u32(SUBGROUP); gap *= 2u) arrived &= shuffle_xor(arrived, gap);
    return arrived != 0u;
}

// `own` is this tile's total. False, for the whole workgroup, if the tile must be left to a later launch.
FUNCTION bool look_back(u64 board, Index number, Total own, Index patience, OUT(Total) earlier) {
    Index band = number / BAND, place = number % BAND;
    u32 subgroup = THREAD / u32(SUBGROUP), slots = u32(THREADS);
    if (THREAD == 0u) post(tile_entry(board, number), own, POSTED);
    if (subgroup < 2u) {
        u64 first = subgroup == 0u ? tile_entry(board, number - place) : band_entry(board, Index(0));
        Total total;
        bool arrived = gather(first, u32(subgroup == 0u ? place : band), patience, total);
        bool ends_band = THREAD == 0u && arrived && place == BAND - 1;
        if (ends_band) post(band_entry(board, band), combine(total, own), POSTED);
        if (THREAD % u32(SUBGROUP) == 0u) {
            share_total(slots + subgroup, total);
            share32(8u * (slots + 2u + subgroup), u32(arrived));
        }
    }
    BARRIER();
    earlier = combine(shared_total(slots + 1u), shared_total(slots));
    if (WAITS != 0) return true;
    bool arrived = (shared32(8u * slots, 16u) & shared32(8u * slots, 24u)) != 0u;
    if (THREAD == 0u) post(arrived ? tile_entry(board, number) : board, own, FINISHED);
    return arrived;
}
