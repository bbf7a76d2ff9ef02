// Threads and shared memory, under the names that the common kernels use.
// Arguments and global memory follow, from addresses.glsl or bindings.glsl.
layout(local_size_x = THREADS) in;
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
#define bare_address(argument) (argument)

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
void share8(u32 at, u32 plus, u32 bits) { tile8[at + plus] = uint8_t(bits); }
void share16(u32 at, u32 plus, u32 bits) { tile16[at / 2u + plus / 2u] = uint16_t(bits); }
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
