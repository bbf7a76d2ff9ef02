// What the threads that carry a loop need in order to hand values to one another.

// Global memory that the loop itself writes. Barriers order these like any other access.
#define reload8 load8
#define reload16 load16
#define reload32 load32
#define reload64 load64
#define publish8 store8
#define publish16 store16
#define publish32 store32
#define publish64 store64
#define WORKGROUP_BARRIER() __syncthreads()

#if CLUSTERED
#undef KERNEL
#define KERNEL extern "C" __global__ void __cluster_dims__(BLOCKS, 1, 1) __launch_bounds__(THREADS) \
    raster_kernel(const __grid_constant__ Arguments arguments)
#define TEAM_BARRIER() asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory")

#if SHARED_BYTES
// The same place in the shared memory of every block of the cluster.
FUNCTION void broadcast32(u32 at, u32 bits) {
    u32 own = u32(__cvta_generic_to_shared(tile)) + at;
    UNROLLED for (u32 block = 0u; block < BLOCKS; ++block) {
        u32 remote;
        asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(own), "r"(block));
        asm volatile("st.shared::cluster.u32 [%0], %1;" :: "r"(remote), "r"(bits) : "memory");
    }
}
#endif
#else
#define TEAM_BARRIER() __syncthreads()
#endif
