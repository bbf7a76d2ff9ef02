// A running fold's totals, passed between threads by shuffles and through shared memory.
//
// Generated: Total, HALVES (its 32-bit words), total_bits, total_from, combine.
FUNCTION Total total_of_lane(Total own, u32 lane) {
    u64 bits = total_bits(own);
    return total_from(join(shuffle(u32(bits), lane), HALVES > 1 ? shuffle(u32(bits >> 32), lane) : 0u));
}

// The totals of a span of neighbouring threads combined, up to and including this thread's.
FUNCTION Total scan_span(Total total, u32 span) {
    u32 lane = THREAD % u32(SUBGROUP);
    UNROLLED for (u32 gap = 1u; gap < span; gap *= 2u) {
        Total earlier = total_of_lane(total, (lane - gap) % u32(SUBGROUP));
        total = lane % span >= gap ? combine(earlier, total) : total;
    }
    return total;
}

FUNCTION void share_total(u32 slot, Total total) {
    share32(8u * slot, u32(total_bits(total)));
    if (HALVES > 1) share32(8u * slot + 4u, u32(total_bits(total) >> 32));
}

FUNCTION Total shared_total(u32 slot) {
    return total_from(join(shared32(8u * slot, 0u), HALVES > 1 ? shared32(8u * slot, 4u) : 0u));
}
