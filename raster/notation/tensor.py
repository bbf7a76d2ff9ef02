"""rs.Tensor: device memory with NumPy's manners."""

from __future__ import annotations

import operator
from typing import Any, Self, cast

import numpy as np

from raster.devices.registry import resolve
from raster.errors import RasterTypeError, RasterValueError
from raster.ir import geometry
from raster.ir.checks import Shape, brief
from raster.ir.dtypes import DType, is_integer
from raster.notation.masks import without_masks
from raster.notation.operators import PRIMITIVES, Strided, is_basic
from raster.notation.shapes import as_int, check_rank
from raster.notation.trace import thread
from raster.runtime import transfer
from raster.runtime.arrays import DeviceArray
from raster.runtime.images import ImageArray
from raster.runtime.kinds import is_array

_SHOWN, _EDGE = 1000, 3  # as NumPy: past this many elements, a repr shows only the ends of each axis


class Tensor(DeviceArray, Strided):
    """Memory on a device, and a view of it. Get one from `rs.to_device`, `rs.empty` or `rs.zeros`.

    Indexing, assignment, operators and views mean what they mean in NumPy, and run on the device.

    ```python
    import numpy as np, raster as rs

    x = rs.to_device(np.arange(6, dtype=np.float32).reshape(2, 3), "cpu")
    x[:, 0] += 10
    assert (x.T * 2).numpy().tolist() == [[20, 26], [2, 8], [4, 10]]
    ```
    """

    __slots__ = ()

    def to(self, device: str) -> Tensor:
        """A copy on another device, or this Tensor if it is there already."""
        return self if device == "auto" or resolve(device) == self.device else to_device(self, device)

    def item(self) -> Any:
        """Its only element as a Python number, once the queued work is done."""
        if self.size != 1:
            raise RasterValueError(
                f"only a Tensor of one element has an item, but this has shape {self.shape}"
            )
        return self.numpy().item()

    def tolist(self) -> Any:
        """Its elements as nested lists of Python numbers, once the queued work is done."""
        return self.numpy().tolist()

    def _restrided(self, shape: Shape, strides: Shape, shift: int = 0, read_only: bool = False) -> Self:
        check_rank(len(shape))
        address = self.address + shift * self.dtype.itemsize
        cls: Any = self.public_read_only if read_only else type(self)
        view: Self = cls(self.device, self.owner, address, shape, strides, self.dtype)
        return view

    def _view(self, key: tuple[Any, ...]) -> Self:
        return self._restrided(*geometry.sliced(self.shape, self.strides, key))

    def _load(self, key: Any) -> Any:
        key = _plain(key)
        if thread.trace is None and all(is_basic(item) or _is_one_index(item) for item in key):
            # `x[ids[0]]` is a view in NumPy, and a view needs its address now.
            key = tuple(item if is_basic(item) else operator.index(item) for item in key)
        if not all(map(is_basic, key)):
            return PRIMITIVES["load"](self, without_masks(key, self.shape))
        view = self._view(key)
        return view if view.shape or ... in key else view.copy()  # one element is a value, as in NumPy

    def _store(self, key: Any, value: Any, op: str | None) -> None:
        key, target = _plain(key), self
        if all(map(is_basic, key)):
            # Taking the view here lets one trace serve every position.
            target = self._view(key)
            key = (...,) if target.shape or ... in key else ()
            if op is None and isinstance(value, Tensor) and value._place() == target._place():
                return  # the second half of `x[a:b] += v`
        else:
            key = without_masks(key, self.shape)
        PRIMITIVES["store"](target, key, _packed(value, None if op else self.dtype), op)

    def _update(self, op: str, other: Any) -> Self:
        PRIMITIVES["store"](self, ..., _packed(other), op)
        return self

    def _place(self) -> tuple[Any, ...]:
        return self.device, self.address, self.shape, self.strides, self.dtype

    def _unsupported(self, function: str) -> Exception:
        return RasterTypeError(
            f"{function} does not run on a Tensor; use raster's operators, or fetch the values with .numpy()"
        )

    def _item(self, kind: type) -> Any:
        if self.size != 1:
            error = RasterValueError if kind is bool else RasterTypeError
            raise error(f"only a Tensor of one element is a {kind.__name__}, but this has shape {self.shape}")
        return kind(self.numpy().item())

    def __bool__(self) -> bool:
        return bool(self._item(bool))

    def __int__(self) -> int:
        return int(self._item(int))

    def __float__(self) -> float:
        return float(self._item(float))

    def __index__(self) -> int:
        if not _is_one_index(self):
            raise RasterTypeError(
                f"only a 0-d integer Tensor is an index, not {self.dtype} of shape {self.shape}"
            )
        return operator.index(self.numpy())

    def __contains__(self, value: Any) -> bool:
        return value in self.numpy()

    def __repr__(self) -> str:
        summary = self.size > _SHOWN
        values = np.array2string(
            self._corners() if summary else self.numpy(),
            separator=", ",
            prefix="Tensor(",
            threshold=0 if summary else _SHOWN,
            edgeitems=_EDGE,
        )
        shape = f", shape={self.shape}" if summary or not self.size else ""
        storage = ", storage='image'" if self.storage == "image" else ""
        return f"Tensor({values}{shape}, dtype={self.dtype.name}, device={self.device!r}{storage})"

    def _corners(self) -> Any:
        """The ends of each long axis, with one element between them for NumPy to leave out."""
        kept, ends = _EDGE + 1, []
        for size, stride in zip(self.shape, self.strides, strict=True):
            ends += [(2, (size - kept) * stride), (kept, stride)] if size > 2 * kept else [(size, stride)]
        shape, strides = zip(*(end for end in ends if end[0] > 1), strict=True)
        return self._restrided(shape, strides).numpy().reshape([min(size, 2 * kept) for size in self.shape])


