"""What the printers of both convolution kernels share: where a tile lies, and how its patch is fetched."""

from collections.abc import Sequence
from functools import partial
from math import gcd
from typing import NamedTuple

from raster.codegen import scalars
from raster.codegen.gpu import accesses
from raster.codegen.gpu.accesses import Pending, Place
from raster.codegen.gpu.bits import Bits, packed
from raster.codegen.gpu.phases import Phase, hoisted, phased
from raster.codegen.gpu.points import Coordinates, Points
from raster.codegen.gpu.product_blocks import batch_at
from raster.codegen.gpu.text import Affine, Body, dot, variable
from raster.codegen.gpu.values import Values
from raster.ir.dtypes import FLOAT32
from raster.ir.geometry import dense_strides
from raster.plan.convolutions.choices import PatchSchedule
from raster.plan.convolutions.patches import Patch
from raster.plan.convolutions.recognise import Mask
from raster.plan.facts import Target
from raster.plan.lanes import CHUNK
from raster.plan.nodes import Apply, Expr, walk


class Tile(NamedTuple):
    """The numbers of workgroup `group`'s tile, and its batch's coordinates."""

    pixels: Affine
    batch: Affine
    filters: Affine
    coordinates: Coordinates


def tile_of(body: Body, schedule: PatchSchedule) -> Tile:
    pixels, batch, filters = body.unravel(body.parameter("group"), schedule.counts)
    return Tile(pixels, batch, filters, batch_at(body, schedule.patch.convolution.product, batch))


def along(coordinates: Coordinates, strides: Sequence[int]) -> Affine:
    return dot(list(coordinates.values()), [strides[axis] for axis in coordinates])


def at_position(body: Body, patch: Patch, position: Affine) -> Coordinates:
    """Along the pixel axes. In the padding, and after the last image, they lie outside the node."""
    return dict(zip(patch.convolution.pixels.numbers, body.unravel(position, patch.periods), strict=True))


def is_output(body: Body, patch: Patch, axis: int, coordinate: Affine) -> str:
    return f"{body.index(coordinate)} < {_size_of(body, patch, axis)}"


def _size_of(body: Body, patch: Patch, axis: int) -> str:
    """The outermost size is an argument, so that a new batch size seldom compiles anything."""
    size = patch.convolution.product.node.sizes[axis]
    return body.let("Index", body.row.number(size, "outermost") if axis == 0 else f"«{size}»")


def preamble(schedule: PatchSchedule, sums: int, target: Target) -> str:
    """A bound on registers, a struct of so many sums, and the position that each tap reads."""
    patch, terms = schedule.patch, []
    places = zip(patch.slides, patch.taps.sizes, dense_strides(patch.taps.sizes), strict=True)
    for (slide, taps, inner), planes in zip(places, dense_strides(patch.planes), strict=True):
        tap, pitch = f"tap / {inner}u % {taps}u", slide.dilation * patch.pitches[slide.output]
        terms.append(
            f"{tap} % {slide.stride}u * {planes * schedule.plane}u + {tap} / {slide.stride}u * {pitch}u"
        )
    bounds = f"#undef BOUNDS\n#define BOUNDS THREADS, {schedule.shape.resident}\n"
    return (
        f"{bounds if target.kind == 'cuda' else ''}struct OWN(Sums) {{ f32 at[{sums}]; }};\n"
        f"FUNCTION f32 OWN(from_bits)(u32 bits) {{ return {scalars.decode(FLOAT32, 'bits')}; }}\n"
        f"FUNCTION u32 OWN(tap_shift)(u32 tap) {{ return {' + '.join(terms)}; }}\n"
    )


def in_phases(kind: str, name: str, fetching: Sequence[str], sharing: Sequence[str]) -> str:
    """The three functions that move a side's chunk `number` of step `step` to `at` in shared memory."""
    finding, loading = hoisted(fetching, "step")
    spot, held = (f"OWN({kind}{part}) {kind.lower()}{part.lower()}" for part in ("Spot", "Held"))
    new_spot, new_held = ("OUT({}) {}".format(*each.split()) for each in (spot, held))
    find = f"void OWN(find_{name})(ROW_PARAMETER, Index group, Index number, {new_spot})"
    fetch = f"void OWN(fetch_{name})(ROW_PARAMETER, {spot}, Index step, {new_held})"
    share = f"void OWN(share_{name})(ROW_PARAMETER, {spot}, {held}, u32 at)"
    return phased(
        Phase(find, finding, f"{kind}Spot"), Phase(fetch, loading, f"{kind}Held"), Phase(share, sharing)
    )


