"""From commands to nodes."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from raster.ir.command_base import Source, kind_of
from raster.ir.commands import Binary, Command, Conv2d, MatMul, Region, Select, Unary
from raster.ir.dtypes import BOOL, INT64, UINT64, DType, Scalar, fold_dtype, is_float, promote
from raster.ir.ops import OPS, signature
from raster.ir.program import Program
from raster.ir.views import Buffer, Iota, View
from raster.plan.axes import picking
from raster.plan.exprs import apply, cast, constant, identity, varying_axes, where
from raster.plan.facts import Placement
from raster.plan.lowering.convolution import convolution
from raster.plan.lowering.layouts import without_layouts
from raster.plan.nodes import Access, Argument, Expr, Fold, Index, Load, Lookup, Node, Storage
from raster.plan.overlap import racing_reads
from raster.plan.scratch import spill, temporary, without_fold_axes

_CHEAP = 8  # instructions


class Bindings:
    """The storage behind each of a program's buffers in one call."""

    def __init__(
        self, program: Program, placements: Sequence[Placement] | None, constants: Collection[str]
    ) -> None:
        placements = placements or [Placement()] * len(program.arguments)
        self.placements = {b.name: p for b, p in zip(program.arguments, placements, strict=True)}
        self.storages = {b.name: Storage(b.name, b.dtype, 0, b.count) for b in program.buffers if b.scratch}
        for number, buffer in enumerate(program.arguments):
            self.storages[buffer.name] = _argument(
                buffer, number, placements[number], buffer.name in constants
            )


def _argument(buffer: Buffer, number: int, placement: Placement, is_constant: bool) -> Storage:
    low, high = 0, buffer.count
    if placement.layout:
        low = sum((size - 1) * stride for size, stride in placement.layout if stride < 0)
        high = sum((size - 1) * stride for size, stride in placement.layout if stride > 0) + 1
    misalignment, group, origin = placement.misalignment, placement.group, placement.origin
    return Storage(
        buffer.name, buffer.dtype, low, high, number, misalignment, group, origin, constant=is_constant
    )