class ReadOnlyTensor(Tensor):
    """A broadcast or windowed view, a view of a read-only array, or any part of those."""

    __slots__ = ()
    frozen = "read-only"


class ImageTensor(ImageArray, Tensor):
    """A Tensor whose `storage` is "image", or any view of one."""

    __slots__ = ()


class ReadOnlyImageTensor(ImageTensor):
    __slots__ = ()
    frozen = "read-only"


DeviceArray.public, DeviceArray.public_read_only = Tensor, ReadOnlyTensor
ImageArray.public, ImageArray.public_read_only = ImageTensor, ReadOnlyImageTensor


def to_device(array: Any, device: str, storage: str = "buffer") -> Tensor:
    """A dense copy of any kind of array, or of a list or a number, as a Tensor on `device`.

    On Vulkan, `storage="image"` holds a 4-d (NCHW) tensor as an image of RGBA texels.

    ```python
    import numpy as np, raster as rs

    x = rs.to_device(np.float16([1, 2, 3]), "cpu")
    assert x.device == "cpu" and x.dtype == np.float16 and x.numpy().tolist() == [1, 2, 3]
    ```
    """
    if not isinstance(storage, str) or storage not in ("buffer", "image"):
        raise RasterValueError(f"storage must be 'buffer' or 'image', not {brief(storage)}")
    return cast(Tensor, transfer.to_device(array if is_array(array) else as_numpy(array), device, storage))


def as_numpy(values: Any, dtype: DType | None = None) -> Any:
    """A list takes its dtype at once, so that an int that does not fit is an error."""
    try:
        return np.asarray(values, dtype)
    except (ValueError, OverflowError) as error:
        raise RasterValueError(f"cannot make an array of {brief(values)}: {error}") from None


def _packed(value: Any, dtype: DType | None = None) -> Any:
    """A list as an array, which one trace serves whatever its values."""
    is_list = isinstance(value, list | tuple | range)
    return as_numpy(value, dtype) if is_list and thread.trace is None else value


def _is_one_index(item: Any) -> bool:
    return isinstance(item, Tensor) and not item.shape and is_integer(item.dtype)


def _plain(key: Any) -> tuple[Any, ...]:
    items = key if isinstance(key, tuple) else (key,)
    return items if thread.trace is not None else tuple(map(_plain_item, items))


def _plain_item(item: Any) -> Any:
    if isinstance(item, slice):
        parts = (item.start, item.stop, item.step)
        return slice(*(part if part is None else as_int(part, "a slice's bound") for part in parts))
    packed = _packed(item)
    return packed.astype(np.int64) if packed is not item and not packed.size else packed
