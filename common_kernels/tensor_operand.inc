// How one side of a tensor-core product reaches shared memory. This file is included for each side, with
// its name in place of SIDE. A tile is LINES lines of LINE_CHUNKS chunks, PITCH bytes apart, which run
// along k (ALONG_K) or along the side's own axes, which have OUTER points.
//
// Generated: those, START, TURNS, SPILLS and COPIED; then source_SIDE, or Held_SIDE, load_SIDE and bits_SIDE.
#define LINES_AT_ONCE (TEAM / LINE_CHUNKS)

struct Slot_SIDE {
    bool mine;     // false where the team has more threads than the tile has chunks
    u32 at;        // in bytes from the start of the stage
    Index outer;   // where the chunk comes from, held inside the product
    Index k;       // whichever of these two the line runs along counts chunks
    Index wanted;  // how many of its elements lie inside the product; may be under 0 or over 8
};

// The chunk that this thread moves in one turn. A steady step lies well before the end of k.
FUNCTION Slot_SIDE slot_SIDE(ROW_PARAMETER, Index first, int step, int turn, bool steady) {
    u32 own = MEMBER / LINE_CHUNKS;
#if !COPIED && (LINE_CHUNKS == 2 || LINE_CHUNKS == 4) && LINES_AT_ONCE % 8 == 0
    // Eight neighbouring threads write together, so they take lines that lie in different banks.
    own = (own & ~7u) + own * LINE_CHUNKS % 8u + own % 8u * LINE_CHUNKS / 8u;
#endif
    int line = int(own) + turn * LINES_AT_ONCE, chunk = int(MEMBER % LINE_CHUNKS);
    Slot_SIDE slot;
    slot.mine = (TEAM % LINE_CHUNKS == 0 || MEMBER < LINES_AT_ONCE * LINE_CHUNKS)
        && ((turn + 1) * LINES_AT_ONCE <= LINES || line < LINES);
    slot.at = u32(START + line * PITCH + chunk * 16);
    if (!slot.mine) line = 0;
#if ALONG_K
    slot.outer = first + line;
    slot.k = Index(step * LINE_CHUNKS + chunk);
    slot.wanted = steady || TERMS % DEPTH == 0 ? Index(8) : TERMS - 8 * slot.k;
    if (SPILLS) slot.outer = min(slot.outer, OUTER - 1);
    if (!steady && TERMS % DEPTH != 0) slot.k = min(slot.k, Index((TERMS - 1) / 8));
#else
    slot.outer = first / 8 + chunk;
    slot.k = Index(step * DEPTH + line);
    slot.wanted = SPILLS && COPIED != 0 ? OUTER - 8 * slot.outer : Index(8);
    if (SPILLS) slot.outer = min(slot.outer, (OUTER - 1) / 8);
    if (!steady && TERMS % DEPTH != 0) {
        slot.wanted = slot.k < TERMS ? slot.wanted : Index(0);
        slot.k = min(slot.k, Index(TERMS - 1));
    }
#endif
    return slot;
}

// A side is either copied, or fetched into registers and shared from there. Terms past the end of k are
// zero on both sides: anything else might be a NaN.
FUNCTION void copy_SIDE(ROW_PARAMETER, Batch batch, Index first, int step, bool steady, u32 stage) {
#if COPIED
    UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
        Slot_SIDE slot = slot_SIDE(ROW, first, step, turn, steady);
        bool found;
        u64 source = source_SIDE(ROW, batch, slot.outer, slot.k, found);
        u32 bytes = found ? 2u * u32(min(max(slot.wanted, Index(0)), Index(8))) : 0u;
        if (slot.mine) start_copy(stage + slot.at, source, bytes);
    }
#endif
}

#if COPIED
struct Fetched_SIDE {};
#else
struct Fetched_SIDE { Held_SIDE held[TURNS]; };
#endif

FUNCTION void fetch_SIDE(ROW_PARAMETER, Batch batch, Index first, int step, bool steady,
                         OUT(Fetched_SIDE) fetched) {
#if !COPIED
    UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
        Slot_SIDE slot = slot_SIDE(ROW, first, step, turn, steady);
        load_SIDE(ROW, batch, slot.outer, slot.k, steady, fetched.held[turn]);
    }
#endif
}

FUNCTION void share_SIDE(ROW_PARAMETER, Index first, int step, bool steady, u32 stage, Fetched_SIDE fetched) {
#if !COPIED
    UNROLLED for (int turn = 0; turn < TURNS; ++turn) {
        Slot_SIDE slot = slot_SIDE(ROW, first, step, turn, steady);
        Chunk bits = leading(bits_SIDE(ROW, steady, fetched.held[turn]), slot.wanted);
        if (slot.mine) share(stage + slot.at, bits);
    }
#endif
}

// The fragment that starts so far into the tile.
FUNCTION Fragment_SIDE fragment_SIDE(u32 stage, u32 outer, u32 k) {
    u32 at = stage + START + (ALONG_K != 0 ? outer * PITCH + 2u * k : k * PITCH + 2u * outer);
    Fragment_SIDE fragment;
    LOAD_FRAGMENT_SIDE(fragment, at, PITCH, ALONG_K != 0);
    return fragment;
}

#undef LINES_AT_ONCE
