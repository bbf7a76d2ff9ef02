// float16 conversion on a device that rounds to even and keeps float16's subnormals, infinities and NaN.

FUNCTION f32 decode_f16(u32 bits) {
    float16_t x = unpackFloat2x16(bits).x;
    return f32(x);
}

FUNCTION u32 encode_f16(f32 x) { return packFloat2x16(f16vec2(float16_t(x), float16_t(0))); }
FUNCTION u32 encode_two_f16(f32 low, f32 high) { return packFloat2x16(f16vec2(vec2(low, high))); }

// Setting the sign again changes nothing, but keeps a driver from cancelling the two conversions.
FUNCTION f32 narrow_f16(f32 x) { return decode_f16(encode_f16(x) | ((encode_f32(x) >> 16) & 0x8000u)); }
