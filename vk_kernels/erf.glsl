// The error function, its complement and its inverse. N is 32 or 64.

// erfc(|x|). The exponential magnifies the rounding of x * x, so that is put back.
FUNCTION fN erf_tail_fN(fN x) {
    fN size = minimum_fN(abs_fN(x), fN(28));
    precise fN square = size * size, z = 2.0 * size / (size + 3.0) - 1.0;
    precise fN ratio = erfc_series_fN(z) / (1.0 + 2.0 * size);
    precise fN result = (ratio - ratio * product_error_fN(size, size, square)) * exp_fN(-square);
    return result;
}

FUNCTION fN erf_fN(fN x) {
    precise fN near_zero = x * (1.0 + erf_series_fN(x * x));
    return copysign_fN(abs(x) < 1.0 ? near_zero : 1.0 - erf_tail_fN(x), x);
}

FUNCTION fN erfc_fN(fN x) {
    fN tail = erf_tail_fN(x);
    return signbit_fN(x) ? 2.0 - tail : tail;
}

// Halley's iteration, from Winitzki's estimate, which is good to 0.2% but cancels near 0.
FUNCTION fN erfinv_fN(fN y) {
    if (magnitude_fN(y) >= encode_fN(fN(1))) return abs(y) == 1.0 ? copysign_fN(INFINITY_fN, y) : NAN_fN;
    const fN slope = fN(0.886226925452758lf);  // sqrt(pi) / 2
    precise fN size = abs(y), rest = 1.0 - size;
    fN logarithm = log_fN(rest * (1.0 + size)), middle = 4.3307 + 0.5 * logarithm;
    fN x = size < 0.125 ? size * slope : sqrt(sqrt(middle * middle - 6.8027 * logarithm) - middle);
    for (i32 trip = 0; trip < 1 + N / 32; trip++) {
        precise fN excess = size < 0.75 ? (x - size) + x * erf_series_fN(x * x) : rest - erf_tail_fN(x);
        fN newton = excess * slope * exp_fN(x * x);
        x -= newton / (1.0 + x * newton);
    }
    return copysign_fN(x, y);
}
