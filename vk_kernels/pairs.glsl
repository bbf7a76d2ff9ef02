// 64-bit integers as two words, low first, for a device without them.
// No kernel calls these: pairs.py puts a call to pair_X in place of each SPIR-V instruction X that needs one.
#define A const uvec2 a
#define B const uvec2 b

uvec2 pair_Select(const bool first, A, B) { return mix(b, a, bvec2(first)); }

bool pair_IEqual(A, B) { return a == b; }
bool pair_INotEqual(A, B) { return a != b; }
bool pair_ULessThan(A, B) { return a.y == b.y ? a.x < b.x : a.y < b.y; }
bool pair_SLessThan(A, B) { return a.y == b.y ? a.x < b.x : int(a.y) < int(b.y); }
bool pair_UGreaterThan(A, B) { return pair_ULessThan(b, a); }
bool pair_SGreaterThan(A, B) { return pair_SLessThan(b, a); }
bool pair_ULessThanEqual(A, B) { return !pair_ULessThan(b, a); }
bool pair_SLessThanEqual(A, B) { return !pair_SLessThan(b, a); }
bool pair_UGreaterThanEqual(A, B) { return !pair_ULessThan(a, b); }
bool pair_SGreaterThanEqual(A, B) { return !pair_SLessThan(a, b); }

uvec2 pair_UMin(A, B) { return pair_Select(pair_ULessThan(a, b), a, b); }
uvec2 pair_SMin(A, B) { return pair_Select(pair_SLessThan(a, b), a, b); }
uvec2 pair_UMax(A, B) { return pair_Select(pair_ULessThan(a, b), b, a); }
uvec2 pair_SMax(A, B) { return pair_Select(pair_SLessThan(a, b), b, a); }

uvec2 pair_IAdd(A, B) { return a + b + uvec2(0u, a.x + b.x < a.x); }
uvec2 pair_ISub(A, B) { return a - b - uvec2(0u, a.x < b.x); }
uvec2 pair_SNegate(A) { return pair_ISub(uvec2(0u), a); }
uvec2 pair_SAbs(A) { return pair_Select(int(a.y) < 0, pair_SNegate(a), a); }

uvec2 pair_IMul(A, B) {
    uint high, low;
    umulExtended(a.x, b.x, high, low);
    return uvec2(low, high + a.x * b.y + a.y * b.x);
}

// Shifting twice keeps each count under 32.
uvec2 pair_ShiftLeftLogical(A, const uint n) {
    uvec2 moved = a << (n & 31u);
    return pair_Select(n < 32u, uvec2(moved.x, moved.y | a.x >> 1 >> (~n & 31u)), uvec2(0u, moved.x));
}

uvec2 pair_ShiftRightLogical(A, const uint n) {
    uvec2 moved = a >> (n & 31u);
    return pair_Select(n < 32u, uvec2(moved.x | a.y << 1 << (~n & 31u), moved.y), uvec2(moved.y, 0u));
}

uvec2 pair_ShiftRightArithmetic(A, const uint n) {
    uint signs = uint(int(a.y) >> 31);
    return pair_ShiftRightLogical(a ^ signs, n) ^ signs;
}

#define BY_OTHER_COUNTS(shift) \
    uvec2 shift(A, const int n) { return shift(a, uint(n)); } \
    uvec2 shift(A, B) { return shift(a, b.x); }
BY_OTHER_COUNTS(pair_ShiftLeftLogical)
BY_OTHER_COUNTS(pair_ShiftRightLogical)
BY_OTHER_COUNTS(pair_ShiftRightArithmetic)

// Long division, unless both are short.
uvec2 pair_UDiv(A, B) {
    if ((a.y | b.y) == 0u) return uvec2(a.x / b.x, 0u);
    uvec2 rest = a, quotient = uvec2(0u);
    [[dont_unroll]] for (int bit = 63; bit >= 0; --bit) {
        if (pair_ULessThan(pair_ShiftRightLogical(rest, bit), b)) continue;
        rest = pair_ISub(rest, pair_ShiftLeftLogical(b, bit));
        quotient |= pair_ShiftLeftLogical(uvec2(1u, 0u), bit);
    }
    return quotient;
}

uvec2 pair_UMod(A, B) { return pair_ISub(a, pair_IMul(pair_UDiv(a, b), b)); }

uvec2 pair_SDiv(A, B) {
    uvec2 size = pair_UDiv(pair_SAbs(a), pair_SAbs(b));
    return pair_Select(int(a.y ^ b.y) < 0, pair_SNegate(size), size);
}

// GLSL leaves % undefined on negative numbers.
uvec2 pair_SMod(A, B) { return pair_UMod(a, b); }

uint pair_UConvert(A) { return a.x; }
int pair_SConvert(A) { return int(a.x); }
uvec2 pair_UConvert(const uint a) { return uvec2(a, 0u); }
uvec2 pair_SConvert(const int a) { return uvec2(a, a >> 31); }

// The top 32 bits, with the lowest set if any were dropped, round as the whole number does.
float pair_ConvertUToF(A) {
    int dropped = findMSB(a.y) + 1;
    uvec2 top = pair_ShiftRightLogical(a, dropped);
    return float(top.x | uint(pair_ShiftLeftLogical(top, dropped) != a)) * uintBitsToFloat((127 + dropped) << 23);
}

float pair_ConvertSToF(A) { return (int(a.y) < 0 ? -1.0 : 1.0) * pair_ConvertUToF(pair_SAbs(a)); }

uvec2 pair_ConvertFToU(const float a) {
    uint bits = floatBitsToUint(a), significand = bits & 0x7fffffu | 0x800000u;
    int exponent = int(bits >> 23 & 0xffu) - 150;
    if (exponent < 0) return uvec2(significand >> min(-exponent, 31), 0u);
    return pair_ShiftLeftLogical(uvec2(significand, 0u), exponent);
}

uvec2 pair_ConvertFToS(const float a) {
    uvec2 size = pair_ConvertFToU(a);
    return pair_Select(a < 0.0, pair_SNegate(size), size);
}
