"""Loads and stores inside a loop that is one launch, where state may lie in shared memory."""

from collections.abc import Sequence
from typing import NamedTuple

from raster.codegen.gpu import accesses
from raster.codegen.gpu.accesses import Pending, Place
from raster.codegen.gpu.bits import CARRIERS, NOTHING, Bits, element, packed
from raster.codegen.gpu.family import store_places
from raster.codegen.gpu.points import Points
from raster.codegen.gpu.text import Affine, Body, variable
from raster.codegen.gpu.values import Values
from raster.plan.nodes import Access, Load, Node, Storage
from raster.plan.persistent.images import Image, stores_everywhere
from raster.plan.persistent.schedule import Carried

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
    items: int


class LoopValues(Values):
    """`member` is the slice's number within its workgroup."""

    def __init__(self, body: Body, points: Points, phase: Phase, member: Affine, anchors: Anchors) -> None:
        self.order, self.node, self.schedule, _ = phase
        self.member, self.anchors = member, anchors
        super().__init__(body, points, self.node.exprs, self.node.store)

    def _image(self, access: Access) -> Image | None:
        return next((image for image in self.schedule.team.images if image.storage is access.storage), None)

    def _load(self, load: Load) -> list[Pending]:
        access, image = load.access, self._image(load.access)
        if image:
            return list(map(at_hand, self._from_image(access, image)))
        access, places = self.anchors.shared(access, self.places(access))
        if load in self.schedule.changing:
            return [at_hand(self._reloaded(access, place)) for place in places]
        return accesses.load(self.body, access, places)

    def _reloaded(self, access: Access, place: Place) -> Bits:
        width = access.storage.dtype.itemsize
        text = f"reload{8 * width}({accesses.address(self.body, access, place.offset)})"
        return self._if_valid(text, width, place.valid)

    def _if_valid(self, text: str, width: int, valid: Sequence[str]) -> Bits:
        kind = CARRIERS[width]
        return element(
            self.body.let(kind, f"{valid[0]} ? {text} : {NOTHING[kind]}" if valid else text), width, 0, width
        )

    def _from_image(self, access: Access, image: Image) -> list[Bits]:
        places = self._in_image(access, image, self.order > (image.alternates or 0))
        if access.lookups:
            texts = (f"shared{8 * image.width}(u32({self.body.index(x.offset)}), 0u)" for x in places)
            return [self._if_valid(text, image.width, x.valid) for text, x in zip(texts, places, strict=True)]
        found = accesses.load_shared_places(self.body, places, image.width)
        return [bits._replace(byte=0, alone=True) for bits in found]

    def _in_image(self, access: Access, image: Image, is_new: bool) -> list[Place]:
        """In bytes. Of two copies, `is_new` takes the one that this iteration writes."""
        leading = 1 + len(image.strides)
        within = access._replace(strides=(*[0] * leading, *access.strides[leading:]))
        first = self.member.times(image.slice_bytes).plus(
            image.start + (access.offset - image.low) * image.width
        )
        if image.alternates is not None:
            copy = self.body.let("Index", f"(iteration + {int(is_new)}) & 1")
            first = first.plus(variable(copy).times(image.slice_bytes * self.schedule.team.slices))
        return [Place(first.plus(offset.times(image.width)), valid) for offset, valid in self.places(within)]

    def stores(self, bits: Sequence[Bits]) -> tuple[list[str], list[str]]:
        """The statements that store each lane into shared memory, and those that store to global memory."""
        node, image = self.node, self._image(self.node.store)
        places = store_places(node, self)
        near = self._to_image(image, bits, places) if image else []
        if image and image.transient:
            return near, []
        # An image goes back in the last iteration, by the stores that are sure to make it.
        when = ["is_last"] if image and stores_everywhere(node) else []
        width, far = node.store.storage.dtype.itemsize, []
        store, places = self.anchors.shared(node.store, places)
        for lane, (offset, valid) in zip(bits, places, strict=True):
            at = accesses.address(self.body, store, offset)
            far.append(_statement(f"publish{8 * width}({at}, {packed([lane], width)})", [*when, *valid]))
        return near, far

    def _to_image(self, image: Image, bits: Sequence[Bits], places: Sequence[Place]) -> list[str]:
        width = image.storage.dtype.itemsize
        words: dict[Place, str] = {}
        inside = self._in_image(self.node.store, image, is_new=True)
        for lane, (offset, _), (_, valid) in zip(bits, inside, places, strict=True):
            for k, word in enumerate([lane.word, lane.high] if width == 8 else [lane.text(width)]):
                words[Place(offset.plus(4 * k), valid)] = word
        first = next(iter(words))
        aligned = not any(
            number % 16 for number in (first.offset.constant, *(n for _, n in first.offset.terms))
        )
        whole = list(words) == [first._replace(offset=first.offset.plus(byte)) for byte in range(0, 16, 4)]
        if whole and aligned and not image.exchanged:
            chunk = f"make_chunk({', '.join(words.values())})"
            return [_statement(f"share(u32({self.body.index(first.offset)}), {chunk})", first.valid)]
        function = "broadcast32" if image.exchanged else "share32"
        return [
            _statement(f"{function}(u32({self.body.index(offset)}), {word})", valid)
            for (offset, valid), word in words.items()
        ]


def at_hand(bits: Bits) -> Pending:
    return lambda: bits


def _statement(text: str, when: Sequence[str]) -> str:
    return f"if ({' && '.join(when)}) {text};" if when else f"{text};"
