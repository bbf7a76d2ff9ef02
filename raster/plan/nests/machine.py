"""What the planner assumes of a processor, and how many threads some work is worth."""

from math import prod

from raster.ir.ops import OPS
from raster.plan.facts import Target
from raster.plan.nodes import Apply, Node

WIDE_VECTORS = "avx512"  # a feature of a Target with 32 registers of 64 bytes
VECTOR_BYTES = 32  # LLVM splits a vector that the processor's registers cannot hold
LINE_BYTES, PAGE_BYTES = 64, 4096  # a core also fetches the lines beside its own, within a page
LONG_RUN_BYTES = 1024  # from here on, the order of the runs does not matter
STREAMS = 8  # that a processor's prefetcher follows at once
_WORK_A_THREAD = 1 << 17  # calling in a thread takes about as long as moving this many bytes


def register_bytes(target: Target) -> int:
    return 64 if WIDE_VECTORS in target.features else 32


def cost_of(node: Node) -> int:
    return sum(OPS[e.op].cost for e in node.exprs if isinstance(e, Apply) and e.op in OPS)


def work_of(node: Node) -> int:
    moved = sum(access.storage.dtype.itemsize for access in (*node.stores, *node.sources))
    return prod(node.sizes) * (moved + cost_of(node) // 2)


def threads_for(work: int, target: Target) -> int:
    return max(1, min(target.processors, work // _WORK_A_THREAD))
