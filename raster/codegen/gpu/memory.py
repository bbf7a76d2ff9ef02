"""The functions by which a kernel reaches memory: through addresses, bound buffers or images."""

from collections.abc import Sequence

from raster.codegen.gpu.text import defines
from raster.codegen.kernel import FAULTS, ZERO, Span, Word
from raster.codegen.sources import kernel_file
from raster.plan.facts import DESCRIPTOR_SHIFT, Target
from raster.plan.nodes import Node

NAME_SHIFT = 32  # where buffers are bound, an address names one by its bits from here up


def memory_code(target: Target, nodes: Sequence[Node], spans: Sequence[Span]) -> str:
    if target.kind == "cuda":
        return kernel_file("cuda_kernels/memory.cuh")
    code = kernel_file("vk_kernels/memory.glsl")
    if "bindings" in target.features:
        count = len(bindings(spans))
        each = " ".join(f"MACRO({number})" for number in range(count))
        constants = {"BINDINGS": count, "EACH_BINDING(MACRO)": each}
        return code + defines(constants) + kernel_file("vk_kernels/bindings.glsl")
    code += kernel_file("vk_kernels/addresses.glsl")
    if any(access.storage.image for node in nodes for access in node.accesses):
        code += defines({"DESCRIPTOR_SHIFT": DESCRIPTOR_SHIFT}) + kernel_file("vk_kernels/images.glsl")
    return code


def bindings(spans: Sequence[Span]) -> list[Word]:
    """An address in each buffer that a kernel with these reads and writes needs bound, in order."""
    starts = (Word(slot, low >> NAME_SHIFT << NAME_SHIFT if slot == ZERO else 0) for slot, low, _ in spans)
    return [Word(FAULTS), *dict.fromkeys(starts)]
