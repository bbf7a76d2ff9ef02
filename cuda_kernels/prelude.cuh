// The names that CUDA and GLSL share. No header is included: each would add to every compilation.
typedef int i32;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;
#define FUNCTION __device__ __forceinline__
