// Words that blocks of one launch pass to one another. Each says for itself whether it has been written.
FUNCTION u64 load_posted(u64 address) {
    u64 bits;
    asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(bits) : "l"(address) : "memory");
    return bits;
}

FUNCTION void store_posted(u64 address, u64 bits) {
    asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" :: "l"(address), "l"(bits) : "memory");
}
