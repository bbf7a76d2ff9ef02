// Exponentials, logarithms, pow and the hyperbolic functions. N is 32 or 64.
// GLSL has none for float64, and promises too little of those for float32.

#define LOG2E_fN fN(1.4426950408889634lf)
#define LN2_fN fN(0.6931471805599453lf)

// e^(x + tail) * 2^shift, where the tail is at most a few units in the last place of x.
FUNCTION fN scaled_exp_fN(fN x, fN tail, i32 shift) {
    if (isnan_fN(x)) return x;
    if (abs(x) > fN(BIAS_fN)) return x > 0.0 ? INFINITY_fN : fN(0);
    precise fN n = round_fN(x * LOG2E_fN);
    precise fN high = x - n * LN2_0_fN, low = tail - n * LN2_1_fN, r = high + low, first = 1.0 + r;
    precise fN lost = ((1.0 - first) + r) + sum_error_fN(high, low, r) * first;
    i32 power = i32(n) + shift;  // applied in two steps, since it may be outside the normal range
    precise fN near_one = first + (lost + r * r * exp_series_fN(r));
    precise fN result = near_one * two_to_fN(power >> 1) * two_to_fN(power - (power >> 1));
    return result;
}

FUNCTION f64 exp_f64(f64 x) { return scaled_exp_f64(x, 0.0, 0); }

// The hardware's exp2 is accurate near 0. Beyond the clamp it overflows or underflows by itself.
FUNCTION f32 exp_f32(f32 x) {
    const f32 shifter = 12583039.0;  // 1.5 * 2^23 + 127: adding it leaves a biased exponent in the low bits
    precise f32 biased = clamp(x * LOG2E_f32, -126.0, 127.0) + shifter, n = biased - shifter;
    precise f32 r = fma(n, -LN2_1_f32, fma(n, -LN2_0_f32, x));
    precise f32 result = exp2(r * LOG2E_f32) * decode_f32(encode_f32(biased) << 23);
    return result;
}

FUNCTION fN expm1_fN(fN x) {
    if (magnitude_fN(x) > encode_fN(fN(40))) return exp_fN(x) - 1.0;
    precise fN n = round_fN(x * LOG2E_fN), r = (x - n * LN2_0_fN) - n * LN2_1_fN;
    precise fN power = two_to_fN(i32(n));
    precise fN result = ((power - 1.0) + power * r) + power * (r * r * exp_series_fN(r));
    return copysign_fN(result, x);
}

// For a finite x above 0: x = (1 + f) * 2^exponent, with 1 + f between the roots of 1/2 and of 2.
FUNCTION fN log_reduce_fN(fN x, out fN exponent) {
    i32 power;
    fN fraction = fN(significand_fN(x, power)) * two_to_fN(-FRACTION_BITS_fN);
    bool halve = fraction > 1.4142135;
    exponent = fN(power + i32(halve));
    return subtract_fN(halve ? 0.5 * fraction : fraction, fN(1));
}

// log(1 + f) is 2 atanh(s), arranged so that the error in s hardly matters.
FUNCTION fN log_near_one_fN(fN f) {
    fN s = f / (2.0 + f), z = s * s;
    precise fN result = f - s * (f - z * (fN(0.6666666666666666lf) + z * log_series_fN(z)));
    return result;
}

// `result` where x is finite and above 0, and elsewhere what every logarithm gives.
FUNCTION fN log_or_special_fN(fN x, fN result) {
    if (!nonzero_fN(x)) return negative_fN(INFINITY_fN);
    return signbit_fN(x) ? NAN_fN : isfinite_fN(x) ? result : x;
}

FUNCTION fN log_fN(fN x) {
    fN exponent, f = log_reduce_fN(x, exponent);
    precise fN result = exponent * LN2_0_fN + (log_near_one_fN(f) + exponent * LN2_1_fN);
    return log_or_special_fN(x, result);
}

FUNCTION fN log2_fN(fN x) {
    fN exponent, f = log_reduce_fN(x, exponent);
    return log_or_special_fN(x, exponent + log_near_one_fN(f) * LOG2E_fN);
}

// (a + a_tail) * (b + b_tail), as the result plus `tail`.
FUNCTION fN long_product_fN(fN a, fN a_tail, fN b, fN b_tail, out fN tail) {
    precise fN product = a * b;
    precise fN rest = product_error_fN(a, b, product) + (a * b_tail + a_tail * (b + b_tail));
    tail = rest;
    return product;
}

