"""A tensor while its graph is traced."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

import raster as rs
from raster.ir.checks import Shape
from raster.ir.dtypes import DType

if TYPE_CHECKING:
    from raster.onnx.graph import Node

_serials = count()


@dataclass(frozen=True)
class Source:
    """How a value was computed, so that it can be worked out on the spot if it decides a shape."""

    node: Node
    inputs: Sequence[Value | None]
    position: int


class Value:
    """It is `constant`, or else it is the graph's input of this `name`, or else it has a `source`."""

    def __init__(self, array: Any, source: Source | None = None, name: str | None = None) -> None:
        is_constant = isinstance(array, np.ndarray | np.generic)
        self.constant = np.asarray(array) if is_constant else None
        self._traced = None if is_constant else array
        self.source, self.name, self.serial = source, name, next(_serials)
        self.shape: Shape = array.shape
        self.dtype: DType = array.dtype
        self.size = prod(self.shape)

    def traced(self) -> Any:
        if self._traced is None:
            assert self.constant is not None
            # One element goes into the kernel as a number. More are read from a constant buffer.
            array = self.constant.reshape(()) if self.size == 1 else self.constant
            self._traced = rs.reshape(array, self.shape)
        return self._traced

    def as_it_is(self) -> Any:
        return self._traced if self.constant is None else self.constant
