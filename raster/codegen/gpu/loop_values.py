"""Loads and stores inside a loop that is one launch, where state may lie in shared memory."""

from collections.abc import Sequence
from typing import NamedTuple

from raster.codegen import scalars
from raster.codegen.gpu import accesses
from raster.codegen.gpu.accesses import Pending, Place, at_hand
from raster.codegen.gpu.bits import CARRIERS, Bits, element, or_zero, packed
from raster.codegen.gpu.family import store_places
from raster.codegen.gpu.points import Points
from raster.codegen.gpu.text import Affine, Body, conditional, variable
from raster.codegen.gpu.values import Values
from raster.plan.nodes import Access, Load, Node, Storage
from raster.plan.persistent.images import Image, stores_everywhere
from raster.plan.persistent.schedule import Carried
from raster.plan.persistent.team import Kind

_NEAR = 1 << 20  # elements, well within the room that 32-bit indices leave


class Anchors:
    """Accesses that lie close together share a pointer. With few enough, Vulkan needs no table of them."""

    def __init__(self) -> None:
        self._offsets: dict[tuple[Storage, int], int] = {}

    def shared(self, access: Access, places: Sequence[Place]) -> tuple[Access, list[Place]]:
        """An access that stands for the pointer, and the places from there."""
        anchor = self._offsets.setdefault((access.storage, access.step), access.offset)
        distance = access.offset - anchor
        if access.layout or abs(distance) > _NEAR:
            return access, list(places)
        moved = [Place(offset.plus(distance), valid) for offset, valid in places]
        return Access(access.storage, anchor, (), access.step), moved


class Phase(NamedTuple):
    """The node at `position` in the body, with a first axis for the iterations."""

    position: int
    node: Node
    schedule: Carried
    untimed: Node


