// What the convolution on tensor cores adds to fragments.cuh.
#define LOAD_PACKED(into, address) into = load128((address) + 16u * LANE_NUMBER)
#define load16_uncleared load16

#if WGMMA
// Four warps multiply together, each its own weights, with a patch that they read where it lies.
#define PUBLISH_PATCH() asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); BARRIER()
#define BEGIN_TAPS() asm volatile("wgmma.fence.sync.aligned;" ::: "memory")
#define END_TAPS() asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory")

// Unswizzled blocks of eight positions by eight channels, which may start at any position.
FUNCTION u64 describe_patch(u32 at) {
    return join((shared_address(at) & 0x3ffffu) >> 4 | CHUNK_PITCH >> 4 << 16, 8 * POSITION_PITCH >> 4);
}

FUNCTION void multiply_tap(u32 at, Fragment_a a[M_FRAGMENTS], Sums sums[M_FRAGMENTS * N_FRAGMENTS]) {
    UNROLLED for (int i = 0; i < M_FRAGMENTS; ++i) OWN(multiply)(sums + i * N_FRAGMENTS, a[i], describe_patch(at));
}
#endif
