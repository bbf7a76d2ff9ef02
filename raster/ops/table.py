"""The ops of the op table as operators. They broadcast, promote and take `out=` as NumPy's ufuncs do."""

from collections.abc import Callable
from typing import Any

from raster.notation.operators import PRIMITIVES

_DOCSTRING = """{meaning}

```python
import numpy as np, raster as rs

assert np.allclose(rs.{op}(np.array({first}]){rest}), {result})
```
"""


def _documented(op: str, meaning: str, arguments: str, result: str) -> Callable[..., Any]:
    first, _, rest = arguments.partition("]")
    function = PRIMITIVES[op]
    function.__doc__ = _DOCSTRING.format(
        op=function.__name__, meaning=meaning, first=first, rest=rest, result=result
    )
    return function


abs = _documented("abs", "The absolute value.", "[-2, 3]", "[2, 3]")
negative = _documented("negative", "`-x`.", "[2, -3]", "[-2, 3]")
positive = _documented("positive", "`+x`, which is a copy.", "[2, -3]", "[2, -3]")
sign = _documented("sign", "-1, 0 or 1.", "[-5, 0, 2]", "[-1, 0, 1]")
signbit = _documented("signbit", "Whether the sign bit is set.", "[-0.0, 0.0]", "[True, False]")
floor = _documented("floor", "Round down.", "[-1.5, 1.5]", "[-2, 1]")
ceil = _documented("ceil", "Round up.", "[-1.5, 1.5]", "[-1, 2]")
trunc = _documented("trunc", "Round towards zero.", "[-1.5, 1.5]", "[-1, 1]")
round = _documented("round", "Round to the nearest whole number, ties to even.", "[1.5, 2.5]", "[2, 2]")
round_half_away = _documented(
    "round_half_away", "Round to nearest, ties away from zero.", "[-2.5, 2.5]", "[-3, 3]"
)
square = _documented("square", "`x * x`.", "[-3]", "[9]")
sqrt = _documented("sqrt", "The square root.", "[9.0]", "[3]")
rsqrt = _documented("rsqrt", "`1 / sqrt(x)`.", "[4.0]", "[0.5]")
reciprocal = _documented("reciprocal", "`1 / x`.", "[4.0]", "[0.25]")
exp = _documented("exp", "`e ** x`.", "[0.0, 1.0]", "[1, 2.71828]")
expm1 = _documented("expm1", "`exp(x) - 1`, accurate near 0.", "[1.0]", "[1.71828]")
log = _documented("log", "The natural logarithm.", "[2.0]", "[0.693147]")
log1p = _documented("log1p", "`log(1 + x)`, accurate near 0.", "[1.0]", "[0.693147]")
log2 = _documented("log2", "The logarithm to base 2.", "[8.0]", "[3]")
log10 = _documented("log10", "The logarithm to base 10.", "[100.0]", "[2]")
sin = _documented("sin", "The sine of radians.", "[1.0]", "[0.841471]")
cos = _documented("cos", "The cosine of radians.", "[1.0]", "[0.540302]")
tan = _documented("tan", "The tangent of radians.", "[1.0]", "[1.557408]")
asin = _documented("asin", "The inverse sine.", "[1.0]", "[1.570796]")
acos = _documented("acos", "The inverse cosine.", "[-1.0]", "[3.141593]")
atan = _documented("atan", "The inverse tangent.", "[1.0]", "[0.785398]")
sinh = _documented("sinh", "The hyperbolic sine.", "[1.0]", "[1.175201]")
cosh = _documented("cosh", "The hyperbolic cosine.", "[1.0]", "[1.543081]")
tanh = _documented("tanh", "The hyperbolic tangent.", "[-100.0, 1.0]", "[-1, 0.761594]")
asinh = _documented("asinh", "The inverse hyperbolic sine.", "[1.0]", "[0.881374]")
acosh = _documented("acosh", "The inverse hyperbolic cosine.", "[2.0]", "[1.316958]")
atanh = _documented("atanh", "The inverse hyperbolic tangent.", "[0.5]", "[0.549306]")
erf = _documented("erf", "The error function.", "[1.0]", "[0.842701]")
erfc = _documented("erfc", "`1 - erf(x)`, accurate for large x.", "[1.0]", "[0.157299]")
erfinv = _documented("erfinv", "The inverse of `erf`.", "[0.5]", "[0.476936]")
sigmoid = _documented("sigmoid", "`1 / (1 + exp(-x))`.", "[0.0]", "[0.5]")
silu = _documented("silu", "`x * sigmoid(x)`.", "[1.0]", "[0.731059]")
relu = _documented("relu", "`maximum(x, 0)`.", "[-1, 2]", "[0, 2]")
softplus = _documented(
    "softplus", "`log(1 + exp(x))`, without overflow.", "[0.0, 1000.0]", "[0.693147, 1000]"
)
hardswish = _documented("hardswish", "`x * clip(x + 3, 0, 6) / 6`.", "[-4.0, 1.5]", "[0, 1.125]")
gelu = _documented("gelu", "`x * (1 + erf(x / sqrt(2))) / 2`.", "[1.0]", "[0.841345]")
gelu_tanh = _documented("gelu_tanh", "`gelu`, approximated with `tanh`.", "[1.0]", "[0.841192]")
isnan = _documented("isnan", "Whether it is NaN.", "[1.0, np.nan]", "[False, True]")
isinf = _documented("isinf", "Whether it is infinite.", "[1.0, -np.inf]", "[False, True]")
isfinite = _documented(
    "isfinite", "Whether it is neither infinite nor NaN.", "[1.0, np.inf]", "[True, False]"
)
logical_not = _documented("logical_not", "Whether it is zero.", "[0, 2]", "[True, False]")
bitwise_invert = _documented("bitwise_invert", "`~x`.", "[0, 5]", "[-1, -6]")
multiply = _documented("multiply", "`a * b`.", "[2, 3], 4", "[8, 12]")
divide = _documented("divide", "`a / b`. Integers give float32.", "[1, 3], 2", "[0.5, 1.5]")
floor_divide = _documented(
    "floor_divide", "`a // b`, rounded down. An integer over zero is 0.", "[-7, 7], 2", "[-4, 3]"
)
trunc_divide = _documented("trunc_divide", "`a / b`, rounded towards zero.", "[-7, 7], 2", "[-3, 3]")
remainder = _documented("remainder", "`a % b`, with the sign of `b`.", "[-7, 7], 3", "[2, 1]")
fmod = _documented("fmod", "The remainder with the sign of `a`.", "[-7, 7], 3", "[-1, 1]")
pow = _documented("pow", "`a ** b`.", "[2, 3], 3", "[8, 27]")
minimum = _documented("minimum", "The smaller of the two. NaN passes through.", "[1, 5], 3", "[1, 3]")
maximum = _documented("maximum", "The larger of the two. NaN passes through.", "[1, 5], 3", "[3, 5]")
squared_difference = _documented("squared_difference", "`(a - b) ** 2`.", "[1, 5], 2", "[1, 9]")
atan2 = _documented(
    "atan2", "The angle of the point whose y is `a` and whose x is `b`.", "[1.0], -1", "[2.356194]"
)
hypot = _documented("hypot", "`sqrt(a * a + b * b)`, without overflow.", "[3.0], 4", "[5]")
logaddexp = _documented("logaddexp", "`log(exp(a) + exp(b))`, without overflow.", "[0.0], 0", "[0.693147]")
copysign = _documented("copysign", "`a` with the sign of `b`.", "[2.0], -1", "[-2]")
nextafter = _documented(
    "nextafter", "The next float after `a` towards `b`.", "[2.0**60], 0", "[2.0**60 - 128]"
)
equal = _documented("equal", "`a == b`.", "[1, 2], 2", "[False, True]")
not_equal = _documented("not_equal", "`a != b`.", "[1, 2], 2", "[True, False]")
less = _documented("less", "`a < b`.", "[1, 2], 2", "[True, False]")
less_equal = _documented("less_equal", "`a <= b`.", "[2, 3], 2", "[True, False]")
greater = _documented("greater", "`a > b`.", "[2, 3], 2", "[False, True]")
greater_equal = _documented("greater_equal", "`a >= b`.", "[1, 2], 2", "[False, True]")
logical_and = _documented("logical_and", "Whether both are non-zero.", "[0, 2], 1", "[False, True]")
logical_or = _documented("logical_or", "Whether either is non-zero.", "[0, 2], 0", "[False, True]")
logical_xor = _documented("logical_xor", "Whether exactly one is non-zero.", "[0, 2], 1", "[True, False]")
bitwise_and = _documented("bitwise_and", "`a & b`.", "[12], 10", "[8]")
bitwise_or = _documented("bitwise_or", "`a | b`.", "[12], 10", "[14]")
bitwise_xor = _documented("bitwise_xor", "`a ^ b`.", "[12], 10", "[6]")
bitwise_left_shift = _documented("bitwise_left_shift", "`a << b`.", "[1, 3], 2", "[4, 12]")
bitwise_right_shift = _documented(
    "bitwise_right_shift", "`a >> b`, keeping the sign.", "[-8, 8], 2", "[-2, 2]"
)
