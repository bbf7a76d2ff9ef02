// The direct product, for tiny and skinny matrices. An item is a block of outputs, whose factors come
// straight from memory, DEPTH terms at a turn. Where items are few, SLICES threads share each one's terms.
//
// Generated: DEPTH, TURNS, SLICES, SLICES_ADJOIN, item_count, Prepared, prepare, Terms, fetch, finish;
// and with slices, share_sums and add_shared_sums.
#define ITEMS (THREADS / SLICES)

FUNCTION void OWN(run)(ROW_PARAMETER, Index group) {
    u32 slice = SLICES_ADJOIN ? THREAD % SLICES : THREAD / ITEMS;
    Index item = group * ITEMS + Index(SLICES_ADJOIN ? THREAD / SLICES : THREAD % ITEMS);
    Index last = OWN(item_count)(ROW) - 1;

    // A thread past the end repeats the last item, since it must still reach the barriers.
    OWN(Prepared) prepared;
    OWN(prepare)(ROW, min(item, last), Index(slice), prepared);
    OWN(Sums) sums = OWN(empty_sums)();
    for (int turn = 0; turn < TURNS; ++turn) {
        OWN(Terms) terms;
        OWN(fetch)(ROW, prepared, Index(turn), terms);
        UNROLLED for (int k = 0; k < DEPTH; ++k) sums = OWN(add_term)(sums, terms.at[k]);
    }

#if SLICES > 1
    // In each round the upper half of the remaining slices hands its sums to the lower half.
    UNROLLED for (u32 kept = SLICES / 2; kept > 0u; kept /= 2u) {
        if (slice >= kept && slice < 2u * kept) OWN(share_sums)(THREAD, sums);
        BARRIER();
        if (slice < kept) sums = OWN(add_shared_sums)(THREAD + kept * (SLICES_ADJOIN ? 1 : ITEMS), sums);
    }
#endif
    if (slice == 0u && item <= last) OWN(finish)(ROW, item, sums);
}

#undef ITEMS
