// GLSL's side of bit casts and arithmetic. N is 32 or 64.
// `precise` stops a driver from reassociating. Nothing here or in the other function files counts on fma
// being fused, which Vulkan does not promise.

FUNCTION u32 encode_f32(f32 x) { return floatBitsToUint(x); }
FUNCTION u64 encode_f64(f64 x) { return doubleBitsToUint64(x); }
FUNCTION f32 decode_f32(u32 bits) { return uintBitsToFloat(bits); }
FUNCTION f64 decode_f64(u64 bits) { return uint64BitsToDouble(bits); }
FUNCTION i32 highest_bit_u32(u32 x) { return findMSB(x); }
FUNCTION i32 highest_bit_u64(u64 x) { return x >> 32 != 0ul ? 32 + findMSB(u32(x >> 32)) : findMSB(u32(x)); }

// 2^n, for n in the normal range.
FUNCTION fN two_to_fN(i32 n) { return decode_fN(uN(n + BIAS_fN) << FRACTION_BITS_fN); }

// The hardware may flush float32's subnormals, which a cast has to keep.
FUNCTION f32 f32_from_f64(f64 x) {
    if (magnitude_f64(x) >= encode_f64(two_to_f64(-126))) return f32(x);
    return decode_f32(u32(roundEven(abs(x) * two_to_f64(149))) | (signbit_f64(x) ? TOP_BIT_u32 : 0u));
}

FUNCTION f64 f64_from_f32(f32 x) {
    if (magnitude_f32(x) >= 0x800000u) return f64(x);
    f64 size = f64(magnitude_f32(x)) * two_to_f64(-149);
    return signbit_f32(x) ? negative_f64(size) : size;
}

FUNCTION f32 rough_exp2(f32 x) { return exp2(x); }
FUNCTION f32 rough_reciprocal(f32 x) { return 1.0 / x; }

FUNCTION fN add_fN(fN a, fN b) { precise fN sum = a + b; return sum; }
FUNCTION fN subtract_fN(fN a, fN b) { precise fN difference = a - b; return difference; }
FUNCTION fN multiply_fN(fN a, fN b) { precise fN product = a * b; return product; }
FUNCTION fN divide_fN(fN a, fN b) { precise fN quotient = a / b; return quotient; }

FUNCTION fN floor_fN(fN x) { return copysign_fN(floor(x), x); }
FUNCTION fN ceil_fN(fN x) { return copysign_fN(ceil(x), x); }
FUNCTION fN trunc_fN(fN x) { return copysign_fN(trunc(x), x); }
FUNCTION fN round_fN(fN x) { return copysign_fN(roundEven(x), x); }
