"""What the printers of the direct and the tiled product share: runs of coordinates, factors, the epilogue."""

from collections.abc import Sequence
from typing import NamedTuple

from raster.codegen import scalars
from raster.codegen.gpu.bits import Bits, packed
from raster.codegen.gpu.family import epilogue_of, family, store, values_at
from raster.codegen.gpu.points import Coordinates, Points, along_every_axis
from raster.codegen.gpu.text import Affine, Body, variable
from raster.codegen.gpu.values import Values
from raster.codegen.sources import kernel_file
from raster.ir.dtypes import DType, is_float
from raster.plan.exprs import cast
from raster.plan.products.recognise import Axes, Product, Side

_OUTPUTS_AT_ONCE = 32  # whose epilogue's loads are in flight together


class Run(NamedTuple):
    """Neighbours along m, n or k, clamped into the node, and the condition that they needed no clamping."""

    lanes: Sequence[Coordinates]
    inside: tuple[str, ...]


def run_at(body: Body, axes: Axes, number: Affine, width: int, reached: int) -> Run:
    """Run `number` of those that cover `axes`, where the kernel asks for numbers below `reached`."""
    if not axes.numbers:
        return Run([{}], ())
    count, inside = axes.size // width, list[str]()
    if reached > count:
        # The outermost size is an argument, so that a new one compiles nothing.
        limit = body.row.number(count, (axes.numbers, width)) if 0 in axes.numbers else f"«{count}»"
        name, limit = body.index(number), body.let("Index", limit)
        inside.append(body.let("bool", f"{name} < {limit}"))
        number = variable(body.let("Index", f"min({name}, {limit} - 1)"))
    *outer, inner = body.unravel(number, [*axes.sizes[:-1], axes.sizes[-1] // width])
    lanes = ([*outer, inner.times(width).plus(lane)] for lane in range(width))
    return Run([dict(zip(axes.numbers, lane, strict=True)) for lane in lanes], tuple(inside))


def batch_at(body: Body, product: Product, number: Affine) -> Coordinates:
    return run_at(body, product.batch, number, 1, 0).lanes[0]


def _grid(
    product: Product, batch: Coordinates, first: Sequence[Run], second: Sequence[Run]
) -> list[list[Affine]]:
    """Each lane of `first` with each of `second`, in C order."""
    pairs = (batch | x | y for xs in first for x in xs.lanes for ys in second for y in ys.lanes)
    return [along_every_axis(found, product.node) for found in pairs]


class Factors:
    """One side's values along some runs of its own axes and some of k. Making it starts their loads."""

    def __init__(
        self,
        body: Body,
        product: Product,
        side: Side,
        batch: Coordinates,
        own: Sequence[Run],
        k: Sequence[Run],
    ) -> None:
        dtype = product.fold.dtype
        self.expr = cast(side.value, dtype)
        self.values = Values(body, Points(_grid(product, batch, own, k)), [self.expr])
        self.values.start_loads()
        self.inside = [run.inside for run in k for _ in run.lanes]
        # Past the end of k the factors are such that their product changes no sum, not even -0.0.
        self.padding = scalars.literal(dtype, product.fold.start.bits if side == product.a else 0)

    def at(self, own: int, k: int) -> str:
        value = self.values.value(self.expr, own * len(self.inside) + k)
        if not self.inside[k]:
            return value
        kind = scalars.register(self.expr.dtype)
        return self.values.body.let(kind, f"{self.inside[k][0]} ? {value} : {self.padding}")


def share(body: Body, at: str, dtype: DType, values: Sequence[str]) -> None:
    """Neighbouring sums or factors, of at most a chunk, into shared memory at byte `at`."""
    words = [body.let(f"u{8 * dtype.itemsize}", scalars.encode(dtype, value)) for value in values]
    bits = [Bits.of_u64(x) if dtype.itemsize == 8 else Bits(x) for x in words]
    size = len(values) * dtype.itemsize
    body.do(f"share{'' if size == 16 else 8 * size}({at}, {packed(bits, dtype.itemsize)})")


def finish(
    body: Body, product: Product, batch: Coordinates, rows: Sequence[Run], columns: Sequence[Run]
) -> None:
    """The epilogue and the stores of a thread's `sums`."""
    node, total = epilogue_of(product.node)
    height, width = len(rows[0].lanes), len(columns[0].lanes)
    waiting: list[Values] = []
    for i, down in enumerate(rows):
        for j, across in enumerate(columns):
            at = Points(_grid(product, batch, [down], [across]), body.all_of(down.inside + across.inside))
            values = values_at(body, node, at)
            for lane in range(at.count):
                row, column = i * height + lane // width, j * width + lane % width
                values.known[total, lane] = f"sums.at[{row * len(columns) * width + column}]"
            values.start_loads()
            waiting.append(values)
        if len(waiting) * height * width >= _OUTPUTS_AT_ONCE or i == len(rows) - 1:
            for values in waiting:
                store(node, values)
            waiting = []


def product_family(
    file: str, product: Product, functions: str, block: tuple[int, int], **constants: object
) -> str:
    dtype = product.fold.dtype
    sum_ = scalars.apply("add", dtype, [scalars.apply("multiply", dtype, ["a", "b"]), "c"])
    arithmetic = (
        "FUNCTION Total OWN(multiply_add)(Total a, Total b, Total c) "
        f"{{ return {'fma(a, b, c)' if is_float(dtype) else sum_}; }}\n"
        f"FUNCTION Total OWN(from_bits)(u{8 * dtype.itemsize} bits) "
        f"{{ return {scalars.decode(dtype, 'bits')}; }}\n"
    )
    return family(
        file,
        arithmetic + kernel_file("common_kernels/product.inc") + functions,
        Total=scalars.register(dtype),
        TOTAL_BYTES=dtype.itemsize,
        START=scalars.literal(dtype, product.fold.start.bits),
        ROWS=block[0],
        COLUMNS=block[1],
        **constants,
    )
