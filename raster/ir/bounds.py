"""The proof that a view stays inside its buffer, in every iteration and for every index in range."""

from collections.abc import Iterable

from raster.errors import RasterValueError
from raster.ir.checks import INT64_MAX, INT64_MIN
from raster.ir.views import Iota, View


def reach(box: View | Iota, iterations: int = 1) -> tuple[int, int] | None:
    """The lowest and the highest address that the box can touch, or None if it touches nothing."""
    axes = [(iterations, box.step), *zip(box.size, box.strides, strict=True)]
    if isinstance(box, View):
        axes += [(lookup.extent, lookup.stride) for lookup in box.lookups]
    low = high = box.offset
    for n, stride in axes:
        if n == 0:
            return None
        if stride < 0:
            low += (n - 1) * stride
        else:
            high += (n - 1) * stride
    return low, high


def prove_inside(operands: Iterable[object], iterations: int) -> None:
    """Raise ValueError unless these operands, and the indices that they look up, stay in bounds."""
    for operand in operands:
        if isinstance(operand, View):
            _prove_view(operand, iterations, set())
        elif isinstance(operand, Iota):
            low, high = reach(operand, iterations) or (0, 0)
            if low < INT64_MIN or high > INT64_MAX:
                raise RasterValueError(f"{operand} runs from {low} to {high}, which int64 does not hold")


def _prove_view(view: View, iterations: int, proved: set[int]) -> None:
    """Nested lookups may share their views, so each is proved once, by its id, and not once for each path."""
    proved.add(id(view))
    low, high = reach(view, iterations) or (0, -1)
    if low < 0 or high >= view.buffer.count:
        parts = [f"size {view.size}, strides {view.strides}, offset {view.offset}"]
        if view.step and iterations > 1:
            parts.append(f"step {view.step} over {iterations} iterations")
        parts += [f"a lookup of extent {x.extent} and stride {x.stride}" for x in view.lookups]
        raise RasterValueError(
            f"a view reaches elements {low} to {high}, outside buffer {view.buffer.name!r} "
            f"of {view.buffer.count} elements ({', '.join(parts)})"
        )
    for lookup in view.lookups if 0 not in view.size else ():
        if id(lookup.indices) not in proved:
            _prove_view(lookup.indices, iterations, proved)