class LoopValues(Values):
    """The values at an Item's points. State that has an image is read from shared memory and stored there."""

    def __init__(self, body: Body, points: Points, phase: Phase, anchors: Anchors) -> None:
        self.order, self.node, self.schedule, _ = phase
        self.anchors = anchors
        super().__init__(body, points, self.node.exprs, self.node.store)

    def _image(self, access: Access) -> Image | None:
        return next((image for image in self.schedule.chip.images if image.storage is access.storage), None)

    def _load(self, load: Load) -> list[Pending]:
        access, image = load.access, self._image(load.access)
        if image:
            return list(map(at_hand, self._from_image(access, image)))
        access, places = self.anchors.shared(access, self.places(access))
        # Under Vulkan, what the launch itself writes needs coherent loads. A grid, which only CUDA has,
        # keeps the ordinary ones, since they can be wide.
        if load in self.schedule.changing and self.schedule.team.kind is not Kind.GRID:
            return [at_hand(self._reloaded(access, place)) for place in places]
        return accesses.load(self.body, access, places)

    def _reloaded(self, access: Access, place: Place) -> Bits:
        width = access.storage.dtype.itemsize
        text = f"reload{8 * width}({accesses.address(self.body, access, place.offset)})"
        return self._if_valid(text, width, place.valid)

    def _if_valid(self, text: str, width: int, valid: Sequence[str]) -> Bits:
        kind = CARRIERS[width]
        return element(self.body.let(kind, or_zero(text, kind, valid)), width, 0, width)

    def _from_image(self, access: Access, image: Image) -> list[Bits]:
        places = self._in_image(access, image, self.order > (image.alternates or 0))
        parts = [
            self._shared(
                [Place(x.offset.plus(part * image.part_bytes), x.valid) for x in places], image.width
            )
            for part in range(image.parts)
        ]
        return [self._combined(image, lane) for lane in zip(*parts, strict=True)]

    def _shared(self, places: Sequence[Place], width: int) -> list[Bits]:
        if any(place.valid for place in places):
            texts = (f"shared{8 * width}(u32({self.body.index(x.offset)}), 0u)" for x in places)
            return [self._if_valid(text, width, x.valid) for text, x in zip(texts, places, strict=True)]
        found = accesses.load_shared_places(self.body, places, width)
        return [bits._replace(byte=0, alone=True) for bits in found]

    def _combined(self, image: Image, parts: Sequence[Bits]) -> Bits:
        """By pairs, for short dependencies."""
        if image.fold is None or len(parts) == 1:
            return parts[0]
        dtype, width, half = image.storage.dtype, image.width, len(parts) // 2
        words = (self._combined(image, some).text(width) for some in (parts[:half], parts[half:]))
        values = [self.body.let(scalars.register(dtype), scalars.decode(dtype, word)) for word in words]
        total = self.body.let(scalars.register(dtype), scalars.apply(image.fold, dtype, values))
        whole = self.body.let(f"u{8 * width}", f"u{8 * width}({scalars.encode(dtype, total)})")
        return Bits(whole) if width == 4 else Bits.of_u64(whole)

    def _in_image(self, access: Access, image: Image, is_new: bool, stores: bool = False) -> list[Place]:
        """In bytes. Of two copies, `is_new` takes the one that this iteration writes."""
        access, leading, width = image.squeezed(access), 1 + len(image.strides), image.width
        unit = access.strides[leading - 1] if len(image.strides) > self.schedule.team.depth else 0
        extra = (image.slice_bytes // width, unit, image.part_bytes // width * stores)
        within = access._replace(strides=(*[0] * leading, *access.strides[leading:], *extra))
        first = Affine((), image.start + (access.offset - image.low) * width)
        if image.alternates is not None:
            copy = self.body.let("Index", f"(iteration + {int(is_new)}) & 1")
            first = first.plus(variable(copy).times(image.copy_bytes))
        return [Place(first.plus(offset.times(width)), valid) for offset, valid in self.places(within)]

    def stores(self, bits: Sequence[Bits]) -> tuple[list[str], list[str]]:
        """The statements that store each lane into shared memory, and those that store to global memory."""
        node, image = self.node, self._image(self.node.store)
        places = store_places(node, self)
        near = self._to_image(image, bits, places) if image else []
        if image and image.fold:
            return near, []
        # An image goes back in the last iteration, by the stores that are sure to make it.
        when = ["is_last"] if image and stores_everywhere(node) else []
        width, far = node.store.storage.dtype.itemsize, []
        store, places = self.anchors.shared(node.store, places)
        for lane, (offset, valid) in zip(bits, places, strict=True):
            at = accesses.address(self.body, store, offset)
            far.append(conditional(f"publish{8 * width}({at}, {packed([lane], width)})", [*when, *valid]))
        return near, far

    def _to_image(self, image: Image, bits: Sequence[Bits], places: Sequence[Place]) -> list[str]:
        width = image.storage.dtype.itemsize
        words: dict[Place, str] = {}
        inside = self._in_image(self.node.store, image, is_new=True, stores=True)
        for lane, (offset, _), (_, valid) in zip(bits, inside, places, strict=True):
            for k, word in enumerate([lane.word, lane.high] if width == 8 else [lane.text(width)]):
                words[Place(offset.plus(4 * k), valid)] = word
        if image.exchanged:
            call = "post32(BOARD, iteration, " if image.posted else "broadcast32("
            return [self._stored(call, place, word) for place, word in words.items()]
        statements = []
        while words:
            first = next(iter(words))
            chunk = [first._replace(offset=first.offset.plus(byte)) for byte in range(0, 16, 4)]
            aligned = not any(n % 16 for n in (first.offset.constant, *(n for _, n in first.offset.terms)))
            if aligned and all(place in words for place in chunk):
                statements.append(
                    self._stored("share(", first, f"make_chunk({', '.join(map(words.pop, chunk))})")
                )
            else:
                statements.append(self._stored("share32(", first, words.pop(first)))
        return statements

    def _stored(self, call: str, place: Place, data: str) -> str:
        return conditional(f"{call}u32({self.body.index(place.offset)}), {data})", place.valid)