class Lowering:
    """Lowers the views of one command, which runs `count` times."""

    def __init__(self, bindings: Bindings, place: str, origin: str | None, count: int) -> None:
        self.bindings, self.count = bindings, count
        self.label = f"{place} at {origin}" if origin else place
        self._preparations: list[Node] = []
        self._indices: dict[tuple[int, tuple[int, ...]], Expr] = {}

    def command(self, command: Command) -> list[Node]:
        sizes = command.dst.size
        if 0 in sizes:
            return []
        store = self._access(command.dst, sizes)
        if isinstance(command, MatMul):
            node = self._product(command, store)
        elif isinstance(command, Conv2d):
            node = self._convolution(command, store)
        else:
            node = Node(sizes, store, self._elementwise(command))
        value = node.value if command.accumulate else cast(node.value, store.storage.dtype)
        name = command.op if isinstance(command, (Unary, Binary)) else type(command).__name__
        origins = (f"{name} ({self.label})",)
        node = Node(
            node.sizes, node.store, value, node.folded, accumulate=command.accumulate, origins=origins
        )
        return self._preparations + _reading_first(without_layouts(node, self.count), self.count)

    def limit(self, view: View) -> tuple[list[Node], Access]:
        """Nodes that keep a loop's limit as an int64, since the loop may overwrite it; and where."""
        value = self._source(view, view.size)
        if value.dtype == UINT64:
            value = apply("minimum", value, constant(2**63 - 1, UINT64))
        store = temporary("limit", INT64, ())
        node = Node((), store, picking(()).expr(cast(value, INT64)), origins=(f"limit ({self.label})",))
        return [*self._preparations, without_layouts(node, 1)], store

    def _elementwise(self, command: Command) -> Expr:
        sizes, dst = command.dst.size, command.dst.buffer.dtype
        # An integer divisor or exponent is worth a kernel of its own. Other scalars are arguments.
        costly = isinstance(command, Binary) and OPS[command.op].cost > _CHEAP

        def converted(source: Source, dtype: DType) -> Expr:
            if isinstance(source, Scalar):
                return constant(source, dtype, literal=source == 0 or (costly and not is_float(dtype)))
            return cast(self._source(source, sizes), dtype)

        if isinstance(command, Region):
            if isinstance(command.src, Scalar):
                return converted(command.src, promote(dst, command.src) if command.accumulate else dst)
            return self._source(command.src, sizes)
        kinds = tuple(map(kind_of, command.sources))
        if isinstance(command, Select):
            only_scalars = isinstance(command.a, Scalar) and isinstance(command.b, Scalar)
            dtype = promote(*kinds[1:], dst) if only_scalars else promote(*kinds[1:])
            a, b = converted(command.a, dtype), converted(command.b, dtype)
            return where(converted(command.condition, BOOL), a, b)
        assert isinstance(command, Unary | Binary)
        dtype, _ = signature(command.op, kinds, dst)
        return apply(command.op, *(converted(source, dtype) for source in command.sources))

    def _product(self, command: MatMul, store: Access) -> Node:
        """The axes are the destination's, then k."""
        *batch, m, n = command.dst.size
        k, rank = command.a.size[-1], len(command.dst.size)
        dtype = fold_dtype(store.storage.dtype, *map(kind_of, command.sources))
        with_k = picking([*range(rank), None])

        value: Expr = constant(0, dtype)
        if k:
            a = picking([*range(rank - 1), None, rank - 1]).expr(self._source(command.a, (*batch, m, k)))
            b = picking([*range(rank - 2), None, rank - 1, rank - 2]).expr(
                self._source(command.b, (*batch, k, n))
            )
            value = Fold("add", identity("add", dtype), apply("multiply", cast(a, dtype), cast(b, dtype)))
        if isinstance(command.bias, Scalar):
            value = apply("add", value, constant(command.bias, dtype, literal=False))
        elif command.bias is not None:
            value = apply(
                "add", value, cast(with_k.expr(self._source(command.bias, command.dst.size)), dtype)
            )
        store = with_k.access(store).rebuilt(with_k.expr)
        node = Node((*command.dst.size, k), store, value, folded=1)
        return node if k else without_fold_axes(node, value)

    def _convolution(self, command: Conv2d, store: Access) -> Node:
        dtype = fold_dtype(store.storage.dtype, *map(kind_of, command.sources))
        bias: Expr | None = None
        if isinstance(command.bias, Scalar):
            bias = constant(command.bias, dtype, literal=False)
        elif command.bias is not None:
            bias = cast(self._source(command.bias, command.weight.size[:1]), dtype)
        weight = cast(self._source(command.weight, command.weight.size), dtype)
        return convolution(command, store, self._image(command.x), weight, bias)

    def _image(self, source: View | Iota) -> Expr:
        """As a load that is affine along rows and columns, so that a window can sweep over it."""
        value = self._source(source, source.size)
        if 0 in source.size or (isinstance(value, Load) and varying_axes(value.children).isdisjoint((2, 3))):
            return value
        held = temporary("image", value.dtype, source.size)
        copy = Node(source.size, held, value, origins=(f"Conv2d ({self.label})",))
        self._preparations.append(without_layouts(copy, self.count))
        return Load(held)

    def _source(self, source: View | Iota, sizes: Sequence[int]) -> Expr:
        if isinstance(source, Iota):
            return Index(source.offset, _broadcast(source, sizes), self._step(source))
        access = self._access(source, sizes)
        placement = self.bindings.placements.get(source.buffer.name)
        if not (placement and placement.by_value):
            return Load(access)
        if not access.lookups:
            return Argument(access.storage)
        # A lookup needs memory to look in.
        held = temporary(source.buffer.name, source.buffer.dtype, ())
        self._preparations.append(Node((), held, Argument(access.storage)))
        return Load(access._replace(storage=held.storage))

    def _access(self, view: View, sizes: Sequence[int]) -> Access:
        name = view.buffer.name
        lookups = []
        for lookup in view.lookups:
            fault = None
            if lookup.bounds == "raise":
                indexing = f"buffer {lookup.indices.buffer.name!r} indexes buffer {name!r}"
                fault = f"{self.label}: {indexing} along an extent of {lookup.extent}"
            # Nested lookups may share their views, which would otherwise be lowered once for each path.
            key = (id(lookup.indices), tuple(sizes))
            index = self._indices[key] = self._indices.get(key) or self._source(lookup.indices, sizes)
            lookups.append(Lookup(index, lookup.stride, lookup.extent, fault, None, lookup.unique))
        placement = self.bindings.placements.get(name)
        layout = placement.layout if placement else None
        strides = _broadcast(view, sizes)
        return Access(
            self.bindings.storages[name], view.offset, strides, self._step(view), tuple(lookups), layout
        )

    def _step(self, view: View | Iota) -> int:
        return view.step if self.count > 1 else 0


def _broadcast(view: View | Iota, sizes: Sequence[int]) -> tuple[int, ...]:
    strides = [stride if size > 1 else 0 for size, stride in zip(view.size, view.strides, strict=True)]
    if len(strides) == len(sizes):
        return tuple(strides)
    return (*[0] * (len(sizes) - len(strides)), *strides[max(len(strides) - len(sizes), 0) :])


def _reading_first(node: Node, count: int) -> list[Node]:
    """Rule 1: whatever the node's own stores could change is read into scratch beforehand.

    Fusion takes back each of these copies that was not needed.
    """
    if not racing_reads(node, count):
        return [node]
    before, lookups = [], []
    for lookup in node.store.lookups:
        writer, index = spill(node, lookup.index, "indices")
        before.append(writer)
        lookups.append(lookup._replace(index=index))
    writer, value = spill(node, node.value, "sources", folds=True)
    store = node.store._replace(lookups=tuple(lookups))
    return [*before, writer, without_fold_axes(replace(node, store=store), value)]
