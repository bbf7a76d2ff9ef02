// A launch of many pieces, such as the regions of a concatenation. Workgroups go in rounds, and each round
// does the same share of every piece, so that neighbours in the destination are written at about one time.
//
// The arguments are the header below, where each piece starts within a round, and then a row for each.
// Generated: PIECES, ROW_WORDS, EQUAL_SHARES, run_variant.
#define ROUND_GROUPS u32(WORD(0))
#define ROUND_DIVIDER WORD(1)
#define LOG_ROUNDS u32(WORD(2))
#define SHARE_DIVIDER WORD(3)
#define PIECE_START(piece) u32(WORD(4u + piece))
#define PIECE_ROW(piece) (4u + PIECES + piece * ROW_WORDS)

KERNEL {
    u32 turn = divide_by(GROUP, ROUND_DIVIDER), slot = GROUP - turn * ROUND_GROUPS;
#if EQUAL_SHARES
    u32 piece = divide_by(slot, SHARE_DIVIDER);
#else
    u32 piece = 0u;
    UNROLLED for (u32 stride = 128u; stride > 0u; stride /= 2u) {
        if (stride < PIECES && piece + stride < PIECES && PIECE_START(piece + stride) <= slot) piece += stride;
    }
#endif
    u32 row = PIECE_ROW(piece);
    u64 groups = ARGUMENT(0u);
    u32 group = u32(u64(turn) * groups >> LOG_ROUNDS) + slot - PIECE_START(piece);
    u32 end = u32(min(u64(turn + 1u) * groups >> LOG_ROUNDS, groups));
    if (group < end) run_variant(ROW, u32(ARGUMENT(1u)), Index(group));
}
