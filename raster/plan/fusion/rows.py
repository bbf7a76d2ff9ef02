"""Row chains: folds whose results are spread back over their rows join the node that uses them last.

A softmax is a maximum, a sum and a map, each along the same rows. As one node it reads each row once.
"""

from collections import defaultdict
from collections.abc import Sequence, Set
from math import prod

from raster.ir.dtypes import FLOAT32, is_float
from raster.ir.geometry import dense_strides
from raster.plan.axes import Remap, reordered
from raster.plan.compose import Box, Split, locate, split_to_fit
from raster.plan.exprs import addressing, apply, cast, constant, varying_axes, where
from raster.plan.facts import Target
from raster.plan.folds.rows import resident
from raster.plan.fusion.fuse import is_allowed
from raster.plan.nests import general as nests
from raster.plan.nodes import Access, Apply, Expr, Fold, Load, Mode, Node, Storage, rewriter
from raster.plan.overlap import colliding_axes, footprint, meet, stores_collide
from raster.plan.products.recognise import as_product
from raster.plan.rewriting import joined_origins, with_replaced
from raster.plan.simplify import simplified

_HORIZON = 32  # nodes from the first of a chain to its last, which keeps planning linear
_EXTREME = 2.0**64  # a divisor beyond it, or its inverse, is scaled so that its reciprocal stays in range


def in_row_chains(nodes: Sequence[Node], count: int, target: Target, kept: Set[Storage]) -> list[Node]:
    """Simplified nodes that run `count` times, chained through any scratch that need not be `kept`."""
    if not any(node.folds for node in nodes):
        return list(nodes)
    chains = _Chains(nodes, count, target, kept)
    for position in reversed(range(len(nodes))):
        chains.chain_back_from(position)
    return [_with_reciprocals(node) if node.mode is Mode.ROWS else node for node in chains.nodes.values()]


class _Chains:
    def __init__(self, nodes: Sequence[Node], count: int, target: Target, kept: Set[Storage]) -> None:
        self.nodes, self.count, self.target = dict(enumerate(nodes)), count, target
        self.kept = kept
        self.readers: dict[Storage, set[int]] = defaultdict(set)
        self.writers: dict[Storage, set[int]] = defaultdict(set)
        for position, node in self.nodes.items():
            for store in node.stores:
                self.writers[store.storage].add(position)
            for read in node.reads:
                self.readers[read.storage].add(position)

    def chain_back_from(self, end: int) -> None:
        """Going back from a node, take in each writer whose values only the chain reads."""
        chain = self.nodes.get(end)
        if chain is None or chain.mode is not Mode.DISTINCT:
            return
        if all(read.storage.argument is not None for read in chain.reads) or _is_matrix_product(chain):
            return
        if chain.store.storage.image:  # only a map can leave each texel to one thread
            return
        members, passed = {end}, list[Node]()
        for position in reversed(range(max(end - _HORIZON, 0), end)):
            writer = self.nodes.get(position)
            if writer is None:
                continue
            longer = _joined(writer, chain) if self._may_join(position, writer, members, passed) else None
            if longer is None or not self._has_a_kernel(longer):
                passed.append(writer)
                continue
            chain = longer
            members.add(position)
            if writer.folds:  # a map is taken only on the way to a fold
                self._replace(members, end, chain)

    def _may_join(self, position: int, writer: Node, members: set[int], passed: Sequence[Node]) -> bool:
        """`passed` are the nodes between the writer and the chain's end that stay outside the chain."""
        storage = writer.store.storage
        if storage.argument is not None or storage in self.kept or self.writers[storage] != {position}:
            return False
        if not (self.readers[storage] and self.readers[storage] <= members):
            return False
        if writer.mode is not Mode.DISTINCT or writer.guard or writer.store.lookups:
            return False
        sources = [footprint(read, writer.sizes) for read in writer.reads]
        changed = (footprint(store, node.sizes) for node in passed for store in node.stores)
        if any(meet(change, source, self.count) for change in changed for source in sources):
            return False
        if writer.folds:
            return not _is_matrix_product(writer)
        earlier = (self.nodes.get(at) for read in writer.reads for at in self.writers[read.storage])
        return any(node and node.folds for node in earlier)

    def _has_a_kernel(self, chain: Node) -> bool:
        if not is_allowed(chain, self.count):
            return False
        schedules = nests.candidates if self.target.kind == "cpu" else resident
        return chain.mode is not Mode.ROWS or any(schedules(chain, self.target))

    def _replace(self, members: set[int], end: int, chain: Node) -> None:
        for position in members - {end}:
            self.nodes.pop(position, None)
        self.nodes[end] = chain
        for read in chain.reads:
            self.readers[read.storage].add(end)


