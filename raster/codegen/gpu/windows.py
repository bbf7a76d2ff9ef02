"""The generated functions of the window kernel."""

from collections.abc import Sequence
from itertools import product
from math import prod

from raster.codegen import scalars
from raster.codegen.gpu import accesses
from raster.codegen.gpu.accesses import Pending, Place
from raster.codegen.gpu.bits import Bits
from raster.codegen.gpu.family import epilogue_of, family, folded_in, getter, store, values_at
from raster.codegen.gpu.points import Points, block_lanes
from raster.codegen.gpu.text import Affine, Body, Row, variable
from raster.codegen.gpu.values import Values
from raster.plan.facts import Target
from raster.plan.nodes import Fold, Load, Node
from raster.plan.windows.blocks import WindowBlocks
from raster.plan.windows.recognise import mask_of, pitches


def window(node: Node, schedule: WindowBlocks, row: Row, target: Target) -> str:
    (fold,) = node.folds
    functions = (
        "struct OWN(Sums) { Total at[OUTPUTS]; };\n"
        + getter("item_count", row.number(prod(schedule.counts(node)), "items"))
        + _adding_taps(Body(row), node, schedule)
        + _finishing(Body(row), node, schedule)
    )
    return family(
        "window.inc",
        functions,
        Total=scalars.register(fold.dtype),
        START=scalars.literal(fold.dtype, fold.start.bits),
        OUTPUTS=prod(schedule.sides),
        TURNS=prod(node.sizes[axis] for axis in schedule.looped(node)),
    )


def _outputs(body: Body, node: Node, schedule: WindowBlocks) -> tuple[list[list[Affine]], dict[str, int]]:
    """The coordinates of each of the item's outputs, and the greatest value of each variable in them."""
    counts, (led, lead) = schedule.counts(node), schedule.lead
    counts[led] //= lead
    *digits, first = body.unravel(body.parameter("item"), [*counts, lead])
    digits[led] = digits[led].times(lead).plus(first)
    corner, greatest = [], {}
    for size, side, digit in zip(node.outer, schedule.sides, digits, strict=True):
        if size == side:
            corner.append(Affine())
            continue
        name = body.index(digit)
        if size % side:
            name, size, side = body.let("Index", f"min({name} * {side}, «{size - side}»)"), size - side + 1, 1
        corner.append(variable(name).times(side))
        greatest[name] = size // side - 1
    return block_lanes(corner, schedule.sides), greatest


def _taps(body: Body, node: Node, schedule: WindowBlocks) -> list[list[Affine]]:
    """The coordinates along the fold axes of each of the turn's terms."""
    looped = schedule.looped(node)
    digits = dict(zip(looped, body.unravel(variable("turn"), [node.sizes[k] for k in looped]), strict=True))
    choices = (
        [digits[axis]] if axis in digits else [Affine((), tap) for tap in range(node.sizes[axis])]
        for axis in range(len(node.outer), len(node.sizes))
    )
    return list(map(list, product(*choices)))


def _adding_taps(body: Body, node: Node, schedule: WindowBlocks) -> str:
    (fold,) = node.folds
    outputs, greatest = _outputs(body, node, schedule)
    taps = _taps(body, node, schedule)
    values = _Patches(body, Points([output + tap for output in outputs for tap in taps]), fold, greatest)
    values.start_loads()
    for output in range(len(outputs)):
        total = f"sums.at[{output}]"
        for lane in range(output * len(taps), (output + 1) * len(taps)):
            total = body.let("Total", folded_in(fold, total, values, lane))
        body.do(f"sums.at[{output}] = {total}")
    body.do("return sums")
    return body.function("OWN(Sums) OWN(add_taps)(ROW_PARAMETER, Index item, Index turn, OWN(Sums) sums)")


def _finishing(body: Body, node: Node, schedule: WindowBlocks) -> str:
    outputs, _ = _outputs(body, node, schedule)
    epilogue, total = epilogue_of(node)
    values = values_at(body, epilogue, Points(outputs))
    values.known |= {(total, lane): f"sums.at[{lane}]" for lane in range(len(outputs))}
    values.start_loads()
    store(epilogue, values)
    return body.function("void OWN(finish)(ROW_PARAMETER, Index item, OWN(Sums) sums)")


class _Patches(Values):
    """Works out an image's padding while generating, so that most taps need no test and share wide loads."""

    def __init__(self, body: Body, points: Points, fold: Fold, greatest: dict[str, int]) -> None:
        super().__init__(body, points, [fold.body])
        self.greatest = greatest

    def _load(self, load: Load) -> list[Pending]:
        masks = [(mask, x.stride, x.extent) for x in load.access.lookups if (mask := mask_of(x))]
        access = load.access._replace(lookups=tuple(x for x in load.access.lookups if not mask_of(x)))
        first, strides = sum(mask.offset * stride for mask, stride, _ in masks), pitches(load.access)
        places: list[Place | None] = []
        for lane in range(self.points.count):
            pixels = ((self.points.offset(x.strides, lane).plus(x.offset), extent) for x, _, extent in masks)
            tests = [test for pixel, extent in pixels for test in self._inside(pixel, extent)]
            if "false" in tests:
                places.append(None)
                continue
            offset, valid = self._looked_up(access, self.points.offset(strides, lane).plus(first), lane)
            offset = accesses.through_layout(self.body, access, offset)
            places.append(Place(offset, self.body.all_of([*tests, *valid])))

        distinct = list(dict.fromkeys(filter(None, places)))
        found: dict[Place | None, Pending] = {None: lambda: Bits("0u", high="0u")}
        for run in accesses.aligned_runs(access, distinct):
            wanted = [distinct[k] for k in run]
            found |= zip(wanted, accesses.load(self.body, access, wanted), strict=True)
        return [found[place] for place in places]

    def _inside(self, pixel: Affine, extent: int) -> Sequence[str]:
        """The tests that a pixel is in the image. Pixels that leave it in the same blocks get the same."""
        if not pixel.terms:
            return [] if 0 <= pixel.constant < extent else ["false"]
        (name, factor), *others = pixel.terms
        if others or factor < 0 or name not in self.greatest:
            return [f"Count({self.body.index(pixel)}) < Count(«{extent}»)"]
        low, high = -(pixel.constant // factor), (extent - 1 - pixel.constant) // factor
        if max(low, 0) > min(high, self.greatest[name]):
            return ["false"]
        return [f"{name} >= «{low}»"] * (low > 0) + [f"{name} <= «{high}»"] * (high < self.greatest[name])
