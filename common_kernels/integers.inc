// Integer ops that no operator spells safely. N is 32 or 64; narrower dtypes wrap the 32-bit result.

#define TOP_BIT_uN (uN(1) << (N - 1))

FUNCTION iN negate_if_iN(bool negate, uN x) { return iN(negate ? uN(0) - x : x); }
FUNCTION uN magnitude_iN(iN x) { return uN(negate_if_iN(x < iN(0), uN(x))); }
FUNCTION iN abs_iN(iN x) { return iN(magnitude_iN(x)); }
FUNCTION iN sign_iN(iN x) { return iN(x > iN(0)) - iN(x < iN(0)); }
FUNCTION uN sign_uN(uN x) { return uN(x != uN(0)); }

// The divisor is never zero, even on the side that is not chosen.
FUNCTION uN trunc_divide_uN(uN a, uN b) { return b == uN(0) ? uN(0) : a / max(b, uN(1)); }
FUNCTION uN fmod_uN(uN a, uN b) { return a % max(b, uN(1)); }

// Dividing magnitudes avoids both the overflow of MIN / -1 and GLSL's undefined % on negatives.
FUNCTION iN trunc_divide_iN(iN a, iN b) {
    return negate_if_iN((a ^ b) < iN(0), trunc_divide_uN(magnitude_iN(a), magnitude_iN(b)));
}

FUNCTION iN fmod_iN(iN a, iN b) { return negate_if_iN(a < iN(0), fmod_uN(magnitude_iN(a), magnitude_iN(b))); }

FUNCTION iN floor_divide_iN(iN a, iN b) {
    return trunc_divide_iN(a, b) - iN((a ^ b) < iN(0) && fmod_iN(a, b) != iN(0));
}

FUNCTION iN remainder_iN(iN a, iN b) {
    iN rest = fmod_iN(a, b);
    return (a ^ b) < iN(0) && rest != iN(0) ? rest + b : rest;
}

FUNCTION uN pow_uN(uN base, uN exponent) {
    uN result = uN(1);
    for (; exponent != uN(0); exponent >>= 1) {
        if ((exponent & uN(1)) != uN(0)) result *= base;
        base *= base;
    }
    return result;
}

FUNCTION iN pow_iN(iN base, iN exponent) {
    if (exponent >= iN(0)) return iN(pow_uN(uN(base), uN(exponent)));
    if (magnitude_iN(base) != uN(1)) return iN(0);
    return (exponent & iN(1)) != iN(0) ? base : iN(1);
}

// As in NumPy, a count that is negative or too large shifts every bit out.
FUNCTION uN bitwise_left_shift_uN(uN x, uN count) { return count < uN(N) ? x << u32(count) : uN(0); }
FUNCTION uN bitwise_right_shift_uN(uN x, uN count) { return count < uN(N) ? x >> u32(count) : uN(0); }
FUNCTION iN bitwise_left_shift_iN(iN x, iN count) { return iN(bitwise_left_shift_uN(uN(x), uN(count))); }
FUNCTION iN bitwise_right_shift_iN(iN x, iN count) { return x >> u32(min(uN(count), uN(N - 1))); }