// log(x) as the result plus `tail`, about 12 bits beyond the format. x is finite and above 0.
FUNCTION fN long_log_fN(fN x, out fN tail) {
    fN exponent, f = log_reduce_fN(x, exponent);
    precise fN bottom = 2.0 + f, bottom_tail = (2.0 - bottom) + f, s = f / bottom;
    precise fN s_tail = -(product_error_fN(s, bottom, f) + s * bottom_tail) / bottom;
    fN z_tail, z = long_product_fN(s, s_tail, s, s_tail, z_tail);
    fN cube_tail, cube = long_product_fN(z, z_tail, s, s_tail, cube_tail);
    fN term_tail, term = long_product_fN(cube, cube_tail, TWO_THIRDS_0_fN, TWO_THIRDS_1_fN, term_tail);
    precise fN whole = exponent * LN2_0_fN, first = whole + 2.0 * s, second = first + term;
    precise fN small = (cube + cube_tail) * (z + z_tail) * log_series_fN(z) + (term_tail + 2.0 * s_tail);
    precise fN lost = sum_error_fN(whole, 2.0 * s, first) + sum_error_fN(first, term, second);
    precise fN rest = (small + lost) + exponent * LN2_1_fN;
    precise fN result = second + rest, left = (second - result) + rest;
    tail = left;
    return result;
}

// The extra bits make it exact at powers of ten.
FUNCTION fN log10_fN(fN x) {
    fN log_tail, logarithm = long_log_fN(x, log_tail);
    fN tail, result = long_product_fN(logarithm, log_tail, LOG10E_0_fN, LOG10E_1_fN, tail);
    return log_or_special_fN(x, add_fN(result, tail));
}

FUNCTION fN log1p_fN(fN x) {
    precise fN sum = 1.0 + x;
    precise fN result = log_fN(sum) + sum_error_fN(fN(1), x, sum) / sum;
    return log_or_special_fN(sum, copysign_fN(result, x));
}

// C's special cases.
FUNCTION fN pow_fN(fN x, fN y) {
    if (!nonzero_fN(y) || x == 1.0) return fN(1);
    if (isnan_fN(x) || isnan_fN(y)) return NAN_fN;
    fN size = abs_fN(x), result;
    bool whole = is_whole_fN(y), odd = whole && !is_whole_fN(0.5 * y);
    if (size == 1.0 && whole) {
        result = size;
    } else if (!nonzero_fN(x) || isinf_fN(x) || isinf_fN(y)) {
        result = (size < 1.0) == signbit_fN(y) ? INFINITY_fN : fN(0);
    } else if (signbit_fN(x) && !whole) {
        return NAN_fN;
    } else {
        fN log_tail, logarithm = long_log_fN(size, log_tail);
        fN tail, power = long_product_fN(logarithm, log_tail, y, fN(0), tail);
        result = scaled_exp_fN(power, tail, 0);
    }
    return odd ? copysign_fN(result, x) : result;
}

FUNCTION fN sinh_fN(fN x) {
    if (magnitude_fN(x) > encode_fN(fN(20))) return copysign_fN(scaled_exp_fN(abs_fN(x), fN(0), -1), x);
    fN t = expm1_fN(abs(x));
    return copysign_fN(0.5 * (t + divide_fN(t, t + 1.0)), x);
}

FUNCTION fN cosh_fN(fN x) {
    fN larger = scaled_exp_fN(abs_fN(x), fN(0), -1);
    return larger + divide_fN(fN(0.25), larger);
}

FUNCTION f32 tanh_f32(f32 x) {
    f32 near_zero = x + x * (x * x) * tanh_series_f32(x * x);
    f32 elsewhere = 1.0 - 2.0 / (exp2(abs(x) * (2.0 * LOG2E_f32)) + 1.0);
    return copysign_f32(abs(x) < 0.625 ? near_zero : elsewhere, x);
}

FUNCTION f64 tanh_f64(f64 x) {
    f64 t = expm1_f64(2.0 * minimum_f64(abs_f64(x), 20.0));
    return copysign_f64(divide_f64(t, t + 2.0), x);
}

FUNCTION fN asinh_fN(fN x) {
    fN size = abs_fN(x);
    if (size > HUGE_fN) return copysign_fN(log_fN(size) + LN2_fN, x);
    return copysign_fN(log1p_fN(size + divide_fN(size * size, 1.0 + sqrt_fN(1.0 + size * size))), x);
}

FUNCTION fN acosh_fN(fN x) {
    if (x > HUGE_fN) return log_fN(x) + LN2_fN;
    precise fN t = x - 1.0, argument = t + sqrt_fN(t * t + 2.0 * t);
    return x < 1.0 ? NAN_fN : log1p_fN(argument);
}

FUNCTION fN atanh_fN(fN x) {
    fN size = abs_fN(x);
    return size > 1.0 ? NAN_fN : copysign_fN(0.5 * log1p_fN(divide_fN(2.0 * size, 1.0 - size)), x);
}
