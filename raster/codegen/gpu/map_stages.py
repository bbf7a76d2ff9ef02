"""The tiled map's shared memory: putting a fetched chunk in its stage, and taking an item's lanes out."""

from collections.abc import Callable, Sequence
from functools import partial
from math import gcd, prod

from raster.codegen.gpu import accesses
from raster.codegen.gpu.accesses import Place
from raster.codegen.gpu.bits import Bits, packed
from raster.codegen.gpu.points import Points, RunPoints, along_every_axis
from raster.codegen.gpu.text import Affine, Body, dot, variable
from raster.plan.arithmetic import ceil_div
from raster.plan.lanes import CHUNK
from raster.plan.maps.stages import WORD, shared_unit
from raster.plan.maps.tiles import MAX_POINTS, Stage, Tile

Point = Callable[[Sequence[int]], Affine]  # of the staged box: gives its offset under any strides

_SHARERS = {4: "share32", 8: "share64", CHUNK: "share"}


def put(body: Body, stage: Stage, at: RunPoints, elements: Sequence[Bits], present: Sequence[str]) -> None:
    if stage.scattered:
        _scatter(body, stage, at, elements, present)
        return
    offset = body.index(_offset(body, stage, partial(_along_run, at, at.within)))
    width, unit = stage.load.dtype.itemsize, shared_unit(stage)
    for byte in range(0, CHUNK, unit):
        data = packed(elements[byte // width : (byte + unit) // width], width)
        body.do(f"{_SHARERS[unit]}(u32({offset}) + {byte}u, {data})", present)


def _scatter(
    body: Body, stage: Stage, at: RunPoints, elements: Sequence[Bits], present: Sequence[str]
) -> None:
    width, length = stage.load.dtype.itemsize, prod(at.frame.extent[axis] for axis in at.run.axes)
    for lane, bits in enumerate(elements):
        if lane and lane == length % at.count:  # the rest of a row's last chunk overhangs it
            present = body.all_of([*present, f"{body.index(at.within)} < «{length - lane}»"])
        terms, plus = _offset(body, stage, partial(_along_run, at, at.within.plus(lane)))
        data = f"{bits.word} >> {8 * bits.byte}" if bits.byte else bits.word
        body.do(f"share{8 * width}(u32({body.index(Affine(terms))}), {plus}u, {data})", present)


def take(body: Body, stage: Stage, tile: Tile, at: Points) -> list[Bits]:
    if stage.scattered:
        assert isinstance(at, RunPoints)
        return _neighbours(body, stage, tile, at)
    places = [Place(_offset(body, stage, _lane_point(tile, at, lane)), ()) for lane in range(at.count)]
    return accesses.load_shared_places(body, places, stage.load.dtype.itemsize)


def _neighbours(body: Body, stage: Stage, tile: Tile, at: RunPoints) -> list[Bits]:
    """Shifted out of whole words. Lanes that overhang their row read the next, or the stage's margins."""
    width, row = stage.load.dtype.itemsize, partial(dot, along_every_axis(at.digits, at.node))
    first = _offset(body, stage, row).plus(_staged_position(tile, at).times(width))
    byte = body.let("u32", f"u32({body.index(first)})")
    whole, shift = body.let("u32", f"{byte} & ~3u"), body.let("u32", f"8u * ({byte} & 3u)")

    def word(number: int) -> str:
        low, high = (body.let("u32", f"shared32({whole}, {WORD * k}u)") for k in (number, number + 1))
        return body.let("u32", f"funnel({low}, {high}, {shift})")

    return [Bits(word(k // WORD), k % WORD, alone=False) for k in range(0, at.count * width, width)]


def _staged_position(tile: Tile, at: RunPoints) -> Affine:
    """Of an item's first lane along its row, where the halo comes first."""
    return at.within.plus(max(tile.halo) * at.inner)


def _lane_point(tile: Tile, at: Points, lane: int) -> Point:
    if not isinstance(at, RunPoints):
        return partial(dot, at.local[lane])
    position, body = _staged_position(tile, at).plus(lane), at.body
    if at.loose and not at.cut:
        # A lane that overhangs either end of its row reads the last element.
        last = prod(tile.sides[axis] for axis in at.run.axes) - 1
        position = variable(body.let("Index", f"Index(min(u32({body.index(position)}), u32(«{last}»)))"))
    return partial(_along_run, at, position)


def _along_run(at: RunPoints, position: Affine, strides: Sequence[int]) -> Affine:
    """It divides only where an axis does not go on at the stride of the one inside it."""
    offset, covered, reached = dot(along_every_axis(at.digits, at.node), strides), 1, 0
    for axis in reversed(at.run.axes):
        if jump := strides[axis] - reached:
            offset = offset.plus(_quotient(at.body, position, covered).times(jump))
        covered, reached = covered * at.node.sizes[axis], strides[axis] * at.node.sizes[axis]
    return offset


def _offset(body: Body, stage: Stage, point: Point) -> Affine:
    """In bytes."""
    offset = point(stage.strides).plus(stage.start)
    if stage.skew:
        offset = offset.plus(_quotient(body, point(stage.skew_strides), stage.skew_every).times(stage.skew))
    return offset


def _quotient(body: Body, value: Affine, divisor: int) -> Affine:
    """Of a place in a tile, which is so small that one 32-bit product divides it."""
    # With their common factor taken out, lanes that must have one quotient share it.
    common = gcd(divisor, *(factor for _, factor in value.terms))
    value, divisor = value.over(common) or value, divisor // common
    if divisor.bit_count() == 1:
        return body.quotient(value, divisor)
    bits = (MAX_POINTS * divisor).bit_length()
    product = f"u32({body.index(value)}) * u32(«{ceil_div(1 << bits, divisor)}»)"
    return variable(body.let("Index", f"Index({product} >> u32(«{bits}»))"))
