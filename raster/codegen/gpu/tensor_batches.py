"""Where a tensor-core product's thread is: its batch, and neighbouring points in that."""

from collections.abc import Iterable, Sequence

from raster.codegen.gpu.points import Coordinates, Points, along_every_axis
from raster.codegen.gpu.text import Body, Row, variable
from raster.codegen.gpu.values import Values
from raster.plan.arithmetic import ceil_div
from raster.plan.exprs import varying_axes
from raster.plan.nodes import Expr, Lookup
from raster.plan.products.recognise import Axes, Product
from raster.plan.products.tensor_cores import TensorTiles


def size_of(row: Row, axes: Axes) -> str:
    """The outermost size is an argument, so that a new batch size seldom compiles anything."""
    return row.number(axes.size, "outermost") if 0 in axes.numbers else f"«{axes.size}»"


class Batch:
    """What a thread works out once about its product: the coordinates, and the lookups that need no more."""

    def __init__(self, schedule: TensorTiles, row: Row) -> None:
        self.row, self.product, self.teams = row, schedule.product, schedule.tile[0]
        axes = set(self.product.batch.numbers)
        self.lookups = [
            lookup
            for lookup in dict.fromkeys(self.product.node.lookups)
            if varying_axes(filter(None, [lookup.index, lookup.when])) <= axes
        ]

    def coordinates(self, body: Body) -> Coordinates:
        return {
            axis: variable(body.let("Index", f"batch.along{axis}")) for axis in self.product.batch.numbers
        }

    def code(self) -> str:
        body, axes = Body(self.row), self.product.batch
        size = size_of(self.row, axes)
        number = body.let("Index", f"min(number, {size} - 1)" if self.teams > 1 else "number")
        found = neighbours(body, axes, number, 1)[0]
        fields = {"present": ("bool", f"number < {size}" if self.teams > 1 else "true")}
        fields |= {f"along{axis}": ("Index", body.index(at)) for axis, at in found.items()}
        values = Values(body, points_of(self.product, [found]), [x.index for x in self.lookups])
        for k, lookup in enumerate(self.lookups):
            position, valid = values.position(lookup, ("batch", k), 0)
            fields |= {f"position{k}": ("Index", position), f"valid{k}": ("bool", valid)}
        for name, (_, value) in fields.items():
            body.do(f"batch.{name} = {value}")
        declared = "".join(f"{kind} {name}; " for name, (kind, _) in fields.items())
        return f"struct Batch {{ {declared}}};\n" + body.function(
            "void open_batch(ROW_PARAMETER, Index number, OUT(Batch) batch)"
        )


class BatchValues(Values):
    """Takes from the batch the lookups that it has made."""

    def __init__(self, batch: Batch, body: Body, points: Points, roots: Iterable[Expr]) -> None:
        super().__init__(body, points, roots)
        self._made = batch.lookups

    def position(self, lookup: Lookup, key: object, lane: int) -> tuple[str, str]:
        if lookup not in self._made:
            return super().position(lookup, key, lane)
        k = self._made.index(lookup)
        return self.body.let("Index", f"batch.position{k}"), self.body.let("bool", f"batch.valid{k}")


def neighbours(body: Body, axes: Axes, position: str, width: int) -> list[Coordinates]:
    """The coordinates of `width` neighbours along the innermost axis. `position` counts such groups."""
    if not axes.numbers:
        return [{}]
    sizes = [*axes.sizes[:-1], ceil_div(axes.sizes[-1], width)]
    *outer, last = body.unravel(variable(body.let("Index", f"Index({position})")), sizes)
    return [dict(zip(axes.numbers, (*outer, last.times(width).plus(k)), strict=True)) for k in range(width)]


def points_of(product: Product, lanes: Sequence[Coordinates], active: Sequence[str] = ()) -> Points:
    return Points([along_every_axis(lane, product.node) for lane in lanes], active)
