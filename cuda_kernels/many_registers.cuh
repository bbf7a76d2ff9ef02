// Left to itself the compiler saves registers for the sake of more threads, and so makes a thread's loads wait
// for one another. A kernel with few threads gains more from having all of them in flight.
#undef KERNEL
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 2) \
    raster_kernel(const __grid_constant__ Arguments arguments)
