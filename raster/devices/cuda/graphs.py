"""A stretch of launches, with their arguments in one block: launched in turn, or as a graph.

Chained iterators make the driver's calls, so no Python runs for each launch.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from ctypes import CFUNCTYPE, c_int, c_uint64, c_void_p, cast
from itertools import compress, repeat, starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from raster.codegen.kernel import MAP_WORDS, Kernel
from raster.devices.cuda import driver
from raster.devices.cuda.handles import Function, Handles
from raster.devices.cuda.tensor_maps import encoder
from raster.devices.stages import Stage, dispatches
from raster.devices.words import Words

_GEOMETRY = [("grid", "u4", 3), ("threads", "u4", 3), ("shared_bytes", "u4")]
# CUlaunchConfig and CUDA_KERNEL_NODE_PARAMS
_CONFIG = np.dtype([*_GEOMETRY, ("stream", "u8"), ("attributes", "u8", 2)], align=True)
_NODE = np.dtype([("function", "u8"), *_GEOMETRY, ("parameters", "u8"), ("unused", "u8", 3)], align=True)


class Stretch:
    """What is the same in every call."""

    def __init__(
        self,
        stages: Sequence[Stage],
        function_of: Callable[[Kernel], Function],
        context: c_void_p,
        owner: Handles,
    ) -> None:
        self.context, self.owner = context, owner
        kernels = dispatches(stages)
        distinct = {id(kernel): kernel for kernel in kernels}
        functions = {key: function_of(kernel) for key, kernel in distinct.items()}
        self.functions = set(functions.values())
        self.handles = [functions[id(kernel)].handle.value for kernel in kernels]
        self.geometry = np.array([(k.groups, k.threads, k.dynamic_shared_bytes) for k in kernels], np.uint32)
        self.words = Words(stages)
        encoders = {key: [encoder(each, context) for each in k.tensor_maps] for key, k in distinct.items()}
        self.encoders = [encode for kernel in kernels for encode in encoders[id(kernel)]]
        self.map_addresses = Words(stages, lambda kernel: [each.address for each in kernel.tensor_maps])
        self.map_places = np.flatnonzero(self.words.slots < 0)

    def described(self, layout: np.dtype[Any]) -> NDArray[Any]:
        records = np.zeros(len(self.handles), layout)
        records["grid"] = records["threads"] = 1
        records["grid"][:, 0], records["threads"][:, 0], records["shared_bytes"] = self.geometry.T
        return records


class Launches:
    """A stretch with one call's arguments. One thread uses it at a time, with the context current."""

    def __init__(self, stretch: Stretch) -> None:
        self._stretch = stretch
        self._slots: list[int] = []
        self._words = np.zeros(len(stretch.words.slots), np.uint64)
        self._pointers = self._words.ctypes.data + 8 * stretch.words.starts  # to each kernel's one parameter
        self._maps = np.zeros((len(stretch.encoders), MAP_WORDS), np.uint64)
        self._mapped = np.zeros(len(stretch.encoders), np.uint64)
        self.graph: c_void_p | None = None

    def set(self, slots: list[int]) -> None:
        """Only while there is no graph."""
        self._words[:] = self._values(slots)

    def launch(self, slots: list[int], stream: int) -> None:
        self.set(slots)
        configs = self._stretch.described(_CONFIG)
        configs["stream"] = stream
        calls = _addresses(configs), self._stretch.handles, _addresses(self._pointers), repeat(0)
        _call_all("cuLaunchKernelEx", 4, zip(*calls, strict=False))

    def record(self) -> None:
        """A graph with the latest arguments. Its template stays, since only that can name its nodes."""
        self._nodes = self._stretch.described(_NODE)
        self._nodes["function"], self._nodes["parameters"] = self._stretch.handles, _addresses(self._pointers)
        handles = np.zeros(len(self._nodes), np.uint64)
        places, counts = _addresses(handles), [0] + [1] * (len(handles) - 1)
        owner = self._stretch.owner
        owner.destroy_dropped()
        with driver.relaxed():
            self._template = template = owner.own(
                driver.query("cuGraphCreate", c_void_p, 0), "cuGraphDestroy"
            )
            each = places, repeat(template.value), [0, *places], counts, _addresses(self._nodes)
            _call_all("cuGraphAddKernelNode_v2", 5, zip(*each, strict=False))
            made = driver.query("cuGraphInstantiateWithFlags", c_void_p, template, c_uint64(0))
        graph = owner.own(made, "cuGraphExecDestroy")
        self._updates = list(zip(repeat(graph.value), handles.tolist(), _addresses(self._nodes)))
        self.graph = graph

    def replay(self, slots: list[int], stream: int) -> None:
        """The driver copies new arguments, so a replay that is still running keeps its own."""
        if slots != self._slots:
            words = self._values(slots)
            changed = np.logical_or.reduceat(words != self._words, self._stretch.words.starts)
            self._words[:] = words
            _call_all("cuGraphExecKernelNodeSetParams_v2", 3, compress(self._updates, changed.tolist()))
        driver.call("cuGraphLaunch", self.graph, c_void_p(stream))

    def _values(self, slots: list[int]) -> NDArray[np.uint64]:
        stretch, self._slots = self._stretch, slots.copy()
        words = stretch.words.values(slots)
        if stretch.encoders:
            addresses = stretch.map_addresses.values(slots)
            for i in np.flatnonzero(addresses != self._mapped).tolist():
                self._maps[i] = stretch.encoders[i](int(addresses[i]))
            self._mapped, words[stretch.map_places] = addresses, self._maps.ravel()
        return words


def _addresses(records: NDArray[Any]) -> range:
    start = records.ctypes.data
    return range(start, start + records.nbytes, records.itemsize)


def _call_all(name: str, arity: int, calls: Iterable[Sequence[Any]]) -> None:
    """Up to the first that fails. Every argument is 64 bits wide."""
    function = cast(getattr(driver.library(), name), CFUNCTYPE(c_int, *[c_void_p] * arity))
    failures: Iterator[int] = filter(None, starmap(function, calls))
    driver.check(next(failures, 0), name)
