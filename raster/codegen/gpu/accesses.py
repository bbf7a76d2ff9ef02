"""The loads and stores of one item: the only generated code that touches global memory."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from math import gcd
from typing import NamedTuple

from raster.codegen.gpu import texels
from raster.codegen.gpu.bits import CARRIERS, Bits, Stretch, cover, element, or_zero, packed
from raster.codegen.gpu.points import RunPoints
from raster.codegen.gpu.text import Affine, Body, dot, variable
from raster.codegen.kernel import ZERO, Word
from raster.plan.lanes import CHUNK, alignment, suits_windows
from raster.plan.nodes import Access, Storage

Pending = Callable[[], Bits]  # takes an element out of a load; calling it is what waits for the memory


class Place(NamedTuple):
    """One lane's address, in elements from the access's pointer, and when it may be touched."""

    offset: Affine
    valid: tuple[str, ...]


def at_hand(bits: Bits) -> Pending:
    """For an element that needs no load."""
    return lambda: bits


def pointer(body: Body, access: Access) -> str:
    offset, step = (0, 0) if access.layout else (access.offset, access.step)
    return body.row.address(access.storage, offset, step, key=access)


def through_layout(body: Body, access: Access, position: Affine) -> Affine:
    """The offset of a position in a strided array's C order."""
    if not access.layout:
        return position
    argument = body.row.word(Word(ZERO, access.offset, access.step), (access, "first"))
    first = body.let("Index", f"Index({argument})")
    coordinates = body.unravel(position.plus(variable(first)), [size for size, _ in access.layout])
    offset = variable(body.index(dot(coordinates, [stride for _, stride in access.layout])))
    image = access.storage.image
    return texels.from_nchw(body, image.shape, offset) if image else offset


def address(body: Body, access: Access, offset: Affine) -> str:
    assert not access.storage.image, "a texel has no address"
    width, base = access.storage.dtype.itemsize, pointer(body, access)
    if offset == Affine():
        return body.let("u64", f"bare_address({base})")
    if offset.terms:
        base = body.let("u64", f"{base} + u64(i64({body.index(Affine(offset.terms))}) * {width})")
    return body.let("u64", f"{base} + u64(i64(«{offset.constant}») * {width})" if offset.constant else base)


def _alignment(access: Access, offset: Affine) -> Callable[[int], int]:
    if access.layout:
        return lambda first: access.storage.dtype.itemsize
    return lambda first: alignment(access, (factor for _, factor in offset.terms), first)


def _alike(places: Sequence[Place]) -> dict[Place, dict[int, int]]:
    """Lanes that share a base and a condition: for each group, every lane's distance from the base."""
    groups: dict[Place, dict[int, int]] = defaultdict(dict)
    for lane, (offset, valid) in enumerate(places):
        groups[Place(Affine(offset.terms), valid)][lane] = offset.constant
    return groups


def load(body: Body, access: Access, places: Sequence[Place]) -> list[Pending]:
    """Every lane's element, by the widest loads that fit. A lane that is not valid reads zero."""
    if access.storage.image:
        return [partial(Bits, *bits) for bits in texels.load(body, access, places)]
    found: dict[int, Pending] = {}
    width = access.storage.dtype.itemsize
    windows = suits_windows(access)
    for base, lanes in _alike(places).items():
        elements: dict[int, Pending] = {}
        for stretch in cover(list(lanes.values()), width, _alignment(access, base.offset), windows=windows):
            elements |= _load_stretch(body, access, base, stretch, overhangs=False)
        found |= {lane: elements[distance] for lane, distance in lanes.items()}
    return [found[lane] for lane in range(len(places))]


