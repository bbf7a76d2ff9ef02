// The linear map. An item is the lanes that one thread stores together, and neighbouring threads take
// neighbouring items. All of a thread's loads are in flight before it uses the first.
//
// Generated: UNROLL, TRIPS, BAND, INTERLEAVED, item_count, stretches, along_stretch, stretch_groups, Held,
// load_item, store_item.
FUNCTION void OWN(run_items)(ROW_PARAMETER, Index first, Index apart) {
    Index count = OWN(item_count)(ROW);
    OWN(Held) held[UNROLL];
    UNROLLED for (int k = 0; k < UNROLL; ++k) {
        // A thread past the end loads the last item again, which costs less than a branch between loads.
        Index item = first + k * apart;
        OWN(load_item)(ROW, min(item, count - 1), item < count, held[k]);
    }
    UNROLLED for (int k = 0; k < UNROLL; ++k) OWN(store_item)(ROW, held[k]);
}

FUNCTION void OWN(run)(ROW_PARAMETER, Index group) {
#if INTERLEAVED
    // The stretches advance together, so that what they all read is fetched from memory once.
    Index along = OWN(along_stretch)(ROW, group);
    group = (group - along * OWN(stretches)(ROW)) * OWN(stretch_groups)(ROW) + along;
#endif
#if TRIPS > 1
    // Each band of threads walks its own part. The first trip waits for the indices, and the rest find them cached.
    Index first = (group * THREADS + Index(THREAD / BAND * BAND)) * (UNROLL * TRIPS) + Index(THREAD % BAND);
    ROLLED for (int trip = 0; trip < TRIPS; ++trip) OWN(run_items)(ROW, first + trip * Index(BAND) * UNROLL, Index(BAND));
#else
    OWN(run_items)(ROW, group * (THREADS * UNROLL) + Index(THREAD), Index(THREADS));
#endif
}
