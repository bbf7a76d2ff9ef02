// A launch of many pieces, such as the regions of a concatenation. Workgroups go in rounds, and each round
// does the same share of every piece, so that neighbours in the destination are written at about one time.
//
// The arguments are a row for each piece, where each piece starts within a round, and a round's length.
// A row starts with the piece's workgroups, its variant of the code, and its workgroups per round in
// 32.32 fixed point.
//
// Generated: PIECES, ROW_WORDS, ONE_EACH, run_variant.
#define PIECE_START(piece) u32(WORD(PIECES * ROW_WORDS + piece))
#define ROUND_GROUPS PIECE_START(PIECES)
#define ROUND_DIVIDER WORD(PIECES * ROW_WORDS + PIECES + 1u)

KERNEL {
#if ONE_EACH
    // Every round has one workgroup of every piece.
    u32 group = GROUP / PIECES, row = GROUP % PIECES * ROW_WORDS, end = u32(ARGUMENT(0u));
#else
    u32 turn = divide_by(GROUP, ROUND_DIVIDER), slot = GROUP - turn * ROUND_GROUPS;
    u32 piece = piece_at(ROW_AT(PIECES * ROW_WORDS), slot);
    u32 row = piece * ROW_WORDS;
    u64 per_round = ARGUMENT(2u);
    u32 group = u32(u64(turn) * per_round >> 32) + slot - PIECE_START(piece);
    u32 end = u32(min(u64(turn + 1u) * per_round >> 32, ARGUMENT(0u)));
#endif
    if (group < end) run_variant(ROW, u32(ARGUMENT(1u)), Index(group));
}