def load_overhanging(body: Body, access: Access, first: Place, pace: int, count: int) -> list[Pending]:
    """`count` neighbours, going up or down from `first`. Those outside the buffer read as anything."""
    width = access.storage.dtype.itemsize
    distances = [first.offset.constant + lane * pace for lane in range(count)]
    base, size = Place(Affine(first.offset.terms), first.valid), min(count * width, CHUNK)
    elements: dict[int, Pending] = {}
    for start in range(min(distances), max(distances) + 1, size // width):
        aligned = size == CHUNK == _alignment(access, base.offset)(start)
        elements |= _load_stretch(body, access, base, Stretch(start, size, aligned), overhangs=True)
    return [elements[distance] for distance in distances]


def _load_stretch(
    body: Body, access: Access, base: Place, stretch: Stretch, overhangs: bool
) -> dict[int, Pending]:
    at, width = address(body, access, base.offset.plus(stretch.first)), access.storage.dtype.itemsize
    if stretch.aligned and not overhangs:
        size, loaded = stretch.size, _load_if(body, at, stretch.size, base.valid)
        arrived: Callable[[], str] = lambda: loaded  # noqa: E731
    else:
        size, arrived = CHUNK, load_near_ends(body, access.storage, at, stretch, base.valid)

    def pending(byte: int) -> Pending:
        return lambda: element(arrived(), size, byte, width)

    return {stretch.first + k: pending(k * width) for k in range(stretch.size // width)}


def _load_if(body: Body, at: str, size: int, wanted: Sequence[str]) -> str:
    kind = CARRIERS[size]
    return body.let(kind, or_zero(f"load{8 * size}({at})", kind, wanted))


def load_near_ends(
    body: Body, storage: Storage, at: str, stretch: Stretch, valid: Sequence[str], part: str = ""
) -> Callable[[], str]:
    """A chunk by aligned loads that reach past it, where those stay inside the buffer.

    `part` is the first and the end of the bytes that matter, if not all do.
    """
    ends = enumerate((storage.low, storage.high))
    low, high = (body.row.address(storage, end, key=(storage, which)) for which, end in ends)
    test, body.tests_ends = f"window_fits({at}, {low}, {high})", True
    fits = body.let("bool", f"{body.away_from_ends} || {test}" if body.away_from_ends else test)
    wanted = body.all_of([*valid, fits])
    if stretch.aligned:
        chunk = _load_if(body, at, CHUNK, wanted)
    else:
        window = body.let("Window", f"load_window({at}, {part or f'0, {stretch.size}'}, {wanted[0]})")
        chunk = f"realign({window}, u32({at}))"
    slowly = " && ".join([*valid, f"!{fits}"])
    return lambda: body.let("Chunk", f"{slowly} ? load_end({at}, {low}, {high}) : {chunk}")


def store(body: Body, access: Access, places: Sequence[Place], values: Sequence[Bits]) -> None:
    width = access.storage.dtype.itemsize
    for base, lanes in _alike(places).items():
        bits = {distance: values[lane] for lane, distance in lanes.items()}
        for first, size, _ in cover(list(bits), width, _alignment(access, base.offset), windows=False):
            data = packed([bits[first + k] for k in range(size // width)], width)
            body.do(f"store{8 * size}({address(body, access, base.offset.plus(first))}, {data})", base.valid)


def aligned_runs(access: Access, places: Sequence[Place]) -> list[list[int]]:
    """Lanes, no two at one place, in runs that one aligned access can take."""
    width, runs = access.storage.dtype.itemsize, []
    for base, lanes in _alike(places).items():
        lane_at = {distance: lane for lane, distance in lanes.items()}
        for first, size, _ in cover(list(lane_at), width, _alignment(access, base.offset), windows=False):
            runs.append([lane_at[first + k] for k in range(size // width)])
    return runs


def store_overhanging(body: Body, access: Access, points: RunPoints, values: Sequence[Bits]) -> None:
    """One aligned chunk, less the lanes that lie outside the run."""
    width, start = access.storage.dtype.itemsize, body.index(points.start)
    first = f"u32(max(-{start}, Index(0))) * {width}u" if points.before else "0u"
    end = f"u32(min({points.length} - {start}, Index({points.count}))) * {width}u"
    at = address(body, access, points.sweep(access.strides, 1))
    body.do(f"store_part({at}, {packed(values, width)}, {first}, {end}, {width}u)", points.active)


def load_shared_places(body: Body, places: Sequence[Place], width: int) -> list[Bits]:
    """The elements of `width` bytes at these places, which count bytes."""
    found: dict[int, Bits] = {}
    for base, lanes in _alike(places).items():
        elements = _shared_elements(body, base.offset, list(lanes.values()), width)
        found |= {lane: elements[byte] for lane, byte in lanes.items()}
    return [found[lane] for lane in range(len(places))]


def _shared_elements(body: Body, base: Affine, distances: Sequence[int], width: int) -> dict[int, Bits]:
    """The elements at these distances from `base`, all in bytes."""
    at, divisor = body.index(base), gcd(CHUNK, *(factor for _, factor in base.terms))
    offsets = [byte // width for byte in distances]
    elements = {}
    for first, size, _ in cover(offsets, width, lambda k: gcd(divisor, k * width), windows=False):
        loaded = body.let(CARRIERS[size], f"shared{8 * size}(u32({at}), {first * width}u)")
        for byte in range(0, size, width):
            elements[first * width + byte] = element(loaded, size, byte, width)
    return elements
