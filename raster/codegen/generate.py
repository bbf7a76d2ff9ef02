"""The kernel for a launch, in its device's language."""

from collections.abc import Mapping

from raster.codegen import numba
from raster.codegen.gpu import launch as gpu
from raster.codegen.kernel import Kernel, storage_word
from raster.plan.facts import Target
from raster.plan.launches import Launch
from raster.plan.nodes import Storage
from raster.plan.products.cublas import Cublas


def generate(launch: Launch, arena: Mapping[Storage, int], target: Target) -> Kernel:
    if isinstance(call := launch.pieces[0].schedule, Cublas):
        addresses = tuple(storage_word(x.storage, arena, x.offset, x.step) for x in call.accesses)
        return Kernel("", addresses, groups=1, library_call=call)
    return (numba.generate if target.kind == "cpu" else gpu.generate)(launch, arena, target)
