// The tiled map. Operands that disagree with the store on the fast axis are read in their own order into
// shared memory, a chunk to a thread, and from there in the store's order. With no such chunks, each item
// is a block that its thread transposes in registers.
//
// Generated: CHUNKS, Fetched, fetch_chunk, share_chunk; ITEMS, Held, load_item, store_item.
#define TURNS(count) ((count + THREADS - 1) / THREADS)

FUNCTION void OWN(run)(ROW_PARAMETER, Index group) {
#if CHUNKS
    OWN(Fetched) fetched[TURNS(CHUNKS)];
    UNROLLED for (int k = 0; k < TURNS(CHUNKS); ++k) {
        OWN(fetch_chunk)(ROW, group, Index(THREAD) + k * THREADS, fetched[k]);
    }
#endif
    // The other operands come straight from memory, while the chunks are on their way.
    OWN(Held) held[TURNS(ITEMS)];
    UNROLLED for (int k = 0; k < TURNS(ITEMS); ++k) {
        OWN(load_item)(ROW, group, Index(THREAD) + k * THREADS, held[k]);
    }
#if CHUNKS
    UNROLLED for (int k = 0; k < TURNS(CHUNKS); ++k) OWN(share_chunk)(ROW, fetched[k]);
    BARRIER();
#endif
    UNROLLED for (int k = 0; k < TURNS(ITEMS); ++k) OWN(store_item)(ROW, held[k]);
}

#undef TURNS
