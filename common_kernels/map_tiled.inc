// The tiled map. Operands that disagree with the store on the fast axis are read in their own order into
// shared memory, a chunk to a thread, and from there in the store's order. With no such chunks, each item
// is a block that its thread transposes in registers.
//
// Generated: CHUNKS, Fetched, is_steady, fetch_chunk, share_chunk; ITEMS, LATE_ITEMS, Held, load_item, store_item.
#define TURNS(count) ((count + THREADS - 1) / THREADS)

FUNCTION void OWN(run)(ROW_PARAMETER, Index group) {
#if !LATE_ITEMS
    // The other operands come straight from memory, and are on their way together with the chunks.
    OWN(Held) held[TURNS(ITEMS)];
    UNROLLED for (int k = 0; k < TURNS(ITEMS); ++k) {
        OWN(load_item)(ROW, group, Index(THREAD) + k * THREADS, held[k]);
    }
#endif
#if CHUNKS
    if (OWN(is_steady)(ROW, group)) {
        OWN(Fetched) fetched[TURNS(CHUNKS)];
        UNROLLED for (int k = 0; k < TURNS(CHUNKS); ++k) {
            OWN(fetch_chunk)(ROW, group, Index(THREAD) + k * THREADS, true, fetched[k]);
        }
        UNROLLED for (int k = 0; k < TURNS(CHUNKS); ++k) OWN(share_chunk)(ROW, fetched[k]);
    } else {
        // At a buffer's ends every load is tested.
        ROLLED for (int j = 0; j < TURNS(CHUNKS); ++j) {
            OWN(Fetched) fetched;
            OWN(fetch_chunk)(ROW, group, Index(THREAD) + j * THREADS, false, fetched);
            OWN(share_chunk)(ROW, fetched);
        }
    }
    BARRIER();
#endif
#if LATE_ITEMS
    ROLLED for (Index item = Index(THREAD); item < ITEMS; item += THREADS) {
        OWN(Held) held;
        OWN(load_item)(ROW, group, item, held);
        OWN(store_item)(ROW, held);
    }
#else
    UNROLLED for (int k = 0; k < TURNS(ITEMS); ++k) OWN(store_item)(ROW, held[k]);
#endif
}

#undef TURNS
