// A launch of narrow pieces that lie side by side. Threads run along whole rows of the destination, so one
// warp serves several pieces. A thread finds the piece of its column once, and then takes that column of
// UNROLL rows, a band apart.
//
// The arguments are a row for each piece, the column at which each starts, and the number of threads.
// Generated: PIECES, ROW_WORDS, COLUMNS, EQUAL_WIDTHS, BAND, SLAB, run_variant.
#define PIECE_START(piece) u32(WORD(PIECES * ROW_WORDS + piece))

KERNEL {
    Count thread = Count(GROUP) * Count(THREADS) + Count(THREAD);
    if (thread >= Count(WORD(PIECES * ROW_WORDS + PIECES + 1u))) return;
    Count slab = thread / Count(BAND * COLUMNS);
    u32 place = u32(thread % Count(BAND * COLUMNS)), column = place % COLUMNS;
#if EQUAL_WIDTHS
    u32 width = COLUMNS / PIECES, piece = column / (COLUMNS / PIECES), start = piece * width;
#else
    u32 piece = piece_at(ROW_AT(PIECES * ROW_WORDS), column);
    u32 start = PIECE_START(piece), width = PIECE_START(piece + 1u) - start;
#endif
    u32 row = piece * ROW_WORDS;
    Count first = (slab * Count(SLAB) + Count(place / COLUMNS)) * Count(width) + Count(column - start);
    run_variant(ROW, u32(ARGUMENT(1u)), Index(first), Index(BAND * width));
}
