// A running fold along lines that lie along memory. A TEAM of threads takes a tile of a line at once: each
// of its subgroups takes UNROLL rows of neighbouring chunks, so that every access is whole and aligned.
//
// Generated: TEAM, UNROLL, RAGGED, LINKED, KEEPS, line_count, chunk_count, tile_count, stretch, Held, start,
// load_chunk, scan_chunk, finish; and when LINKED, boards and patience.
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
        OWN(load_chunk)(ROW, min(line, lines - 1), RAGGED != 0 ? min(chunk, chunks - 1) : chunk, present, held[k]);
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
FUNCTION void OWN(run)(ROW_PARAMETER, Index group) {
    Index tiles = OWN(tile_count)(ROW), stretch = WAITS != 0 ? Index(1) : OWN(stretch)(ROW);
    Index stretches = (tiles + stretch - 1) / stretch, line = group / stretches;
    Index first = (group - line * stretches) * stretch;
    u64 board = OWN(boards)(ROW) + u64(line) * u64(1 + BAND + tiles) * u64(ENTRY_BYTES);
    bool repairs = stretch > 1;
    if (repairs && load_posted(board) < POSTED) return;
    ROLLED for (Index number = first; number < min(first + stretch, tiles); ++number) {
        if (repairs && load_posted(tile_entry(board, number)) >= FINISHED) continue;
        // Only the first tile reads the start. The others find it in that tile's total.
        OWN(scan_tile)(ROW, line, number, number == 0 ? OWN(start)(ROW, line) : IDENTITY, 0u, board);
    }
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
