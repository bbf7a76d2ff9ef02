"""The planner's two inputs besides the program: what the device is, and how a call's arrays lie."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from raster.plan.decisions import Picks

Layout = tuple[tuple[int, int], ...]  # (size, stride) for each axis of an array, outermost first
# An image's address is made up: this mark, the number of its descriptor, and a byte in NCHW order.
IMAGE_MARK, DESCRIPTOR_SHIFT = 1 << 62, 40


class ImagePlace(NamedTuple):
    """Where an argument lies in the image that holds it."""

    shape: tuple[int, ...]  # of the whole image, NCHW
    start: int  # the position of the argument's element 0, in that order


class Fragment(NamedTuple):
    """A product that tensor cores take whole: (m, k) @ (k, n) of this dtype, summed in float32."""

    dtype: str
    m: int
    n: int
    k: int
    emulated: bool = False  # by a driver that runs on the CPU, where plain arithmetic is faster


@dataclass(frozen=True)
class Target:
    """A device, as far as planning and code generation need to know it."""

    kind: Literal["cuda", "vulkan", "cpu"]
    processors: int = 1  # CPU threads, or multiprocessors
    max_threads: int = 1024  # in one workgroup
    shared_bytes: int = 48 << 10  # in one workgroup
    max_words: int = 4000  # 64-bit arguments of one launch
    # "float64", "atomic64" (compare-and-swap and the integer folds on 64 bits), and any that a
    # device and its dialect agree on.
    features: frozenset[str] = frozenset({"float64", "atomic64"})
    capability: int = 0  # CUDA's, such as 90
    most_shared_bytes: int = 0  # CUDA: what a kernel that asks for more than `shared_bytes` may have
    subgroup: int = 32  # so many neighbouring threads, from a multiple of it, can always shuffle
    fragments: tuple[Fragment, ...] = ()  # Vulkan: its cooperative matrices

    @property
    def shared_room(self) -> int:
        """The most shared memory that a workgroup can get. A multiprocessor has no more among them all."""
        return max(self.shared_bytes, self.most_shared_bytes)


class Placement(NamedTuple):
    """How one argument lies in memory. The default is dense, aligned and apart from the others."""

    layout: Layout | None = None  # in elements; None when dense in C order
    misalignment: int = 0  # the byte address of element 0 modulo 16, a multiple of the item size
    group: int | None = None  # equal for arguments whose byte ranges overlap
    origin: int = 0  # the byte address of element 0, less that of the group's first member
    by_value: bool = False  # a one-element buffer that is only read, passed as its bits
    image: ImagePlace | None = None  # it is a view of this image, and the rest counts in NCHW order


class Options(NamedTuple):
    deterministic: bool = False
    # Take this candidate (modulo their number) in place of the best, at every decision. For tests.
    choice: int = 0
    libraries: bool = True  # False leaves cuBLAS out, to measure our own kernels
    reduced_precision: bool = False  # float32 products may round their factors
    picks: "Picks | None" = None  # the tuner's choice at each decision
