// Words that blocks of one launch pass to one another. Each says for itself whether it has been written.
// Blocks spend much of their time waiting for them, so registers are limited to keep more blocks resident.
#undef BOUNDS
#define BOUNDS THREADS, 1024 / THREADS

FUNCTION u64 load_posted(u64 address) {
    u64 bits;
    asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(bits) : "l"(address) : "memory");
    return bits;
}

FUNCTION void store_posted(u64 address, u64 bits) {
    asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" :: "l"(address), "l"(bits) : "memory");
}

// Brings an address into the cache that all blocks share. The result is at most 255, and means nothing.
FUNCTION u32 prefetch(u64 address) {
    asm volatile("prefetch.global.L2 [%0];" :: "l"(address));
    return 0u;
}
