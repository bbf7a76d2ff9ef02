"""Elements as bits inside 32-bit words, and the fewest loads or stores that cover a set of them."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from raster.plan.lanes import CHUNK

# The type that a load of so many bytes gives, and its zero.
CARRIERS = {1: "u32", 2: "u32", 4: "u32", 8: "Pair", 16: "Chunk"}
_ZEROS = {"u32": "0u", "Pair": "make_pair(0u, 0u)", "Chunk": "make_chunk(0u, 0u, 0u, 0u)"}


class Bits(NamedTuple):
    """An element that starts `byte` bytes into `word`. One of 8 bytes goes on in `high`."""

    word: str
    byte: int = 0
    alone: bool = True  # the rest of the word is zero
    high: str = ""

    @staticmethod
    def of_u64(name: str) -> "Bits":
        return Bits(f"u32({name})", high=f"u32({name} >> 32)")

    def text(self, width: int) -> str:
        """The element as a u32 that is zero above it, or as a u64."""
        if width == 8:
            return f"join({self.word}, {self.high})"
        if self.alone or width == 4:
            return self.word
        shifted = f"({self.word} >> {8 * self.byte})" if self.byte else self.word
        return shifted if self.byte + width == 4 else f"({shifted} & {(1 << 8 * width) - 1:#x}u)"


def or_zero(load: str, kind: str, valid: Sequence[str]) -> str:
    """The load where the one condition in `valid` holds, if there is one, and zero elsewhere."""
    return f"{valid[0]} ? {load} : {_ZEROS[kind]}" if valid else load


def element(carrier: str, size: int, byte: int, width: int) -> Bits:
    """The element at `byte` in what a load of `size` bytes gave."""
    if size <= 4:
        return Bits(carrier, byte, alone=size == width)
    high = f"{carrier}.{'xyzw'[byte // 4 + 1]}" if width == 8 else ""
    return Bits(f"{carrier}.{'xyzw'[byte // 4]}", byte % 4, False, high)


def packed(elements: Sequence[Bits], width: int) -> str:
    """The elements side by side, as one store takes them."""
    if width == 8:
        words = [word for bits in elements for word in (bits.word, bits.high)]
    else:
        words = [_word(elements[k : k + 4 // width], width) for k in range(0, len(elements), 4 // width)]
    return (
        words[0] if len(words) == 1 else f"make_{'pair' if len(words) == 2 else 'chunk'}({', '.join(words)})"
    )


def _word(elements: Sequence[Bits], width: int) -> str:
    first = elements[0].word
    if all(bits.word == first and bits.byte == k * width for k, bits in enumerate(elements)):
        return first
    return " | ".join(
        f"({bits.text(width)} << {8 * k * width})" if k else bits.text(width)
        for k, bits in enumerate(elements)
    )


class Stretch(NamedTuple):
    first: int  # in elements
    size: int  # in bytes
    aligned: bool


def cover(
    offsets: Sequence[int], width: int, alignment: Callable[[int], int], windows: bool
) -> Iterator[Stretch]:
    """Accesses that touch exactly these elements. With `windows`, 16 unaligned bytes may be one of them."""
    wanted, done = set(offsets), None
    for first in sorted(wanted):
        if done is not None and first < done:
            continue
        size = CHUNK
        while not wanted.issuperset(range(first, first + size // width)):
            size //= 2
        aligned = alignment(first)
        if not (windows and size == CHUNK):
            size = min(size, max(aligned, width))
        yield Stretch(first, size, aligned >= size or size == width)
        done = first + size // width
