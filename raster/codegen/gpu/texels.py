"""The loads and stores of one item in an image. Lanes that lie in one texel share its load or store."""

from collections import defaultdict
from collections.abc import Sequence

from raster.codegen.gpu.bits import Bits, or_zero
from raster.codegen.gpu.text import Affine, Body, dot, variable
from raster.codegen.kernel import ZERO, Word
from raster.plan.nodes import Access, Node
from raster.plan.texels import LANES, keeps_lanes, pitch, texel_strides

Places = Sequence[tuple[Affine, tuple[str, ...]]]  # for each lane, its offset and when it may be touched


def from_nchw(body: Body, shape: Sequence[int], position: Affine) -> Affine:
    """The offset in an image of this shape of the element at a position in NCHW order."""
    picture, channel, row, column = body.unravel(position, shape)
    quad, lane = body.unravel(channel, (1, LANES))
    return variable(body.index(dot((picture, quad, lane, row, column), texel_strides(tuple(shape)))))


def load(body: Body, access: Access, places: Places) -> list[Bits]:
    found = []
    for offset, valid in places:
        moves = (access.step, *(factor for _, factor in offset.terms))
        if access.layout or any(move % LANES for move in moves):
            element = body.index(offset.plus(_first(body, access, 1)))
            texel, lane = body.quotient(variable(element), LANES), f"[u32({element}) & 3u]"
        else:
            texel, lane = _texel(body, access, offset), "." + "xyzw"[_lane(access, offset)]
        found.append(Bits(_loaded(body, access, texel, valid) + lane))
    return found


def store(body: Body, node: Node, places: Places, values: Sequence[Bits]) -> None:
    """The planner has given this item all the lanes that the node stores in its texels."""
    access, width = node.store, node.store.storage.dtype.itemsize
    texels: dict[tuple[Affine, tuple[str, ...]], dict[int, str]] = defaultdict(dict)
    for (offset, valid), bits in zip(places, values, strict=True):
        texels[_texel(body, access, offset), valid][_lane(access, offset)] = bits.text(width)
    for (texel, valid), lanes in texels.items():
        old = _loaded(body, access, texel, valid) if keeps_lanes(node) else None
        words = (lanes.get(lane, f"{old}[{lane}]" if old else "0u") for lane in range(LANES))
        data = f"make_chunk({', '.join(words)})"
        body.do(f"store_texel{8 * width}({_arguments(body, access, texel)}, {data})", valid)


def _first(body: Body, access: Access, unit: int) -> Affine:
    """Where the access starts, in `unit` elements. A layout has added that already."""
    if access.layout:
        return Affine()
    word = body.row.word(Word(ZERO, access.offset // unit, access.step // unit), (access, "first", unit))
    return variable(body.let("Index", f"Index({word})"))


def _lane(access: Access, offset: Affine) -> int:
    return (access.offset + offset.constant) % LANES


def _texel(body: Body, access: Access, offset: Affine) -> Affine:
    """The number of the texel, for an offset whose terms move by whole texels."""
    along = body.quotient(Affine(offset.terms), LANES)
    return _first(body, access, LANES).plus(along).plus((access.offset % LANES + offset.constant) // LANES)


def _arguments(body: Body, access: Access, texel: Affine) -> str:
    """The image, the column and the row."""
    storage = access.storage
    assert storage.image
    image = body.let("u32", f"descriptor_of({body.row.address(storage, 0, key=storage)})")
    row, column = body.unravel(variable(body.index(texel)), (1, pitch(storage.image.shape) // LANES))
    return f"{image}, {body.index(column)}, {body.index(row)}"


def _loaded(body: Body, access: Access, texel: Affine, valid: Sequence[str]) -> str:
    text = f"load_texel{8 * access.storage.dtype.itemsize}({_arguments(body, access, texel)})"
    return body.let("Chunk", or_zero(text, "Chunk", valid))
