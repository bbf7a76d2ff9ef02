"""Loads for lanes that run on from the end of one row of an operand into the next, wherever that lies.

Each row gives a whole chunk, placed as if the row went on both ways, and the chunks are then spliced.
So an address, and any index behind it, is worked out once for a row and not once for an element.
"""

from collections.abc import Callable, Sequence
from functools import partial

from raster.codegen.gpu import accesses
from raster.codegen.gpu.accesses import Pending, Place
from raster.codegen.gpu.bits import Bits, Stretch, element, packed
from raster.codegen.gpu.points import Rows, RunPoints
from raster.codegen.gpu.text import Affine, Body, variable
from raster.plan.lanes import CHUNK, per_chunk, suits_windows
from raster.plan.nodes import Access

Arriving = Callable[[], str]  # a chunk; calling it is what waits for the memory


def suits(access: Access, rows: Rows) -> bool:
    return rows.pace == 0 or (rows.pace == 1 and suits_windows(access))


def load(body: Body, access: Access, points: RunPoints, rows: Rows, starts: Sequence[Place]) -> list[Pending]:
    """`starts` are the places of the rows' first elements. Lanes outside the run read as anything."""
    width, found = access.storage.dtype.itemsize, list[Pending]()
    for lane in range(0, points.count, per_chunk(access)):
        count = min(points.count, per_chunk(access))
        column = variable(body.index(points.start.plus(rows.first.times(-1)))).plus(lane)
        # How many bytes into this chunk each row starts, and the last one ends.
        cuts = [
            _bytes_before(body, column.times(-1).plus(k * rows.length), count, width)
            for k in range(len(starts) + 1)
        ]
        chunks = [
            _window(body, access, start, column.plus(-k * rows.length), cuts[k] if k else "0", cuts[k + 1])
            if rows.pace
            else _repeated(body, access, start)
            for k, start in enumerate(starts)
        ]
        found += [partial(_element, body, chunks, cuts, k * width, width) for k in range(count)]
    return found


def _bytes_before(body: Body, lane: Affine, count: int, width: int) -> str:
    return body.let("int", f"int(min(max({body.index(lane)}, Index(0)), Index({count}))) * {width}")


def _window(body: Body, access: Access, start: Place, column: Affine, first: str, end: str) -> Arriving:
    """The chunk at this column of a row. No sector is read for the bytes outside first..end."""
    at = accesses.address(body, access, start.offset.plus(column))
    valid = body.all_of([*start.valid, f"{first} < {end}"])
    return accesses.load_near_ends(
        body, access.storage, at, Stretch(0, CHUNK, False), valid, f"{first}, {end}"
    )


def _repeated(body: Body, access: Access, start: Place) -> Arriving:
    """A chunk that is full of a row's one element."""
    (pending,), width = accesses.load(body, access, [start]), access.storage.dtype.itemsize

    def arrived() -> str:
        if width >= 4:
            return body.let("Chunk", packed([pending()] * per_chunk(access), width))
        word = body.let("u32", f"{pending().text(width)} * {0xFFFFFFFF // (256**width - 1):#x}u")
        return body.let("Chunk", packed([Bits(word)] * 4, 4))

    return arrived


def _element(body: Body, chunks: Sequence[Arriving], cuts: Sequence[str], byte: int, width: int) -> Bits:
    whole = chunks[0]()
    for chunk, cut in zip(chunks[1:], cuts[1:], strict=False):
        whole = body.let("Chunk", f"spliced({whole}, {chunk()}, {cut}, {width}u)")
    return element(whole, CHUNK, byte, width)
