// For a device that promises to keep float32's NaN, and so needs no test of the bits, which slows a fold.

FUNCTION f32 minimum_f32(f32 a, f32 b) { return isnan(a) || a < b ? a : b; }
FUNCTION f32 maximum_f32(f32 a, f32 b) { return isnan(a) || a > b ? a : b; }
