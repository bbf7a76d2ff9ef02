"""The kernel for a launch, in its device's language."""

from collections.abc import Mapping

from raster.codegen import numba
from raster.codegen.gpu import launch as gpu
from raster.codegen.kernel import Kernel
from raster.plan.facts import Target
from raster.plan.launches import Launch
from raster.plan.nodes import Storage


def generate(launch: Launch, arena: Mapping[Storage, int], target: Target) -> Kernel:
    return (numba.generate if target.kind == "cpu" else gpu.generate)(launch, arena, target)
