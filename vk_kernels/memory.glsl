// Arguments, threads and memory, under the names that the common kernels use.
layout(local_size_x = THREADS) in;
// Words come as push constants, or in a table if they are too many or the dispatch is to be replayed.
layout(buffer_reference, buffer_reference_align = 16) restrict readonly buffer Table { u64 word[WORDS]; };
#if WORDS <= 16
layout(constant_id = 0) const bool TABLED = false;
layout(push_constant) uniform Arguments { u64 word[WORDS]; } arguments;
#define WORD(k) (TABLED ? Table(arguments.word[0]).word[k] : arguments.word[k])
#else
layout(push_constant) uniform Arguments { Table table; } arguments;
#define WORD(k) arguments.table.word[k]
#endif
#define KERNEL void main()
#define ROW_PARAMETER u32 row
#define ROW_AT(first) first

#define GROUP (gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x)
#define THREAD gl_LocalInvocationID.x
#define BARRIER() barrier()
#define UNROLLED [[unroll]]
#define ROLLED [[dont_unroll]]
#define OUT(type) out type

#define Pair uvec2
#define Chunk uvec4
#define make_pair uvec2
#define make_chunk uvec4
layout(buffer_reference, buffer_reference_align = 1) buffer Global8 { uint8_t bits; };
layout(buffer_reference, buffer_reference_align = 2) buffer Global16 { uint16_t bits; };
layout(buffer_reference, buffer_reference_align = 4) buffer Global32 { u32 bits; };
layout(buffer_reference, buffer_reference_align = 8) buffer Global64 { Pair bits; };
layout(buffer_reference, buffer_reference_align = 16) buffer Global128 { Chunk bits; };

#define bare_address(argument) (argument)

u32 load8(u64 address) { return u32(Global8(address).bits); }
u32 load16(u64 address) { return u32(Global16(address).bits); }
u32 load32(u64 address) { return Global32(address).bits; }
Pair load64(u64 address) { return Global64(address).bits; }
Chunk load128(u64 address) { return Global128(address).bits; }

void store8(u64 address, u32 bits) { Global8(address).bits = uint8_t(bits); }
void store16(u64 address, u32 bits) { Global16(address).bits = uint16_t(bits); }
void store32(u64 address, u32 bits) { Global32(address).bits = bits; }
void store64(u64 address, Pair bits) { Global64(address).bits = bits; }
void store128(u64 address, Chunk bits) { Global128(address).bits = bits; }

u32 multiply_high(u32 a, u32 b) {
    u32 high, low;
    umulExtended(a, b, high, low);
    return high;
}

u32 funnel(u32 low, u32 high, u32 bits) { return u32(packUint2x32(uvec2(low, high)) >> (bits & 31u)); }

// The bits of thread `THREAD ^ mask`, or of thread `lane` of this thread's SUBGROUP. All must take part.
#define shuffle_xor(bits, mask) subgroupShuffleXor(bits, mask)
#define shuffle(bits, lane) subgroupShuffle(bits, (gl_SubgroupInvocationID & ~u32(SUBGROUP - 1)) + (lane))

#if SHARED_BYTES && EXPLICIT_LAYOUT
// These blocks are views of the same memory.
shared Tile8 { uint8_t tile8[SHARED_BYTES]; };
shared Tile16 { uint16_t tile16[SHARED_BYTES / 2]; };
shared Tile32 { u32 tile32[SHARED_BYTES / 4]; };
shared Tile64 { Pair tile64[SHARED_BYTES / 8]; };
shared Tile128 { Chunk tile128[SHARED_BYTES / 16]; };
u32 shared8(u32 at, u32 plus) { return u32(tile8[at + plus]); }
u32 shared16(u32 at, u32 plus) { return u32(tile16[at / 2u + plus / 2u]); }
u32 shared32(u32 at, u32 plus) { return tile32[at / 4u + plus / 4u]; }
Pair shared64(u32 at, u32 plus) { return tile64[at / 8u + plus / 8u]; }
Chunk shared128(u32 at, u32 plus) { return tile128[at / 16u + plus / 16u]; }
void share32(u32 at, u32 bits) { tile32[at / 4u] = bits; }
void share64(u32 at, Pair bits) { tile64[at / 8u] = bits; }
void share(u32 at, Chunk bits) { tile128[at / 16u] = bits; }
#elif SHARED_BYTES
shared u32 tile[SHARED_BYTES / 4];
u32 shared32(u32 at, u32 plus) { return tile[(at + plus) / 4u]; }
u32 shared8(u32 at, u32 plus) { return (shared32(at, plus) >> (8u * ((at + plus) & 3u))) & 0xffu; }
u32 shared16(u32 at, u32 plus) { return (shared32(at, plus) >> (8u * ((at + plus) & 2u))) & 0xffffu; }
Pair shared64(u32 at, u32 plus) { return Pair(shared32(at, plus), shared32(at, plus + 4u)); }
Chunk shared128(u32 at, u32 plus) { return Chunk(shared64(at, plus), shared64(at, plus + 8u)); }
void share32(u32 at, u32 bits) { tile[at / 4u] = bits; }
void share64(u32 at, Pair bits) { share32(at, bits.x); share32(at + 4u, bits.y); }
void share(u32 at, Chunk bits) { UNROLLED for (u32 k = 0u; k < 4u; ++k) tile[at / 4u + k] = bits[k]; }
#endif

#if ATOMICS
layout(buffer_reference, buffer_reference_align = 4) coherent buffer Atomic32 { u32 bits; };
layout(buffer_reference, buffer_reference_align = 4) coherent buffer Signed32 { i32 bits; };
layout(buffer_reference, buffer_reference_align = 8) coherent buffer Atomic64 { u64 bits; };
layout(buffer_reference, buffer_reference_align = 8) coherent buffer Signed64 { i64 bits; };
layout(buffer_reference, buffer_reference_align = 4) coherent buffer AtomicFloat { f32 number; };
layout(buffer_reference, buffer_reference_align = 8) coherent buffer AtomicDouble { f64 number; };
#define atomic_add32(address, value) atomicAdd(Atomic32(address).bits, u32(value))
#define atomic_add64(address, value) atomicAdd(Atomic64(address).bits, u64(value))
#define atomic_add_f32(address, value) atomicAdd(AtomicFloat(address).number, value)
#define atomic_add_f64(address, value) atomicAdd(AtomicDouble(address).number, value)
#define atomic_min_i32(address, value) atomicMin(Signed32(address).bits, value)
#define atomic_min_u32(address, value) atomicMin(Atomic32(address).bits, value)
#define atomic_min_i64(address, value) atomicMin(Signed64(address).bits, value)
#define atomic_min_u64(address, value) atomicMin(Atomic64(address).bits, value)
#define atomic_max_i32(address, value) atomicMax(Signed32(address).bits, value)
#define atomic_max_u32(address, value) atomicMax(Atomic32(address).bits, value)
#define atomic_max_i64(address, value) atomicMax(Signed64(address).bits, value)
#define atomic_max_u64(address, value) atomicMax(Atomic64(address).bits, value)
#define compare_and_swap32(address, expected, value) atomicCompSwap(Atomic32(address).bits, expected, value)
#define compare_and_swap64(address, expected, value) atomicCompSwap(Atomic64(address).bits, expected, value)
#endif
