"""Loading a stretch of lanes by aligned loads that reach past both of its ends.

Where the parameter `clear` holds, all of them lie inside the buffer. Elsewhere each is tested.
"""

from functools import partial
from math import gcd

from raster.codegen.gpu.accesses import Pending, address
from raster.codegen.gpu.bits import CARRIERS, Bits
from raster.codegen.gpu.points import Points
from raster.codegen.gpu.text import Affine, Body
from raster.plan.arithmetic import ceil_div
from raster.plan.lanes import CHUNK
from raster.plan.nodes import Access

_WORD = 4
_FIELDS = {4: [""], 8: [".x", ".y"], 16: [".x", ".y", ".z", ".w"]}


def is_clear(body: Body, access: Access, points: Points) -> str:
    """The condition that these lanes, and a chunk on either side of them, lie inside the buffer."""
    storage, (first, distances) = access.storage, _stretch(access, points)
    margin, at = 2 * CHUNK // storage.dtype.itemsize, address(body, access, first)
    ends = enumerate((storage.low + margin, storage.high - margin - max(distances)))
    low, high = (body.row.address(storage, end, key=(access, "clear", which)) for which, end in ends)
    return body.let("bool", f"{at} >= {low} && {at} < {high}")


def load(body: Body, access: Access, points: Points) -> list[Pending]:
    """Every lane's element. One that lies outside the buffer reads as anything."""
    width, (first, distances) = access.storage.dtype.itemsize, _stretch(access, points)
    known = gcd(CHUNK, access.step * width, *(factor * width for _, factor in first.terms))
    phase = (access.storage.misalignment + (access.offset + first.constant) * width) % known
    unit, at = max(known, _WORD), address(body, access, first)
    # Masked even where the phase is known. NVRTC drops a load's unused first words by adding to its constant
    # offset, and if that takes it to 2^23, it wraps round. An offset that is a multiple of the unit cannot.
    start = body.let("u64", f"{at} & ~u64({unit - 1}u)")
    size = unit - known + phase + (max(distances) + 1) * width
    words = [word for k in range(ceil_div(size, unit)) for word in _words(body, access, start, k, unit)]
    shift = body.let("u32", f"8u * (u32({at}) & {unit - known}u)") if known < unit else ""

    def word(number: int) -> str:
        """After shifting by the part of the address that only the kernel knows."""
        following = words[min(number + 1, len(words) - 1)]
        return body.let("u32", f"funnel({words[number]}, {following}, {shift})") if shift else words[number]

    def element(byte: int) -> Bits:
        number = byte // _WORD
        return Bits(word(number), byte % _WORD, False, word(number + 1) if width > _WORD else "")

    return [partial(element, phase + distance * width) for distance in distances]


def _stretch(access: Access, points: Points) -> tuple[Affine, list[int]]:
    """The offset of the lowest lane, and each lane's distance from it."""
    offsets = [points.offset(access.strides, lane) for lane in range(points.count)]
    first = min(offsets, key=lambda offset: offset.constant)
    return first, [offset.constant - first.constant for offset in offsets]


def _words(body: Body, access: Access, start: str, number: int, unit: int) -> list[str]:
    storage = access.storage
    ends = enumerate((storage.low, storage.high))
    low, high = (body.row.address(storage, end, key=(storage, which)) for which, end in ends)
    at = body.let("u64", f"{start} + u64({number * unit}u)")
    fits = f"clear || ({at} >= {low} && {at} + u64({unit}u) <= {high})"
    slowly = f"load_end({at}, {low}, {high})"
    slowly = {4: f"{slowly}.x", 8: f"make_pair({slowly}.x, {slowly}.y)", 16: slowly}[unit]
    loaded = body.let(CARRIERS[unit], f"{fits} ? load{8 * unit}({at}) : {slowly}")
    return [loaded + field for field in _FIELDS[unit]]
