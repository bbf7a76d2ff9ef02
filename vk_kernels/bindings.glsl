// Arguments and global memory for a device with no optional feature: no addresses, and only 32-bit words.
// An address is made up. Its high word names a buffer, which is looked for among those bound.
//
// Generated: BINDINGS, and EACH_BINDING, which applies a macro to 0..BINDINGS-1.

// The host writes this before each dispatch. It is the first binding, so that stray indices can be reported.
layout(set = 0, binding = 0) readonly buffer Table { Pair fault[2]; Pair word[WORDS]; u32 name[BINDINGS]; } table;
#define WORD(k) packUint2x32(table.word[k])

#define DECLARE(k) layout(set = 0, binding = k) coherent buffer Bound##k { u32 words[]; } bound##k;
EACH_BINDING(DECLARE)

// Two bindings of one buffer have one name, so only the first is used, and the compiler sees the alias.
#define WHERE_BOUND(k) if (place.y == table.name[k]) ON_WORD(bound##k.words[place.x / 4u]); else
#define AT_ADDRESS Pair place = unpackUint2x32(address); u32 old = 0u; EACH_BINDING(WHERE_BOUND) {} return old;

#define ON_WORD(word) old = word
u32 load32(u64 address) { AT_ADDRESS }
#undef ON_WORD
#define ON_WORD(word) word = bits
u32 store32(u64 address, u32 bits) { AT_ADDRESS }
#undef ON_WORD

// Other threads may be storing the rest of the word.
#define ON_WORD(word) atomicAnd(word, bits | ~mask), atomicOr(word, bits & mask)
u32 store_bits(u64 address, u32 bits, u32 mask) { AT_ADDRESS }
#undef ON_WORD

#define SHIFT (8u * (u32(address) & 3u))
u32 load8(u64 address) { return load32(address) >> SHIFT & 0xffu; }
u32 load16(u64 address) { return load32(address) >> SHIFT & 0xffffu; }
Pair load64(u64 address) { return Pair(load32(address), load32(address | u64(4))); }
Chunk load128(u64 address) { return Chunk(load64(address), load64(address | u64(8))); }

void store64(u64 address, Pair bits) { store32(address, bits.x); store32(address | u64(4), bits.y); }
void store128(u64 address, Chunk bits) { store64(address, bits.xy); store64(address | u64(8), bits.zw); }
void store8(u64 address, u32 bits) { store_bits(address, bits << SHIFT, 0xffu << SHIFT); }
void store16(u64 address, u32 bits) { store_bits(address, bits << SHIFT, 0xffffu << SHIFT); }
#undef SHIFT

// What a loop hands from thread to thread is coherent already.
#define reload8 load8
#define reload16 load16
#define reload32 load32
#define reload64 load64
#define publish8 store8
#define publish16 store16
#define publish32 store32
#define publish64 store64

#if ATOMICS
#define ON_WORD(word) old = atomicCompSwap(word, expected, value)
u32 compare_and_swap32(u64 address, u32 expected, u32 value) { AT_ADDRESS }
#undef ON_WORD

#define BY_SWAPPING(name, type, folded) void name(u64 address, type value) { \
    for (u32 seen = load32(address), expected = ~seen; seen != expected;) { \
        expected = seen; \
        seen = compare_and_swap32(address, expected, u32(folded)); \
    } \
}
BY_SWAPPING(atomic_add32, u32, expected + value)
BY_SWAPPING(atomic_min_i32, i32, min(i32(expected), value))
BY_SWAPPING(atomic_min_u32, u32, min(expected, value))
BY_SWAPPING(atomic_max_i32, i32, max(i32(expected), value))
BY_SWAPPING(atomic_max_u32, u32, max(expected, value))
#endif
