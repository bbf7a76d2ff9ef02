// Conversions. N is 32 or 64. A dialect replaces the 16-bit ones where its hardware rounds correctly.

FUNCTION f32 decode_bf16(u32 bits) { return decode_f32(bits << 16); }

// Drops the low `count` bits, rounding to nearest and ties to even.
FUNCTION u32 shift_rounding(u32 bits, u32 count) {
    return (bits + ((1u << (count - 1u)) - 1u) + ((bits >> count) & 1u)) >> count;
}

FUNCTION u32 encode_bf16(f32 x) { return isnan_f32(x) ? 0x7fc0u : shift_rounding(encode_f32(x), 16u); }

FUNCTION f32 decode_f16(u32 bits) {
    u32 size = bits & 0x7fffu;
    u32 wide = (size << 13) + (size >= 0x7c00u ? 0x70000000u : 0x38000000u);
    if (size < 0x400u) wide = encode_f32(f32(size) * 5.9604644775390625e-8f);  // units of 2^-24
    return decode_f32(wide | ((bits & 0x8000u) << 16));
}

FUNCTION u32 encode_f16(f32 x) {
    u32 size = magnitude_f32(x);
    u32 normal = min(shift_rounding(size - 0x38000000u, 13u), 0x7c00u);
    u32 subnormal = shift_rounding((size & 0x7fffffu) | 0x800000u, 126u - max(min(size >> 23, 112u), 101u));
    u32 bits = isnan_f32(x) ? 0x7e00u : size < 0x38800000u ? subnormal : normal;
    return bits | ((encode_f32(x) >> 16) & 0x8000u);
}

FUNCTION f32 narrow_f16(f32 x) { return decode_f16(encode_f16(x)); }
FUNCTION f32 narrow_bf16(f32 x) { return decode_bf16(encode_bf16(x)); }

FUNCTION u32 encode_two_f16(f32 low, f32 high) { return encode_f16(low) | (encode_f16(high) << 16); }

// A 16-bit float is reached through float32, and rounding twice can land on a false tie. So first cut the
// value to 16 significant bits, setting the last if any was lost: float32 then holds it exactly.
FUNCTION uN cut_sticky_uN(uN bits, i32 count) {
    uN lost = (uN(1) << count) - uN(1);
    return (bits | ((bits & lost) + lost)) & ~lost;
}

FUNCTION f64 sticky_f64(f64 x) { return decode_f64(cut_sticky_u64(encode_f64(x), 37)); }
FUNCTION uN sticky_uN(uN x) { return cut_sticky_uN(x, max(highest_bit_uN(x) - 15, 0)); }
FUNCTION iN sticky_iN(iN x) { return negate_if_iN(x < iN(0), sticky_uN(magnitude_iN(x))); }

// Float to integer truncates and saturates, and NaN gives 0. Out of range, neither language defines it.

FUNCTION i32 i32_from_fN(fN x) {
    if (abs_fN(x) < fN(2147483648.0f)) return i32(x);
    return isnan_fN(x) ? 0 : i32(signbit_fN(x) ? TOP_BIT_u32 : ~TOP_BIT_u32);
}

FUNCTION i64 i64_from_fN(fN x) {
    if (abs_fN(x) < fN(9223372036854775808.0f)) return i64(x);
    return isnan_fN(x) ? i64(0) : i64(signbit_fN(x) ? TOP_BIT_u64 : ~TOP_BIT_u64);
}

FUNCTION u32 u32_from_fN(fN x) {
    if (encode_fN(x) > INFINITY_BITS_fN) return 0u;  // negative or NaN
    return x < fN(4294967296.0f) ? u32(x) : ~0u;
}

FUNCTION u64 u64_from_fN(fN x) {
    if (encode_fN(x) > INFINITY_BITS_fN) return u64(0);
    return x < fN(18446744073709551616.0f) ? u64(x) : ~u64(0);
}