def image(body: Body, schedule: PatchSchedule, start: Affine, value: Expr, depth: int, pitch: int) -> str:
    """Fetches `depth` channels of `value` at a position of the patch, which begins at `start` on each plane.

    In shared memory their chunks lie `pitch` bytes apart.
    """
    patch, load = schedule.patch, schedule.patch.convolution.load
    *planes, position = body.unravel(body.parameter("number"), [*patch.planes, schedule.plane])
    pixel = at_position(body, patch, start.plus(position))
    corner = pixel | dict(zip(patch.taps.numbers, planes, strict=True)) | tile_of(body, schedule).coordinates
    channel = body.parameter("step").times(depth)
    places = _places(body, patch, corner, channel, depth)
    present = [_is_channel(body, patch, channel, lane, depth) for lane in range(depth)]
    values = Values(body, Points([[]] * depth), [value])
    values.loaded[load] = [partial(_uncleared, x) for x in accesses.load(body, load.access, places)]

    fetching, body.lines = body.lines, []
    width = value.dtype.itemsize
    bits = [values.bits(value, lane) for lane in range(depth)]
    if not _keeps_zero(value):  # past the last channel the weights are zero, which would not cancel a NaN
        bits = [
            Bits(f"({x[0]} ? {b.text(width)} : 0u)") if x else b for x, b in zip(present, bits, strict=True)
        ]
    for chunk, first in enumerate(range(0, depth, CHUNK // width)):
        body.do(f"share(at + {chunk * pitch}u, {packed(bits[first : first + CHUNK // width], width)})")
    return in_phases("Image", "image", fetching, body.lines)


def _uncleared(pending: Pending) -> Bits:
    """A kernel may fetch its patch by loads that leave anything in the rest of their word."""
    return pending()._replace(alone=False)


def _places(body: Body, patch: Patch, corner: Coordinates, channel: Affine, depth: int) -> list[Place]:
    """Whatever does not depend on the channel is named once, so that it is worked out once."""
    convolution, channels = patch.convolution, patch.channels
    masks = list(dict.fromkeys([*convolution.masks, *(slide.mask for slide in patch.slides)]))
    strides = list(convolution.load.access.strides)
    for mask in masks:
        strides = [stride + step * mask.stride for stride, step in zip(strides, mask.steps, strict=True)]
    base = _named(body, along(corner, strides)).plus(sum(mask.first * mask.stride for mask in masks))
    pixels = {mask: variable(body.index(along(corner, mask.steps).plus(mask.first))) for mask in masks}
    moving = [mask for mask in masks if any(mask.steps[axis] for axis in channels.numbers)]

    inside = [_holds(body, mask, pixels[mask]) for mask in masks if mask not in moving]
    outermost = convolution.pixels.numbers[0]
    if outermost != patch.slides[0].output:
        inside.append(is_output(body, patch, outermost, corner[outermost]))
    valid, places = body.all_of(inside), []
    for lane in range(depth):
        found = dict(zip(channels.numbers, body.unravel(channel.plus(lane), channels.sizes), strict=True))
        more = [_holds(body, mask, pixels[mask].plus(along(found, mask.steps))) for mask in moving]
        more += _is_channel(body, patch, channel, lane, depth)
        places.append(Place(base.plus(along(found, strides)), body.all_of([*valid, *more])))
    return places


def _is_channel(body: Body, patch: Patch, channel: Affine, lane: int, depth: int) -> tuple[str, ...]:
    count = patch.channels.size
    return body.all_of([f"{body.index(channel.plus(lane))} < «{count}»"] if 0 < count % depth <= lane else [])


def _keeps_zero(value: Expr) -> bool:
    return all(expr.op == "cast" for expr in walk([value]) if isinstance(expr, Apply))


def _holds(body: Body, mask: Mask, pixel: Affine) -> str:
    return f"Count({body.index(pixel)}) < Count(«{mask.extent}»)"


def _named(body: Body, offset: Affine) -> Affine:
    """The offset as one variable, times a factor that keeps what is known of its alignment."""
    unit = gcd(CHUNK, offset.constant, *(factor for _, factor in offset.terms))
    divided = offset.over(unit)
    assert divided is not None
    return variable(body.index(divided)).times(unit)
