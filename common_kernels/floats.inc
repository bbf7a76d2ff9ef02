// Float ops that are the same in CUDA and GLSL. N is 32 or 64.
// Tests on a float's bits survive any optimiser, and see the subnormals that arithmetic may flush.

#define FRACTION_BITS_f32 23
#define FRACTION_BITS_f64 52
#define BIAS_f32 127
#define BIAS_f64 1023
#define INFINITY_BITS_fN (uN(2 * BIAS_fN + 1) << FRACTION_BITS_fN)
#define INFINITY_fN decode_fN(INFINITY_BITS_fN)
#define NAN_fN decode_fN(INFINITY_BITS_fN | (INFINITY_BITS_fN >> 1))

// 2^n, for n in the normal range.
FUNCTION fN two_to_fN(i32 n) { return decode_fN(uN(n + BIAS_fN) << FRACTION_BITS_fN); }

FUNCTION uN magnitude_fN(fN x) { return encode_fN(x) & ~TOP_BIT_uN; }
FUNCTION bool signbit_fN(fN x) { return iN(encode_fN(x)) < iN(0); }
FUNCTION bool nonzero_fN(fN x) { return magnitude_fN(x) != uN(0); }
FUNCTION bool isnan_fN(fN x) { return magnitude_fN(x) > INFINITY_BITS_fN; }
FUNCTION bool isinf_fN(fN x) { return magnitude_fN(x) == INFINITY_BITS_fN; }
FUNCTION bool isfinite_fN(fN x) { return magnitude_fN(x) < INFINITY_BITS_fN; }

FUNCTION fN abs_fN(fN x) { return decode_fN(magnitude_fN(x)); }
FUNCTION fN negative_fN(fN x) { return decode_fN(encode_fN(x) ^ TOP_BIT_uN); }
FUNCTION fN copysign_fN(fN x, fN y) { return decode_fN(magnitude_fN(x) | (encode_fN(y) & TOP_BIT_uN)); }
FUNCTION fN sign_fN(fN x) { return isnan_fN(x) ? x : nonzero_fN(x) ? copysign_fN(fN(1), x) : fN(0); }

FUNCTION fN minimum_fN(fN a, fN b) { return isnan_fN(a) || a < b ? a : b; }
FUNCTION fN maximum_fN(fN a, fN b) { return isnan_fN(a) || a > b ? a : b; }

FUNCTION fN trunc_divide_fN(fN a, fN b) { return trunc_fN(divide_fN(a, b)); }

FUNCTION fN remainder_fN(fN a, fN b) {
    fN rest = fmod_fN(a, b);
    if (!nonzero_fN(rest)) return copysign_fN(rest, b);
    return signbit_fN(rest) != signbit_fN(b) ? add_fN(rest, b) : rest;
}

// Python's and NumPy's: the quotient that goes with `remainder`, which floor(a / b) is not always.
FUNCTION fN floor_divide_fN(fN a, fN b) {
    if (b == fN(0)) return divide_fN(a, b);
    // A subnormal remainder might be flushed, and the quotient be off by one.
    bool tiny = abs_fN(b) < two_to_fN(FRACTION_BITS_fN + 2 - BIAS_fN) && abs_fN(a) < fN(1);
    a = tiny ? multiply_fN(a, two_to_fN(N)) : a;
    b = tiny ? multiply_fN(b, two_to_fN(N)) : b;
    fN rest = fmod_fN(a, b);
    fN quotient = divide_fN(subtract_fN(a, rest), b);
    if (nonzero_fN(rest) && signbit_fN(rest) != signbit_fN(b)) quotient = subtract_fN(quotient, fN(1));
    if (quotient == fN(0)) return decode_fN((encode_fN(a) ^ encode_fN(b)) & TOP_BIT_uN);
    fN whole = floor_fN(quotient);
    return subtract_fN(quotient, whole) > fN(0.5) ? whole + fN(1) : whole;
}

// CUDA's own overflows beside the largest float64.
FUNCTION fN hypot_fN(fN a, fN b) {
    if (isinf_fN(a) || isinf_fN(b)) return INFINITY_fN;
    i32 exponent = i32(max(magnitude_fN(a), magnitude_fN(b)) >> FRACTION_BITS_fN) - BIAS_fN;
    exponent = max(min(exponent, BIAS_fN - 1), 1 - BIAS_fN);
    fN x = multiply_fN(a, two_to_fN(-exponent)), y = multiply_fN(b, two_to_fN(-exponent));
    return multiply_fN(sqrt_fN(x * x + y * y), two_to_fN(exponent));
}

// The neighbour of `start` on the side of `goal`, as bits of any float format.
FUNCTION uN step_toward_uN(uN start, uN goal, uN sign_bit, uN infinity) {
    uN start_size = start & ~sign_bit, goal_size = goal & ~sign_bit;
    if (start_size > infinity) return start;
    if (goal_size > infinity || start == goal || (start_size | goal_size) == uN(0)) return goal;
    if (start_size == uN(0)) return (goal & sign_bit) | uN(1);
    bool outward = ((start ^ goal) & sign_bit) == uN(0) && goal_size > start_size;
    return outward ? start + uN(1) : start - uN(1);
}

FUNCTION fN nextafter_fN(fN a, fN b) {
    return decode_fN(step_toward_uN(encode_fN(a), encode_fN(b), TOP_BIT_uN, INFINITY_BITS_fN));
}

FUNCTION f32 nextafter_f16(f32 a, f32 b) {
    return decode_f16(step_toward_u32(encode_f16(a), encode_f16(b), 0x8000u, 0x7c00u));
}

FUNCTION f32 nextafter_bf16(f32 a, f32 b) {
    return decode_bf16(step_toward_u32(encode_bf16(a), encode_bf16(b), 0x8000u, 0x7f80u));
}

// A primitive so that it needs no full division, which would cost more than the rest of silu.
FUNCTION f32 sigmoid_f32(f32 x) { return rough_reciprocal(1.0f + exp_f32(-x)); }
FUNCTION f64 sigmoid_f64(f64 x) { return divide_f64(f64(1), f64(1) + exp_f64(-x)); }

// Short forms for 16-bit results, with no branch, on the hardware's exp2 and reciprocal.

FUNCTION f32 exp_short(f32 x) { return rough_exp2(x * 1.44269504f); }

FUNCTION f32 tanh_short(f32 x) {
    f32 near_zero = x * (1.0f - x * x * 0.333333333f);
    f32 elsewhere = 1.0f - 2.0f * rough_reciprocal(rough_exp2(x * 2.88539008f) + 1.0f);
    return abs(x) < 0.0625f ? near_zero : elsewhere;
}
