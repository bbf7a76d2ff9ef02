// Images of RGBA texels. Every dtype is held as unsigned integers of its width, which keeps every bit.
#extension GL_EXT_nonuniform_qualifier : require

// One array of descriptors holds all the device's images, and an image's address has its number.
layout(set = 0, binding = 0, rgba8ui) uniform uimage2D images8[];
layout(set = 0, binding = 0, rgba16ui) uniform uimage2D images16[];
layout(set = 0, binding = 0, rgba32ui) uniform uimage2D images32[];
#define descriptor_of(address) (u32((address) >> DESCRIPTOR_SHIFT) & 0xfffffu)

#define load_texel8(image, x, y) imageLoad(images8[image], ivec2(x, y))
#define load_texel16(image, x, y) imageLoad(images16[image], ivec2(x, y))
#define load_texel32(image, x, y) imageLoad(images32[image], ivec2(x, y))

#define store_texel8(image, x, y, lanes) imageStore(images8[image], ivec2(x, y), lanes)
#define store_texel16(image, x, y, lanes) imageStore(images16[image], ivec2(x, y), lanes)
#define store_texel32(image, x, y, lanes) imageStore(images32[image], ivec2(x, y), lanes)
