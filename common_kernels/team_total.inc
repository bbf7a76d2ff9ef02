// One fold across a team, always in the same order. Every thread of the workgroup takes part and learns its
// team's total. The NEAR members that share a subgroup shuffle; the subgroups meet in shared memory.
//
// Generated: NEAR, Total, TOTAL_BYTES, to_bits, from_bits, combine.
#if NEAR > 1
FUNCTION Total FOLD(among)(Total total, int members) {
    UNROLLED for (int distance = APART; distance < APART * members; distance *= 2) {
        u64 bits = FOLD(to_bits)(total);
        u32 low = shuffle_xor(u32(bits), u32(distance));
        u32 high = TOTAL_BYTES == 8 ? shuffle_xor(u32(bits >> 32), u32(distance)) : 0u;
        total = FOLD(combine)(total, FOLD(from_bits)(join(low, high)));
    }
    return total;
}
#else
FUNCTION Total FOLD(among)(Total total, int members) { return total; }
#endif

#if TEAM > NEAR
#define FAR (TEAM / NEAR)
#define READERS (NEAR < FAR ? NEAR : FAR)
// Where this thread's team keeps the total of its subgroup number `far`.
FUNCTION u32 FOLD(slot)(u32 far) {
    return ((THREAD / u32(APART * TEAM) * u32(FAR) + far) * u32(APART) + THREAD % u32(APART)) * u32(TOTAL_BYTES);
}

FUNCTION Total FOLD(shared_total)(u32 far) {
    u32 at = FOLD(slot)(far);
    return FOLD(from_bits)(join(shared32(at, 0u), TOTAL_BYTES == 8 ? shared32(at, 4u) : 0u));
}

FUNCTION Total FOLD(team_total)(Total own) {
    u32 member = team_member();
    u64 bits = FOLD(to_bits)(FOLD(among)(own, NEAR));
    if (member % u32(NEAR) == 0u) {
        u32 at = FOLD(slot)(member / u32(NEAR));
        share32(at, u32(bits));
        if (TOTAL_BYTES == 8) share32(at + 4u, u32(bits >> 32));
    }
    BARRIER();
    Total total = FOLD(shared_total)(member % u32(READERS));
    for (int k = READERS; k < FAR; k += READERS) {
        total = FOLD(combine)(total, FOLD(shared_total)(member % u32(READERS) + u32(k)));
    }
    BARRIER();  // the next fold uses the same slots
    return FOLD(among)(total, READERS);
}
#undef FAR
#undef READERS
#else
FUNCTION Total FOLD(team_total)(Total own) { return FOLD(among)(own, NEAR); }
#endif
