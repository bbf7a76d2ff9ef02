// Tensor cores from sm_80 on. A fragment is 16 x 16, spread over the registers of a warp.
#define SUBGROUP_NUMBER (THREAD / 32u)
#define LANE_NUMBER (THREAD % 32u)
#define STRIP_BARRIER() __syncwarp()
#define UPDATED_ARRAY(type) type

typedef Chunk Fragment_a;
typedef Chunk Fragment_b;
struct Sums { float4 left, right; };

FUNCTION u32 shared_address(u32 at) { return u32(__cvta_generic_to_shared(tile)) + at; }

// Reads so many bytes, and fills the rest of the chunk with zeros.
FUNCTION void start_copy(u32 at, u64 source, u32 bytes) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :: "r"(shared_address(at)), "l"(source), "r"(bytes));
}
#define COMMIT_COPIES() asm volatile("cp.async.commit_group;")
#define AWAIT_COPIES(left) asm volatile("cp.async.wait_group %0;" :: "n"(left) : "memory")

// Four 8 x 8 blocks. Each lane points at one line of the block that lies `outer` and `k` into the fragment.
FUNCTION Chunk load_blocks(u32 at, u32 pitch, bool along_k, u32 outer, u32 k) {
    u32 line = LANE_NUMBER % 8u + (along_k ? outer : k);
    u32 address = shared_address(at) + line * pitch + 2u * (along_k ? k : outer);
    Chunk blocks;
#define LOAD_BLOCKS(how) \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(blocks.x), "=r"(blocks.y), "=r"(blocks.z), "=r"(blocks.w) : "r"(address) : "memory")
    if (along_k) LOAD_BLOCKS(""); else LOAD_BLOCKS(".trans");
    return blocks;
}
#define LOAD_FRAGMENT_a(into, at, pitch, along_k) \
    into = load_blocks(at, pitch, along_k, LANE_NUMBER & 8u, LANE_NUMBER / 16u * 8u)
#define LOAD_FRAGMENT_b(into, at, pitch, along_k) \
    into = load_blocks(at, pitch, along_k, LANE_NUMBER / 16u * 8u, LANE_NUMBER & 8u)

#if BFLOAT16
#define FACTORS "bf16.bf16"
#else
#define FACTORS "f16.f16"
#endif

FUNCTION float4 multiply_half(Fragment_a a, u32 b_early, u32 b_late, float4 sums) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." FACTORS ".f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_early), "r"(b_late));
    return sums;
}

FUNCTION Sums multiply_fragments(Fragment_a a, Fragment_b b, Sums sums) {
    return {multiply_half(a, b.x, b.y, sums.left), multiply_half(a, b.z, b.w, sums.right)};
}

FUNCTION Sums no_sums() { return {}; }

FUNCTION void share_sums(u32 at, u32 pitch, Sums sums) {
    at += LANE_NUMBER / 4u * pitch + LANE_NUMBER % 4u * 8u;
    SHARED(float2, at) = make_float2(sums.left.x, sums.left.y);
    SHARED(float2, at + 32u) = make_float2(sums.right.x, sums.right.y);
    SHARED(float2, at + 8u * pitch) = make_float2(sums.left.z, sums.left.w);
    SHARED(float2, at + 8u * pitch + 32u) = make_float2(sums.right.z, sums.right.w);
}

#ifdef ROUND_TWO
FUNCTION f32 paired(f32 low, f32 high) {
    u32 bits;
    asm("cvt.rn." ROUND_TWO ".f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return __uint_as_float(bits);
}

FUNCTION float4 paired(float4 low, float4 high) {
    return {paired(low.x, high.x), paired(low.y, high.y), paired(low.z, high.z), paired(low.w, high.w)};
}

// Two fragments, rounded to 16 bits, as the halves of one.
FUNCTION Sums paired(Sums low, Sums high) { return {paired(low.left, high.left), paired(low.right, high.right)}; }
#endif
