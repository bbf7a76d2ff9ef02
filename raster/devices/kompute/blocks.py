"""kp tensors under made-up addresses: a tensor's number in the high word, and a byte of it in the low."""

import itertools
import threading
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

from raster.codegen.gpu.memory import NAME_SHIFT
from raster.errors import RasterValueError

_numbers = itertools.count(1)
_by_number: WeakValueDictionary[int, "Block"] = WeakValueDictionary()
_by_tensor: WeakKeyDictionary[Any, "Block"] = WeakKeyDictionary()
_lock = threading.Lock()


class Block:
    """What raster knows of a tensor. It lives as long as the tensor, and does not keep that alive."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = ref(tensor)
        self.number = next(_numbers)
        self.address = self.number << NAME_SHIFT
        self.device: str | None = None  # a tensor cannot tell its manager, so this is where it was first used


def block_of(tensor: Any) -> Block:
    with _lock:
        if tensor not in _by_tensor:
            block = _by_tensor[tensor] = Block(tensor)
            _by_number[block.number] = block
        return _by_tensor[tensor]


def tensor_at(address: int, device: str) -> Any:
    block = _by_number.get(address >> NAME_SHIFT)
    tensor = block and block.tensor()
    if block is None or tensor is None or block.device not in (None, device):
        raise RasterValueError(f"{address:#x} is not memory of device {device}")
    block.device = device
    return tensor


def is_alive(number: int) -> bool:
    return number in _by_number
