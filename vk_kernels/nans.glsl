// For a device that promises to keep float32's NaN, and so needs no test of the bits, which slows a fold.
// In a clamp the second operand is a bound that many elements share, and is tested only once.

FUNCTION f32 minimum_f32(f32 a, f32 b) { return a >= b || isnan(b) ? b : a; }
FUNCTION f32 maximum_f32(f32 a, f32 b) { return a <= b || isnan(b) ? b : a; }
FUNCTION f32 zero_f32(u32 sign) { return decode_f32(sign); }
