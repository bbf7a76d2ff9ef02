// x / d for x < 2^63, by a multiplier and a shift that stand for d. With `/` in its place, NVIDIA's driver
// gives `(x + 1) - (x + 1) / d * d` the value of `x % d + 1` in a kernel that also divides x.
u64 divide_wide(u64 x, u64 multiplier, u32 shift) {
    u64 x0 = x & 0xfffffffful, x1 = x >> 32, m0 = multiplier & 0xfffffffful, m1 = multiplier >> 32;
    u64 middle = x1 * m0 + (x0 * m0 >> 32);
    return (x1 * m1 + (middle >> 32) + ((x0 * m1 + (middle & 0xfffffffful)) >> 32)) >> shift;
}
