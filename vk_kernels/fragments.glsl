// Tensor cores as cooperative matrices. A fragment is spread over the registers of a subgroup.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#if BFLOAT16
#extension GL_EXT_bfloat16 : require
#define Factor bfloat16_t
#else
#define Factor float16_t
#endif

#define SUBGROUP_NUMBER gl_SubgroupID
#define LANE_NUMBER gl_SubgroupInvocationID
#define STRIP_BARRIER() \
    controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, gl_StorageSemanticsShared, gl_SemanticsAcquireRelease)
#define UPDATED_ARRAY(type) inout type

#define Fragment_a coopmat<Factor, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_K, gl_MatrixUseA>
#define Fragment_b coopmat<Factor, gl_ScopeSubgroup, FRAGMENT_K, FRAGMENT_N, gl_MatrixUseB>
#define Sums coopmat<f32, gl_ScopeSubgroup, FRAGMENT_M, FRAGMENT_N, gl_MatrixUseAccumulator>

// Every tile comes through registers.
#define COMMIT_COPIES()
#define AWAIT_COPIES(left)

#if EXPLICIT_LAYOUT
#define IN_TILE(at, pitch) tile128, (at) / 16u, (pitch) / 16u
#else
#define IN_TILE(at, pitch) tile, (at) / 4u, (pitch) / 4u
#endif
#define ORDER(by_rows) ((by_rows) ? gl_CooperativeMatrixLayoutRowMajor : gl_CooperativeMatrixLayoutColumnMajor)
#define LOAD_FRAGMENT_a(into, at, pitch, along_k) coopMatLoad(into, IN_TILE(at, pitch), ORDER(along_k))
#define LOAD_FRAGMENT_b(into, at, pitch, along_k) coopMatLoad(into, IN_TILE(at, pitch), ORDER(!(along_k)))

#define multiply_fragments coopMatMulAdd
#define no_sums() Sums(0.0)
#define share_sums(at, pitch, sums) coopMatStore(sums, IN_TILE(at, pitch), ORDER(true))

// A driver may truncate when it converts to bfloat16. A sum's NaN is quiet, so it survives being cut short.
u32 near_bf16(f32 sum) {
    u32 bits = floatBitsToUint(sum);
    bool even_tie = ((bits ^ 0x8000u) & 0x1ffffu) == 0u;
    return isnan(sum) || even_tie ? bits : bits + 0x8000u;
}
u32 round_two_bf16(f32 low, f32 high) { return (near_bf16(low) >> 16) | (near_bf16(high) & 0xffff0000u); }

#ifdef ROUND_TWO
// Two fragments, rounded to 16 bits, as the halves of one. Which lane holds which element does not matter.
Sums paired(Sums low, Sums high) {
    UNROLLED for (int k = 0; k < low.length(); ++k) low[k] = uintBitsToFloat(ROUND_TWO(low[k], high[k]));
    return low;
}
#endif
