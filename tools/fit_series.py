"""Derive the constants and polynomials of the GLSL math functions. Needs mpmath.

python tools/fit_series.py > vk_kernels/series.glsl
"""

import itertools
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import mpmath as mp
import numpy as np

mp.mp.prec = 200
DIGITS = {32: 24, 64: 53}  # significant bits


class Series(NamedTuple):
    name: str
    meaning: str
    function: Callable[[Any], Any]
    interval: tuple[float, float]
    weight: float  # the most that an error of 1 in the polynomial changes the final result, relatively
    widths: tuple[int, ...] = (32, 64)


def of_square(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda z: function(mp.sqrt(z))


def scaled_erfc(z: Any) -> Any:
    x = 3 * (1 + z) / (1 - z)
    return mp.erfc(x) * mp.exp(x * x) * (1 + 2 * x)


SERIES = (
    Series("exp", "e^z = 1 + z + z^2 p(z)", lambda z: (mp.expm1(z) - z) / z**2, (-0.35, 0.351), 0.5),
    Series(
        "log",
        "2 atanh(x) = 2 x + 2/3 x^3 + x^5 p(x^2)",
        of_square(lambda x: 2 * (mp.atanh(x) - x - x**3 / 3) / x**5),
        (0, 0.0295),
        0.3,  # pow multiplies the error by up to 709
    ),
    Series(
        "tanh",
        "tanh(x) = x + x^3 p(x^2)",
        of_square(lambda x: (mp.tanh(x) - x) / x**3),
        (0, 0.4),
        0.45,
        (32,),
    ),
    Series("sin", "sin(x) = x + x^3 p(x^2)", of_square(lambda x: (mp.sin(x) - x) / x**3), (0, 0.62), 0.7),
    Series("cos", "cos(x) = 1 + x^2 p(x^2)", of_square(lambda x: (mp.cos(x) - 1) / x**2), (0, 0.62), 0.9),
    Series("atan", "atan(x) = x + x^3 p(x^2)", of_square(lambda x: (mp.atan(x) - x) / x**3), (0, 1), 1.3),
    Series("erf", "erf(x) = x + x p(x^2)", of_square(lambda x: mp.erf(x) / x - 1), (0, 1), 1.2),
    Series("erfc", "erfc(x) = e^(-x^2) p((x - 3) / (x + 3)) / (1 + 2 x)", scaled_erfc, (-1, 0.81), 1),
)


def spelt(value: Any, width: int) -> str:
    return str(np.float32(value)) if width == 32 else f"{float(value)!r}lf"


def polynomial(series: Series, width: int) -> str:
    """The shortest Chebyshev interpolant that costs the result under half a unit in its last place."""
    for terms in itertools.count(2):
        coefficients, error = mp.chebyfit(series.function, series.interval, terms, error=True)
        if error * series.weight < 2.0 ** -(DIGITS[width] + 1):
            break
    horner = " + z * (".join(spelt(c, width) for c in reversed(coefficients[1:]))
    body = f"return {horner} + z * {spelt(coefficients[0], width)}{')' * (terms - 2)};"
    return f"FUNCTION f{width} {series.name}_series_f{width}(f{width} z) {{\n{wrapped(body)}\n}}"


def wrapped(text: str) -> str:
    return textwrap.fill(text, 110, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False)


def parts(name: str, value: Any, count: int, width: int) -> Iterator[str]:
    for index in range(count):
        with mp.workprec(DIGITS[width] if index == count - 1 else DIGITS[width] // 2):
            part = +value
        yield f"#define {name}_{index}_f{width} ({spelt(part, width)})"
        value -= part


def two_over_pi(width: int) -> str:
    count = np.finfo(f"float{width}").maxexp // width + 3
    with mp.workprec(width * (count + 1)):
        bits = int(mp.ldexp(2 / mp.pi, width * count))
    suffix = "u" if width == 32 else "ul"
    words = (f"{(bits >> width * place) % 2**width:#x}{suffix}" for place in range(count, -1, -1))
    return f"const u{width} TWO_OVER_PI_u{width}[] = {{\n{wrapped(', '.join(words))}\n}};"


def main() -> None:
    print("// Written by tools/fit_series.py.")
    print("\n// Constants as sums of parts. All but the last are short, so that their multiples are exact.")
    for name, value, count in (
        ("LN2", mp.log(2), 2),
        ("LOG10E", 1 / mp.log(10), 2),
        ("TWO_THIRDS", mp.mpf(2) / 3, 2),
        ("HALF_PI", mp.pi / 2, 4),
    ):
        for width in DIGITS:
            print(*parts(name, value, count, width), sep="\n")
    print("\n// The bits of 2 / pi, after a word for its whole part.")
    print(*map(two_over_pi, DIGITS), sep="\n")
    for series in SERIES:
        print(f"\n// {series.meaning}, with p on [{series.interval[0]}, {series.interval[1]}].")
        print(*(polynomial(series, width) for width in series.widths), sep="\n")


if __name__ == "__main__":
    main()
