// For a device that promises to keep float32's NaN, where a test of the bits would cost a fold a tenth more.

FUNCTION f32 minimum_f32(f32 a, f32 b) { return isnan(a) || a < b ? a : b; }
FUNCTION f32 maximum_f32(f32 a, f32 b) { return isnan(a) || a > b ? a : b; }
