// GLSL's side of bit casts and arithmetic. N is 32 or 64.
// `precise` stops a driver from reassociating. Nothing here or in the other function files counts on fma
// being fused, which Vulkan does not promise.

FUNCTION u32 encode_f32(f32 x) { return floatBitsToUint(x); }
FUNCTION u64 encode_f64(f64 x) { return doubleBitsToUint64(x); }
FUNCTION f32 decode_f32(u32 bits) { return uintBitsToFloat(bits); }
FUNCTION f64 decode_f64(u64 bits) { return uint64BitsToDouble(bits); }
FUNCTION i32 highest_bit_u32(u32 x) { return findMSB(x); }
FUNCTION i32 highest_bit_u64(u64 x) { return x >> 32 != 0ul ? 32 + findMSB(u32(x >> 32)) : findMSB(u32(x)); }

// Where a driver may take every float for finite, it must not see a zero: it would fold 0 * x, 0 / x and x + 0.
FUNCTION f32 zero_f32(u32 sign) { return decode_f32(sign | (gl_NumWorkGroups.z >> 31)); }

// The hardware may flush float32's subnormals, which a cast has to keep.
FUNCTION f32 f32_from_f64(f64 x) {
    if (magnitude_f64(x) >= encode_f64(two_to_f64(-126))) return f32(x);
    return decode_f32(u32(round_f64(abs(x) * two_to_f64(149))) | (signbit_f64(x) ? TOP_BIT_u32 : 0u));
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

// What rounding took from `sum`, which is a + b.
FUNCTION fN sum_error_fN(fN a, fN b, fN sum) {
    precise fN from_b = sum - a;
    precise fN error = (a - (sum - from_b)) + (b - from_b);
    return error;
}

FUNCTION fN upper_half_fN(fN x) { return decode_fN(encode_fN(x) & (~uN(0) << (FRACTION_BITS_fN / 2 + 1))); }

// a * b - nearby, without rounding the product: halves multiply exactly.
FUNCTION fN product_error_fN(fN a, fN b, fN nearby) {
    precise fN a0 = upper_half_fN(a), a1 = a - a0, b0 = upper_half_fN(b), b1 = b - b0;
    precise fN error = fma(a1, b1, fma(a1, b0, fma(a0, b1, fma(a0, b0, -nearby))));
    return error;
}

// Below this, the terms of a product's error may underflow.
#define TINY_fN two_to_fN(2 * FRACTION_BITS_fN + 4 - BIAS_fN)

// GLSL's division may be 2.5 units off, enough for floor(21.0 / 7.0) to be 2. One Newton step repairs it.
FUNCTION fN divide_fN(fN a, fN b) {
    // It is also undefined for the largest divisors, so halve the divisor's exponent.
    fN scale = two_to_fN(BIAS_fN / 2 - i32(magnitude_fN(b) >> (FRACTION_BITS_fN + 1)));
    // A driver may take a quotient by a constant zero as undefined, so multiply by infinity instead.
    bool by_zero = b * scale == 0.0;
    precise fN top = a * (by_zero ? INFINITY_fN : scale), bottom = by_zero ? copysign_fN(fN(1), b) : b * scale;
    precise fN rough = top / bottom;
    precise fN better = rough - product_error_fN(rough, bottom, top) / bottom;
    return min(abs(top), abs(rough)) > TINY_fN && isfinite_fN(better) ? better : rough;
}

// That quotient can still be the wrong neighbour of a near tie, which truncating would show in a whole number.
FUNCTION fN trunc_divide_fN(fN a, fN b) {
    fN scale = two_to_fN(BIAS_fN / 2 - i32(magnitude_fN(b) >> (FRACTION_BITS_fN + 1)));
    precise fN top = abs(a * scale), bottom = abs(b * scale);
    fN quotient = divide_fN(a, b), excess = product_error_fN(abs(quotient), bottom, top);
    fN other = decode_fN(excess > 0.0 ? encode_fN(quotient) - uN(1) : encode_fN(quotient) + uN(1));
    fN others_excess = product_error_fN(abs(other), bottom, top);
    bool comparable = abs(quotient) > 0.5 && isfinite_fN(excess) && isfinite_fN(others_excess);
    return trunc_fN(comparable && abs(others_excess) < abs(excess) ? other : quotient);
}

FUNCTION fN sqrt_fN(fN x) {
    precise fN rough = sqrt(x);
    precise fN better = rough - 0.5 * product_error_fN(rough, rough, x) / rough;
    if (x == 0.0) return copysign_fN(fN(0), x);
    return x < 0.0 ? NAN_fN : x > TINY_fN && isfinite_fN(better) ? better : rough;
}

FUNCTION f32 rsqrt_f32(f32 x) {
    return x < 0.0 ? NAN_f32 : x == 0.0 ? copysign_f32(INFINITY_f32, x) : inversesqrt(x);
}

FUNCTION f64 rsqrt_f64(f64 x) { return divide_f64(1.0, sqrt_f64(x)); }

// For a finite x that is not 0: |x| = significand * 2^(exponent - FRACTION_BITS), subnormals normalised.
FUNCTION uN significand_fN(fN x, out i32 exponent) {
    uN size = magnitude_fN(x);
    i32 field = max(i32(size >> FRACTION_BITS_fN), 1);
    uN significand = size - (uN(field - 1) << FRACTION_BITS_fN);
    i32 shift = FRACTION_BITS_fN - highest_bit_uN(significand);
    exponent = field - BIAS_fN - shift;
    return significand << shift;
}

// Exact, by long division of the significands: at most 35 trips for float32 and 191 for float64.
FUNCTION fN fmod_fN(fN a, fN b) {
    if (!isfinite_fN(a) || isnan_fN(b) || !nonzero_fN(b)) return NAN_fN;
    if (magnitude_fN(a) < magnitude_fN(b)) return a;
    const i32 spare = N - 1 - FRACTION_BITS_fN;
    i32 from, exponent;
    uN divisor = significand_fN(b, exponent);
    uN rest = significand_fN(a, from) % divisor;
    for (i32 gap = from - exponent; gap > 0; gap -= spare) rest = (rest << min(gap, spare)) % divisor;
    if (rest == uN(0)) return copysign_fN(fN(0), a);
    i32 shift = min(FRACTION_BITS_fN - highest_bit_uN(rest), exponent + BIAS_fN - 1);
    rest = shift >= 0 ? rest << shift : rest >> -shift;
    return copysign_fN(decode_fN(rest + (uN(exponent + BIAS_fN - 1 - shift) << FRACTION_BITS_fN)), a);
}

// Not the built-ins: some drivers leave a float64 above 2^24 as it is, and may lose the sign of a zero.
FUNCTION fN trunc_fN(fN x) {
    i32 exponent = i32(magnitude_fN(x) >> FRACTION_BITS_fN) - BIAS_fN;
    i32 dropped = exponent < 0 ? N - 1 : max(FRACTION_BITS_fN - exponent, 0);
    return decode_fN(encode_fN(x) & (~uN(0) << dropped));
}

FUNCTION bool is_whole_fN(fN x) { return encode_fN(trunc_fN(x)) == encode_fN(x); }
FUNCTION fN floor_fN(fN x) { return signbit_fN(x) && !is_whole_fN(x) ? trunc_fN(x) - 1.0 : trunc_fN(x); }
FUNCTION fN ceil_fN(fN x) { return negative_fN(floor_fN(negative_fN(x))); }

// From here up every float is whole.
#define HUGE_fN two_to_fN(FRACTION_BITS_fN)

FUNCTION fN round_fN(fN x) {
    precise fN rounded = (abs(x) + HUGE_fN) - HUGE_fN;
    return abs(x) < HUGE_fN ? copysign_fN(rounded, x) : x;
}
