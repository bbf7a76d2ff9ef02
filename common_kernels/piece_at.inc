// The last of PIECES (at most 256) that starts at or before `place`. The row holds their starts.
FUNCTION u32 piece_at(ROW_PARAMETER, u32 place) {
    u32 piece = 0u;
    if (PIECES <= 16u) {
        // These loads do not wait for one another, as those of a binary search do.
        UNROLLED for (u32 next = 1u; next < PIECES; ++next) piece += u32(u32(ARGUMENT(next)) <= place);
        return piece;
    }
    UNROLLED for (u32 stride = 128u; stride > 0u; stride /= 2u) {
        u32 next = piece + stride;
        if (stride < PIECES && next < PIECES && u32(ARGUMENT(next)) <= place) piece = next;
    }
    return piece;
}
