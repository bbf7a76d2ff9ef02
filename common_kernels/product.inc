// What the direct and the tiled product share: a thread's block of sums, and one term's part in it.
//
// Generated: Total, TOTAL_BYTES, START, ROWS, COLUMNS, multiply_add, from_bits.
struct OWN(Sums) { Total at[ROWS * COLUMNS]; };
struct OWN(Term) { Total a[ROWS]; Total b[COLUMNS]; };

FUNCTION OWN(Sums) OWN(empty_sums)() {
    OWN(Sums) sums;
    UNROLLED for (int i = 0; i < ROWS * COLUMNS; ++i) sums.at[i] = START;
    return sums;
}

// Rows run to and fro, so that every product shares a factor with the one before.
FUNCTION OWN(Sums) OWN(add_term)(OWN(Sums) sums, OWN(Term) term) {
    UNROLLED for (int i = 0; i < ROWS; ++i) {
        UNROLLED for (int step = 0; step < COLUMNS; ++step) {
            int j = i % 2 == 0 ? step : COLUMNS - 1 - step;
            sums.at[i * COLUMNS + j] = OWN(multiply_add)(term.a[i], term.b[j], sums.at[i * COLUMNS + j]);
        }
    }
    return sums;
}

FUNCTION Total OWN(lane)(Chunk chunk, int k) {
#if TOTAL_BYTES == 8
    return OWN(from_bits)(k == 0 ? join(chunk.x, chunk.y) : join(chunk.z, chunk.w));
#else
    return OWN(from_bits)(k == 0 ? chunk.x : k == 1 ? chunk.y : k == 2 ? chunk.z : chunk.w);
#endif
}
