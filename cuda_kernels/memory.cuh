// Arguments, threads and memory, under the names that the common kernels use.
struct Arguments { u64 word[WORDS]; };
#define BOUNDS THREADS
#define KERNEL extern "C" __global__ void __launch_bounds__(BOUNDS) \
    raster_kernel(const __grid_constant__ Arguments arguments)
#define ROW_PARAMETER const Arguments& arguments, u32 row
#define ROW_AT(first) arguments, first
#define WORD(k) arguments.word[k]

#define GROUP blockIdx.x
#define THREAD threadIdx.x
#define BARRIER() __syncthreads()
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define OUT(type) type&

typedef uint2 Pair;
typedef uint4 Chunk;
#define make_pair make_uint2
#define make_chunk make_uint4
#define GLOBAL(type, address) ((type*)__cvta_global_to_generic(address))

// An argument used as an address with nothing added. NVRTC 13.0 can loop forever if it sees through that.
FUNCTION u64 bare_address(u64 argument) {
    asm("" : "+l"(argument));
    return argument;
}

FUNCTION u32 load8(u64 address) { return *GLOBAL(unsigned char, address); }
FUNCTION u32 load16(u64 address) { return *GLOBAL(unsigned short, address); }
FUNCTION u32 load32(u64 address) { return *GLOBAL(u32, address); }
FUNCTION Pair load64(u64 address) { return *GLOBAL(Pair, address); }
FUNCTION Chunk load128(u64 address) { return *GLOBAL(Chunk, address); }

FUNCTION void store8(u64 address, u32 bits) { *GLOBAL(unsigned char, address) = bits; }
FUNCTION void store16(u64 address, u32 bits) { *GLOBAL(unsigned short, address) = bits; }
FUNCTION void store32(u64 address, u32 bits) { *GLOBAL(u32, address) = bits; }
FUNCTION void store64(u64 address, Pair bits) { *GLOBAL(Pair, address) = bits; }
// Spelt out, because the compiler splits a plain store to share its last word with a neighbouring branch.
FUNCTION void store128(u64 address, Chunk bits) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
                 :: "l"(address), "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w) : "memory");
}

FUNCTION u32 multiply_high(u32 a, u32 b) { return __umulhi(a, b); }
FUNCTION u32 funnel(u32 low, u32 high, u32 bits) { return __funnelshift_r(low, high, bits); }

// The bits of thread `THREAD ^ mask`, or of thread `lane` of this thread's SUBGROUP. All must take part.
#define shuffle_xor(bits, mask) __shfl_xor_sync(0xffffffffu, bits, mask)
#define shuffle(bits, lane) __shfl_sync(0xffffffffu, bits, lane, SUBGROUP)

#if SHARED_BYTES
#if DYNAMIC_SHARED
extern __shared__ __align__(1024) Chunk tile[];
#else
__shared__ Chunk tile[SHARED_BYTES / 16];
#endif
#define SHARED(type, byte) (*(type*)((char*)tile + (byte)))
FUNCTION u32 shared8(u32 at, u32 plus) { return SHARED(unsigned char, at + plus); }
FUNCTION u32 shared16(u32 at, u32 plus) { return SHARED(unsigned short, at + plus); }
FUNCTION u32 shared32(u32 at, u32 plus) { return SHARED(u32, at + plus); }
FUNCTION Pair shared64(u32 at, u32 plus) { return SHARED(Pair, at + plus); }
FUNCTION Chunk shared128(u32 at, u32 plus) { return SHARED(Chunk, at + plus); }
FUNCTION void share8(u32 at, u32 plus, u32 bits) { SHARED(unsigned char, at + plus) = bits; }
FUNCTION void share16(u32 at, u32 plus, u32 bits) { SHARED(unsigned short, at + plus) = bits; }
FUNCTION void share32(u32 at, u32 bits) { SHARED(u32, at) = bits; }
FUNCTION void share64(u32 at, Pair bits) { SHARED(Pair, at) = bits; }
FUNCTION void share(u32 at, Chunk bits) { SHARED(Chunk, at) = bits; }
#endif

#if ATOMICS
#define atomic_add32(address, value) atomicAdd(GLOBAL(u32, address), u32(value))
#define atomic_add64(address, value) atomicAdd(GLOBAL(u64, address), u64(value))
#define atomic_add_f32(address, value) atomicAdd(GLOBAL(f32, address), value)
#define atomic_add_f64(address, value) atomicAdd(GLOBAL(f64, address), value)
#define atomic_min_i32(address, value) atomicMin(GLOBAL(i32, address), value)
#define atomic_min_u32(address, value) atomicMin(GLOBAL(u32, address), value)
#define atomic_min_i64(address, value) atomicMin(GLOBAL(i64, address), value)
#define atomic_min_u64(address, value) atomicMin(GLOBAL(u64, address), value)
#define atomic_max_i32(address, value) atomicMax(GLOBAL(i32, address), value)
#define atomic_max_u32(address, value) atomicMax(GLOBAL(u32, address), value)
#define atomic_max_i64(address, value) atomicMax(GLOBAL(i64, address), value)
#define atomic_max_u64(address, value) atomicMax(GLOBAL(u64, address), value)
// From sm_90.
#define atomic_add_f32x2(address, a, b) \
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" :: "l"(address), "f"(a), "f"(b) : "memory")
#define atomic_add_f32x4(address, a, b, c, d) \
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" \
                 :: "l"(address), "f"(a), "f"(b), "f"(c), "f"(d) : "memory")
#define compare_and_swap32(address, expected, bits) atomicCAS(GLOBAL(u32, address), expected, bits)
#define compare_and_swap64(address, expected, bits) atomicCAS(GLOBAL(u64, address), expected, bits)
#endif
