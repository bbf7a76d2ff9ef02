// The circular functions and their inverses. N is 32 or 64.
// GLSL promises only an absolute error of 2^-11, and only within one turn.

#define HALF_PI_fN fN(1.5707963267948966lf)

FUNCTION u32 multiply_high_u32(u32 a, u32 b) {
    u32 high, low;
    umulExtended(a, b, high, low);
    return high;
}

FUNCTION u64 multiply_high_u64(u64 a, u64 b) {
    u64 a0 = a & 0xfffffffful, a1 = a >> 32, b0 = b & 0xfffffffful, b1 = b >> 32;
    u64 middle = a1 * b0 + (a0 * b0 >> 32);
    return a1 * b1 + (middle >> 32) + ((a0 * b1 + (middle & 0xfffffffful)) >> 32);
}

// The N bits of the table that begin at bit `start`.
FUNCTION uN two_over_pi_uN(i32 start) {
    i32 word = start / N, shift = start % N;
    return (TWO_OVER_PI_uN[word] << shift) | (TWO_OVER_PI_uN[word + 1] >> 1 >> (N - 1 - shift));
}

// Payne and Hanek's reduction. Of 2 / pi only three words matter: earlier bits add whole turns.
FUNCTION fN reduce_large_fN(fN size, out u32 quadrant) {
    i32 exponent;
    uN significand = significand_fN(size, exponent);
    i32 start = exponent - FRACTION_BITS_fN - 2 + N;
    uN middle = two_over_pi_uN(start + N);
    uN carried = multiply_high_uN(significand, two_over_pi_uN(start + 2 * N));
    uN low = significand * middle + carried;
    uN high = significand * two_over_pi_uN(start) + multiply_high_uN(significand, middle) + uN(low < carried);
    // Two bits of quadrant, then the fraction of a quadrant, which from a half up counts back from the next.
    quadrant = u32(((high >> (N - 3)) + uN(1)) >> 1);
    high = (high << 2) | (low >> (N - 2));
    low <<= 2;
    bool back = high >= TOP_BIT_uN;
    fN fraction = fN(back ? ~high : high) + fN(back ? ~low : low) * two_to_fN(-N);
    return fraction * two_to_fN(-N) * (back ? -HALF_PI_fN : HALF_PI_fN);
}

// |x| = quadrant * pi / 2 + the result, modulo a turn. The result is within about pi / 4 of 0.
FUNCTION fN reduce_fN(fN x, out u32 quadrant) {
    fN size = abs_fN(x);
    quadrant = 0u;
    if (!isfinite_fN(x)) return NAN_fN;
    if (size > two_to_fN(FRACTION_BITS_fN / 2)) return reduce_large_fN(size, quadrant);
    precise fN n = round_fN(size * fN(0.6366197723675814lf));
    precise fN r = (((size - n * HALF_PI_0_fN) - n * HALF_PI_1_fN) - n * HALF_PI_2_fN) - n * HALF_PI_3_fN;
    quadrant = u32(n);
    return r;
}

// sin(quadrant * pi / 2 + r).
FUNCTION fN reduced_sin_fN(fN r, u32 quadrant) {
    fN z = r * r;
    fN result = (quadrant & 1u) == 0u ? r + r * z * sin_series_fN(z) : 1.0 + z * cos_series_fN(z);
    return (quadrant & 2u) == 0u ? result : -result;
}

FUNCTION fN times_sign_fN(fN x, fN y) { return decode_fN(encode_fN(x) ^ (encode_fN(y) & TOP_BIT_uN)); }

FUNCTION fN sin_fN(fN x) {
    u32 quadrant;
    fN r = reduce_fN(x, quadrant);
    return times_sign_fN(reduced_sin_fN(r, quadrant), x);
}

FUNCTION fN cos_fN(fN x) {
    u32 quadrant;
    fN r = reduce_fN(x, quadrant);
    return reduced_sin_fN(r, quadrant + 1u);
}

FUNCTION fN tan_fN(fN x) {
    u32 quadrant;
    fN r = reduce_fN(x, quadrant);
    return times_sign_fN(divide_fN(reduced_sin_fN(r, quadrant), reduced_sin_fN(r, quadrant + 1u)), x);
}

FUNCTION fN atan2_fN(fN y, fN x) {
    if (isnan_fN(x) || isnan_fN(y)) return NAN_fN;
    bool steep = magnitude_fN(y) > magnitude_fN(x);
    fN low = abs_fN(steep ? x : y), high = abs_fN(steep ? y : x);
    fN t = low == 0.0 ? fN(0) : low == high ? fN(1) : divide_fN(low, high);
    precise fN angle = t + t * (t * t) * atan_series_fN(t * t);
    if (steep) angle = HALF_PI_fN + (signbit_fN(x) ? angle : -angle);
    else if (signbit_fN(x)) angle = 2.0 * HALF_PI_fN - angle;
    return copysign_fN(angle, y);
}

// sqrt(1 - x^2), without cancellation near 1.
FUNCTION fN other_side_fN(fN x) { return sqrt_fN(multiply_fN(subtract_fN(fN(1), x), add_fN(fN(1), x))); }

FUNCTION fN atan_fN(fN x) { return atan2_fN(x, fN(1)); }
FUNCTION fN asin_fN(fN x) { return atan2_fN(x, other_side_fN(x)); }
FUNCTION fN acos_fN(fN x) { return atan2_fN(other_side_fN(x), x); }
