// CUDA's side of the number functions. N is 32 or 64.

FUNCTION u32 encode_f32(f32 x) { return __float_as_uint(x); }
FUNCTION u64 encode_f64(f64 x) { return u64(__double_as_longlong(x)); }
FUNCTION f32 decode_f32(u32 bits) { return __uint_as_float(bits); }
FUNCTION f32 zero_f32(u32 sign) { return decode_f32(sign); }
FUNCTION f64 decode_f64(u64 bits) { return __longlong_as_double(i64(bits)); }
FUNCTION f32 f32_from_f64(f64 x) { return f32(x); }
FUNCTION f64 f64_from_f32(f32 x) { return f64(x); }
FUNCTION i32 highest_bit_u32(u32 x) { return 31 - __clz(i32(x)); }
FUNCTION i32 highest_bit_u64(u64 x) { return 63 - __clzll(i64(x)); }

FUNCTION f32 decode_f16(u32 bits) {
    f32 x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"((unsigned short)bits));
    return x;
}

FUNCTION u32 encode_f16(f32 x) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

FUNCTION u32 encode_bf16(f32 x) {
#if __CUDA_ARCH__ >= 800
    u32 bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(0.0f), "f"(x));
    return bits;
#else
    return isnan_f32(x) ? 0x7fc0u : shift_rounding(encode_f32(x), 16u);
#endif
}

FUNCTION f32 minimum_f32(f32 a, f32 b) {
#if __CUDA_ARCH__ >= 800
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return isnan_f32(a) || a < b ? a : b;
#endif
}

FUNCTION f32 maximum_f32(f32 a, f32 b) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return isnan_f32(a) || a > b ? a : b;
#endif
}

FUNCTION f32 rough_exp2(f32 x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

FUNCTION f32 rough_reciprocal(f32 x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

FUNCTION bool isnan_fN(fN x) { return x != x; }
FUNCTION fN add_fN(fN a, fN b) { return a + b; }
FUNCTION fN subtract_fN(fN a, fN b) { return a - b; }
FUNCTION fN multiply_fN(fN a, fN b) { return a * b; }
FUNCTION fN divide_fN(fN a, fN b) { return a / b; }

// The rest is CUDA's own libm, which is overloaded for both widths.
#define round_fN rint
#define floor_fN floor
#define ceil_fN ceil
#define trunc_fN trunc
#define sqrt_fN sqrt
#define rsqrt_fN rsqrt
#define fmod_fN fmod
#define pow_fN pow
#define exp_fN exp
#define expm1_fN expm1
#define log_fN log
#define log1p_fN log1p
#define log2_fN log2
#define log10_fN log10
#define sin_fN sin
#define cos_fN cos
#define tan_fN tan
#define asin_fN asin
#define acos_fN acos
#define atan_fN atan
#define atan2_fN atan2
#define sinh_fN sinh
#define cosh_fN cosh
#define tanh_fN tanh
#define asinh_fN asinh
#define acosh_fN acosh
#define atanh_fN atanh
#define erf_fN erf
#define erfc_fN erfc
#define erfinv_fN erfinv
