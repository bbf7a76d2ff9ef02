"""Views of any kind of array."""

from typing import Any

from raster.runtime.kinds import TENSOR, describe
from raster.runtime.memory import allocated
from raster.runtime.operands import Shape
from raster.runtime.transfer import copy_within


def view_of(array: Any, shape: Shape, strides: Shape, offset: int, read_only: bool = False) -> Any:
    """A view of the array's memory, in elements from its first; a copy if its kind cannot hold one."""
    whole = describe(array)
    kind, itemsize = whole.kind or TENSOR, whole.dtype.itemsize
    view = whole._replace(
        address=whole.address + offset * itemsize,
        shape=tuple(shape),
        strides=tuple(stride * itemsize for stride in strides),
        frozen="read-only" if read_only else whole.frozen,
    )
    result = kind.view(array, view)
    if result is not None:
        return result
    result = allocated(kind, whole.device, kind.allocator(view.shape, view.dtype, whole.device))
    copy_within(describe(result), view)
    return kind.adopt(result, array)
