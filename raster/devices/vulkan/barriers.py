"""The memory barriers that command buffers use."""

from raster.devices.vulkan.api import Struct, lib, new

_COMPUTE = lib.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
_TRANSFER = lib.VK_PIPELINE_STAGE_TRANSFER_BIT
_WRITES = lib.VK_ACCESS_SHADER_WRITE_BIT | lib.VK_ACCESS_TRANSFER_WRITE_BIT
_READS = lib.VK_ACCESS_SHADER_READ_BIT | lib.VK_ACCESS_TRANSFER_READ_BIT


class Barrier:
    """An argument for vkCmdPipelineBarrier2. Each side is (stages, accesses)."""

    def __init__(self, before: tuple[int, int], after: tuple[int, int]) -> None:
        self._memory = new(
            "MemoryBarrier2",
            srcStageMask=before[0],
            srcAccessMask=before[1],
            dstStageMask=after[0],
            dstAccessMask=after[1],
        )
        self.info: Struct = new("DependencyInfo", memoryBarrierCount=1, pMemoryBarriers=self._memory)


BETWEEN_COMMANDS = Barrier((_COMPUTE | _TRANSFER, _WRITES), (_COMPUTE | _TRANSFER, _READS | _WRITES))
BETWEEN_KERNELS = Barrier(
    (_COMPUTE, lib.VK_ACCESS_SHADER_WRITE_BIT),
    (_COMPUTE, lib.VK_ACCESS_SHADER_READ_BIT | lib.VK_ACCESS_SHADER_WRITE_BIT),
)
AFTER_TABLES = Barrier(
    (_TRANSFER, lib.VK_ACCESS_TRANSFER_WRITE_BIT), (_COMPUTE, lib.VK_ACCESS_SHADER_READ_BIT)
)
BEFORE_HOST = Barrier(
    (_COMPUTE | _TRANSFER, _WRITES),
    (lib.VK_PIPELINE_STAGE_HOST_BIT, lib.VK_ACCESS_HOST_READ_BIT | lib.VK_ACCESS_HOST_WRITE_BIT),
)
