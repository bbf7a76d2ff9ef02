// Hopper's asynchronous instructions. Shared memory is addressed by 32-bit numbers.

FUNCTION u32 shared_address(u32 byte) { return u32(__cvta_generic_to_shared(tile)) + byte; }

// A barrier completes a phase when `arrivals` threads have arrived and the bytes that they expect have too.
FUNCTION void make_barrier(u32 barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(barrier), "r"(arrivals) : "memory");
}

// Before any block of the cluster uses another's barriers.
FUNCTION void publish_barriers() {
#if CLUSTER > 1
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#else
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    BARRIER();
#endif
}

FUNCTION void arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(barrier) : "memory");
}

// At the same barrier in a block of this cluster.
FUNCTION void arrive_in(u32 block, u32 barrier) {
#if CLUSTER > 1
    asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
                 "  mbarrier.arrive.shared::cluster.b64 _, [there]; }" :: "r"(barrier), "r"(block) : "memory");
#else
    arrive(barrier);
#endif
}

FUNCTION void arrive_expecting(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(barrier), "r"(bytes) : "memory");
}

// Until the latest phase of this parity is complete. A new barrier counts as having completed an odd one.
FUNCTION void await(u32 barrier, u32 parity) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 "  @!done bra again; }" :: "r"(barrier), "r"(parity) : "memory");
}

// The copy engine brings one box of a tensor map, with zeros for what lies outside, and tells the barrier.
FUNCTION void copy_box(u32 to, const u64* map, i32 x, i32 y, i32 z, u32 barrier) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];"
                 :: "r"(to), "l"(map), "r"(x), "r"(y), "r"(z), "r"(barrier) : "memory");
}

// The same, to that place and that barrier in every block of the cluster.
FUNCTION void copy_box_to_all(u32 to, const u64* map, i32 x, i32 y, i32 z, u32 barrier) {
#if CLUSTER > 1
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3, %4}], [%5], %6;"
                 :: "r"(to), "l"(map), "r"(x), "r"(y), "r"(z), "r"(barrier),
                    "h"((unsigned short)((1 << CLUSTER) - 1)) : "memory");
#else
    copy_box(to, map, x, y, z, barrier);
#endif
}

// How wgmma finds a matrix whose 128-byte lines are swizzled in eights. Where the lines run along m or n,
// the next 64 of those are `box_bytes` on.
FUNCTION u64 describe_matrix(u32 address, u32 box_bytes) {
    const u32 eight_lines = 1024u, swizzle_128 = 1u << 30;
    return join((address & 0x3ffffu) >> 4 | box_bytes >> 4 << 16, eight_lines >> 4 | swizzle_128);
}

FUNCTION void begin_multiplying() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FUNCTION void end_multiplying() {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

// The compiler does not know that wgmma writes its registers late: this keeps their readers behind a wait.
FUNCTION void settle(f32& value) { asm volatile("" : "+f"(value) :: "memory"); }

// Four 8 x 8 matrices of 16-bit numbers. Each lane holds a pair from each, and says where one row goes.
FUNCTION void share_matrices(u32 row_address, u32 a, u32 b, u32 c, u32 d) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :: "r"(row_address), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

FUNCTION u32 round_pair(f32 low, f32 high) {
    u32 bits;
    asm("cvt.rn." ROUNDED_TYPE "x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}
