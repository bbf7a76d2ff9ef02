// A team that is a whole cluster of CLUSTER blocks. Each sends its total to all, which add them in one order.
// Successive totals take turns at two sides, so a barrier for each is enough.
//
// Generated: CLUSTER, and EXCHANGE, the place in shared memory of 2 * CLUSTER slots of 8 bytes.
#undef KERNEL
#define KERNEL extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(THREADS, 1024 / THREADS) \
    raster_kernel(const __grid_constant__ Arguments arguments)

// No block may be sent anything before it has started.
FUNCTION void announce_start() { asm volatile("barrier.cluster.arrive.relaxed;"); }
FUNCTION void await_starts() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

FUNCTION void exchange(u64 bits, u32 side) {
    if (THREAD < CLUSTER) {
        u32 slot = u32(__cvta_generic_to_shared(tile)) + EXCHANGE + 8u * (side * CLUSTER + GROUP % CLUSTER);
        asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(slot) : "r"(THREAD));
        asm volatile("st.shared::cluster.u64 [%0], %1;" :: "r"(slot), "l"(bits) : "memory");
    }
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

FUNCTION u64 exchanged(u32 side, u32 block) { return SHARED(u64, EXCHANGE + 8u * (side * CLUSTER + block)); }
