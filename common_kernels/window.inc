// A fold over a sliding window, such as a depthwise convolution. An item is a block of OUTPUTS neighbouring
// outputs. Each turn loads the patch of the image under some of their taps, straight from memory: the block
// shares it in registers, and neighbouring blocks share its rim through the cache.
//
// Generated: Total, START, OUTPUTS, TURNS, Sums, item_count, add_taps, finish.
FUNCTION void OWN(run)(ROW_PARAMETER, Index group) {
    Index item = group * THREADS + Index(THREAD);
    if (item >= OWN(item_count)(ROW)) return;

    OWN(Sums) sums;
    UNROLLED for (int i = 0; i < OUTPUTS; ++i) sums.at[i] = START;
    ROLLED for (int turn = 0; turn < TURNS; ++turn) sums = OWN(add_taps)(ROW, item, Index(turn), sums);
    OWN(finish)(ROW, item, sums);
}
