// What the convolution on tensor cores adds to fragments.glsl.
layout(buffer_reference, buffer_reference_align = 16) readonly buffer Packed { Chunk chunks[]; };
#define LOAD_PACKED(into, address) \
    coopMatLoad(into, Packed(address).chunks, 0u, FRAGMENT_K / 8u, gl_CooperativeMatrixLayoutRowMajor)
