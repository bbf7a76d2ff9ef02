"""Only the driver knows how a tensor map holds its address, so it makes them for each call's arrays."""

from collections.abc import Callable, Sequence
from ctypes import addressof, c_uint32, c_uint64, c_void_p
from functools import lru_cache

from raster.codegen.kernel import MAP_WORDS, TensorMap
from raster.devices.base import Launcher
from raster.devices.cuda import driver

# CUtensorMapDataType, -Interleave, -Swizzle, -L2promotion and -FloatOOBfill
_UINT16, _NOT_INTERLEAVED, _SWIZZLE_128, _PROMOTE_128, _FILL_ZEROS = 1, 0, 3, 2, 0
_ADDRESSES = 64  # remembered for each map


def with_tensor_maps(run: Launcher, maps: Sequence[TensorMap], context: c_void_p) -> Launcher:
    encoders = [(tensor_map.address, encoder(tensor_map, context)) for tensor_map in maps]

    def launch(slots: list[int], stream: int) -> None:
        extended = slots.copy()
        for address, encode in encoders:
            extended += encode(address.value(slots))
        run(extended, stream)

    return launch


def encoder(tensor_map: TensorMap, context: c_void_p) -> Callable[[int], list[int]]:
    _, sizes, strides, box = tensor_map
    rank = len(sizes)
    shape = (c_uint64 * rank)(*sizes), (c_uint64 * rank)(*strides), (c_uint32 * rank)(*box)
    options = (c_uint32 * rank)(*[1] * rank), _NOT_INTERLEAVED, _SWIZZLE_128, _PROMOTE_128, _FILL_ZEROS

    @lru_cache(_ADDRESSES)
    def encode(address: int) -> list[int]:
        room = (c_uint64 * (2 * MAP_WORDS))()
        first = -addressof(room) // 8 % MAP_WORDS  # a map is aligned to its size
        place = c_void_p(addressof(room) + 8 * first)
        with driver.current(context):
            driver.call("cuTensorMapEncodeTiled", place, _UINT16, rank, c_void_p(address), *shape, *options)
        return room[first : first + MAP_WORDS]

    return encode
