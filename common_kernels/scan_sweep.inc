// A running fold along lines that lie along memory. A TEAM of threads takes a tile of a line at once: each
// of its subgroups takes UNROLL rows of neighbouring chunks, so that every access is whole and aligned.
//
// Generated: TEAM, UNROLL, RAGGED, LINKED, KEEPS, line_count, chunk_count, tile_count, Held, start,
// load_chunk, scan_chunk, finish; and when LINKED, REPAIRED, AHEAD, FETCHED, boards, patience, fetch_chunk.
#define SPAN u32(TEAM < SUBGROUP ? TEAM : SUBGROUP)
#define SPANS (u32(TEAM) / SPAN)

// Returns the state after the tile. Tiles take turns at the two `side`s of shared memory.
FUNCTION Total OWN(scan_tile)(ROW_PARAMETER, Index line, Index number, Total state, u32 side, u64 board) {
    u32 member = THREAD % u32(TEAM), lane = THREAD % u32(SUBGROUP), span = member / SPAN;
    Index lines = OWN(line_count)(ROW), chunks = OWN(chunk_count)(ROW);
    Index first = number * (TEAM * UNROLL) + Index(span * SPAN * u32(UNROLL) + member % SPAN);
    OWN(Held) held[UNROLL];
    UNROLLED for (int k = 0; k < UNROLL; ++k) {
        Index chunk = first + k * Index(SPAN);
        bool present = (TEAM == THREADS || line < lines) && (RAGGED == 0 || chunk < chunks);
        if (RAGGED != 0) chunk = min(chunk, chunks - 1);
        OWN(load_chunk)(ROW, min(line, lines - 1), chunk, present, held[k]);
    }

    Total before[UNROLL], whole = IDENTITY, earlier = IDENTITY;
    UNROLLED for (int k = 0; k < UNROLL; ++k) {
        Total through = scan_span(OWN(scan_chunk)(ROW, IDENTITY, false, held[k]), SPAN);
        Total previous = total_of_lane(through, (lane - 1u) % u32(SUBGROUP));
        before[k] = lane % SPAN == 0u ? whole : combine(whole, previous);
        whole = combine(whole, total_of_lane(through, lane | (SPAN - 1u)));
    }
    if (SPANS > 1u) {
        u32 slots = side * u32(THREADS / 2) + (THREAD - member) / SPAN;
        if (lane == 0u) share_total(slots + span, whole);
        BARRIER();
        whole = IDENTITY;
        UNROLLED for (u32 k = 0u; k < SPANS; ++k) {
            earlier = k == span ? whole : earlier;
            whole = combine(whole, shared_total(slots + k));
        }
    }

#if LINKED
    Total others;
    if (!look_back(board, number, combine(state, whole), OWN(patience)(ROW), others)) return state;
    state = combine(others, state);
#endif
    earlier = combine(state, earlier);
    UNROLLED for (int k = 0; k < UNROLL; ++k) OWN(scan_chunk)(ROW, combine(earlier, before[k]), true, held[k]);
    state = combine(state, whole);
    if (KEEPS != 0 && number == OWN(tile_count)(ROW) - 1) {
        BARRIER();  // the last state may be stored where the first was read
        if (member == 0u && line < lines) OWN(finish)(ROW, line, state);
    }
    return state;
}

#if LINKED
FUNCTION u64 OWN(board_of)(ROW_PARAMETER, Index line) {
    return OWN(boards)(ROW) + u64(line) * u64(1 + BAND + OWN(tile_count)(ROW)) * u64(ENTRY_BYTES);
}

// Only the first tile reads the start. The others find it in that tile's total.
FUNCTION void OWN(scan_linked)(ROW_PARAMETER, Index line, Index number) {
    Total state = number == 0 ? OWN(start)(ROW, line) : IDENTITY;
    OWN(scan_tile)(ROW, line, number, state, 0u, OWN(board_of)(ROW, line));
}
#endif

#if REPAIRED
FUNCTION void OWN(run)(ROW_PARAMETER, Index group) {
    Index tiles = OWN(tile_count)(ROW), stretches = (tiles + REPAIRED - 1) / REPAIRED;
    Index line = group / stretches, first = group % stretches * REPAIRED;
    u64 board = OWN(board_of)(ROW, line);
    if (load_posted(board) < POSTED) return;
    ROLLED for (Index number = first; number < min(first + REPAIRED, tiles); ++number) {
        if (load_posted(tile_entry(board, number)) < FINISHED) OWN(scan_linked)(ROW, line, number);
    }
}
#elif LINKED
// A tile that waits has no loads in flight. So each first asks for the terms of the tile AHEAD of it, which
// keeps the memory busy, and lets that tile find them in the cache and post its total soon.
FUNCTION void OWN(run)(ROW_PARAMETER, Index group) {
    Index tiles = OWN(tile_count)(ROW), later = min(group + AHEAD, OWN(line_count)(ROW) * tiles - 1);
    u32 fetched = 0u;
    UNROLLED for (int k = 0; k < UNROLL && AHEAD != 0; k += FETCHED) {
        Index chunk = later % tiles * (TEAM * UNROLL) + k * TEAM + Index(THREAD) * FETCHED;
        fetched |= OWN(fetch_chunk)(ROW, later / tiles, min(chunk, OWN(chunk_count)(ROW) - 1));
    }
    OWN(scan_linked)(ROW, group / tiles, group % tiles);
    // Never true, but a compiler cannot know that, and so keeps the loads.
    if (fetched > 255u * u32(tiles)) store_posted(OWN(boards)(ROW), POSTED);
}
#else
FUNCTION void OWN(run)(ROW_PARAMETER, Index group) {
    Index line = group * (THREADS / TEAM) + Index(THREAD / u32(TEAM));
    Total state = OWN(start)(ROW, min(line, OWN(line_count)(ROW) - 1));
    ROLLED for (Index number = 0; number < OWN(tile_count)(ROW); ++number) {
        state = OWN(scan_tile)(ROW, line, number, state, u32(number) % 2u, u64(0));
    }
}
#endif