def _is_matrix_product(node: Node) -> bool:
    """Those have better kernels of their own."""
    product = as_product(node)
    return product is not None and min(product.m.size, product.n.size) > 1


def _loads(writer: Node, reader: Node) -> list[Load]:
    return [e for e in reader.exprs if isinstance(e, Load) and e.access.storage is writer.store.storage]


def _joined(writer: Node, reader: Node) -> Node | None:
    """The reader computing the writer's value, if it reads one for each row and needs no address from it."""
    loads = _loads(writer, reader)
    if len(loads) != 1 or loads[0] in addressing(reader):
        return None
    read = loads[0].access
    along = [axis for axis, stride in enumerate(read.strides) if not stride]
    rows = [size if stride else 1 for size, stride in zip(reader.sizes, read.strides, strict=True)]
    if read.lookups or read.step != writer.store.step or not along:
        return None
    if prod(rows) != prod(writer.outer) or colliding_axes(read, rows):
        return None
    if writer.folds:
        if prod(reader.sizes[axis] for axis in along) != writer.fold_steps:
            return None
        if reader.folded and along != list(range(len(reader.outer), len(reader.sizes))):
            return None
        across = [axis for axis in range(len(rows)) if axis not in along]
        reader = reordered(reader, across + along, folded=len(along), mode=Mode.ROWS)
    return _substituted(writer, reader)


def _substituted(writer: Node, reader: Node) -> Node | None:
    if stores_collide(writer):
        return None
    offset, strides = _numbered(writer.store, writer, writer.fold_steps)
    box = Box(offset, tuple(zip(writer.sizes, strides, strict=True)))

    def located(node: Node) -> list[Remap | Split | None]:
        offset, strides = _numbered(_loads(writer, node)[0].access, node, writer.fold_steps)
        return [locate(offset, list(zip(node.sizes, strides, strict=True)), box)]

    fitted = split_to_fit(reader, located)
    if fitted is None:
        return None
    (remap,), (load,) = located(fitted), _loads(writer, fitted)
    assert isinstance(remap, Remap)
    value = remap.expr(writer.value)
    return simplified(with_replaced(fitted, load, value, origins=joined_origins(writer, reader)))


def _numbered(access: Access, node: Node, steps: int) -> tuple[int, tuple[int, ...]]:
    """An offset and strides that number the `steps` terms behind each element that the access touches."""
    if steps == 1:
        return access.offset, access.strides
    rank = len(node.outer)
    outer = [stride * steps for stride in access.strides[:rank]]
    return access.offset * steps, (*outer, *dense_strides(node.sizes[rank:]))


def _with_reciprocals(chain: Node) -> Node:
    """Divide once for each row, where the quotients are rounded to 16 bits and so lose nothing by it."""
    outside_folds = rewriter(lambda expr: expr.start if isinstance(expr, Fold) else expr)

    def varies(expr: Expr) -> bool:
        return any(axis >= len(chain.outer) for axis in varying_axes([outside_folds(expr)]))

    def change(expr: Expr) -> Expr:
        if not (isinstance(expr, Apply) and is_float(expr.dtype) and expr.dtype.itemsize == 2):
            return expr
        quotient = expr.args[0] if expr.op == "cast" else expr
        if not (isinstance(quotient, Apply) and quotient.op == "divide"):
            return expr
        if quotient.dtype not in (expr.dtype, FLOAT32) or list(map(varies, quotient.args)) != [True, False]:
            return expr
        return cast(_times_reciprocal(*(cast(arg, FLOAT32) for arg in quotient.args)), expr.dtype)

    return chain.rewritten(change)


def _times_reciprocal(dividend: Expr, divisor: Expr) -> Expr:
    small, one, large = (constant(x, FLOAT32) for x in (1 / _EXTREME, 1, _EXTREME))
    size = apply("abs", divisor)
    scale = where(apply("less", size, small), large, where(apply("less", large, size), small, one))
    reciprocal = apply("divide", one, apply("multiply", divisor, scale))
    return apply("multiply", apply("multiply", dividend, reciprocal), scale)
