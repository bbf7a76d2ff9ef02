// An atomic fold that the device has no instruction for.
//
// Generated: Bits, Total, compare_and_swap, combine.
FUNCTION void fold_by_swapping(u64 address, Total term) {
    Bits seen = compare_and_swap(address, Bits(0), Bits(0));
    while (true) {
        Bits expected = seen, wanted = combine(expected, term);
        if (wanted == expected) return;
        seen = compare_and_swap(address, expected, wanted);
        if (seen == expected) return;
    }
}
