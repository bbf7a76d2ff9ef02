// What the convolution on tensor cores adds to fragments.glsl.
layout(buffer_reference, buffer_reference_align = 16) readonly buffer Packed { Chunk chunks[]; };
#define LOAD_PACKED(into, address) \
    coopMatLoad(into, Packed(address).chunks, 0u, FRAGMENT_K / 8u, gl_CooperativeMatrixLayoutRowMajor)

// NVIDIA's driver clears the high half of a 16-bit load at once, and so waits for it. This leaves that to its user.
layout(buffer_reference, buffer_reference_align = 2) readonly buffer Signed16 { int16_t bits; };
u32 load16_uncleared(u64 address) { return u32(i32(Signed16(address).bits)); }
