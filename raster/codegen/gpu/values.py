"""Expressions, evaluated for each lane of one item."""

from collections.abc import Iterable

from raster.codegen import scalars
from raster.codegen.gpu import accesses, straddling
from raster.codegen.gpu.accesses import Pending, Place
from raster.codegen.gpu.bits import Bits
from raster.codegen.gpu.points import Points, RunPoints
from raster.codegen.gpu.text import Affine, Body, variable
from raster.codegen.kernel import FAULTS, ZERO, Word, fault_site
from raster.ir.dtypes import BOOL, SIGNED, is_float, widen
from raster.plan.exprs import varying_axes
from raster.plan.lanes import suits_windows
from raster.plan.nodes import Access, Apply, Argument, Const, Expr, Index, Load, Lookup, walk

_ALREADY_NARROW = ("cast", "where", "minimum", "maximum")


class Values:
    """Lanes share whatever comes out as the same text, so an index that they share is loaded once."""

    def __init__(
        self, body: Body, points: Points, roots: Iterable[Expr], store: Access | None = None
    ) -> None:
        self.body, self.points = body, points
        self.exprs = walk(roots)
        self.known: dict[tuple[Expr, int], str] = {}
        self.loaded: dict[Load, list[Pending]] = {}
        # A lane that overhangs its run may load anything, unless an address is made from it.
        holders = [expr.access for expr in self.exprs if isinstance(expr, Load)] + ([store] if store else [])
        self._indices = set(walk(child for access in holders for child in access.children))

    def start_loads(self, skipped: Iterable[Expr] = ()) -> None:
        if isinstance(self.points, RunPoints) and self.points.run.most_rows:
            skipped = {*skipped, *self._indices}  # each is loaded as it is needed, perhaps once for a row
        for expr in self.exprs:
            if isinstance(expr, Load) and expr not in skipped:
                self._pending(expr)

    def supply(self, load: Load, lanes: Iterable[Bits]) -> None:
        """Take these elements, which the kernel has by other means, for the load."""
        self.loaded[load] = list(map(accesses.at_hand, lanes))

    def value(self, expr: Expr, lane: int) -> str:
        if (expr, lane) not in self.known:
            text = self._computed(expr, lane)
            if isinstance(expr, Apply) and expr.op not in _ALREADY_NARROW:
                text = scalars.narrow(expr.dtype, text)
            self.known[expr, lane] = self.body.let(scalars.register(expr.dtype), text)
        return self.known[expr, lane]

    def bits(self, expr: Expr, lane: int) -> Bits:
        """As stored. What is only moved or chosen is never decoded, so every bit survives."""
        body, width = self.body, expr.dtype.itemsize
        if isinstance(expr, Load):
            return self._pending(expr)[lane]()
        if isinstance(expr, Const):
            whole = f"u64({expr.bits:#x}ul)" if expr.literal else body.row.word(Word(ZERO, expr.bits), expr)
        elif isinstance(expr, Argument):
            whole = f"({body.row.by_value(expr.storage)} & u64({(1 << 8 * width) - 1:#x}ul))"
        elif isinstance(expr, Apply) and expr.op == "where":
            a, b = (self.bits(arg, lane).text(width) for arg in expr.args[1:])
            whole = f"({self.value(expr.args[0], lane)} ? {a} : {b})"
        else:
            whole = scalars.encode(expr.dtype, self._unrounded(expr, lane))
        if width < 8:
            return Bits(body.let("u32", f"u32({whole})"))
        return Bits.of_u64(body.let("u64", whole))

    def _unrounded(self, expr: Expr, lane: int) -> str:
        """The value before it is narrowed to its dtype, which encoding does anyway."""
        if not isinstance(expr, Apply):
            return self.value(expr, lane)
        if expr.op == "cast" and expr.args[0].dtype == widen(expr.dtype) != expr.dtype != BOOL:
            return self.value(expr.args[0], lane)
        if expr.op in ("minimum", "maximum") and is_float(expr.dtype):
            # Rounding keeps the order of values, so a clamp may come before it.
            args = [self.known.get((arg, lane)) or self._unrounded(arg, lane) for arg in expr.args]
            return self.body.let(scalars.register(expr.dtype), scalars.apply(expr.op, expr.dtype, args))
        return self.body.let(scalars.register(expr.dtype), self._computed(expr, lane))

    def _computed(self, expr: Expr, lane: int) -> str:
        if isinstance(expr, Const) and expr.literal:
            return scalars.operand(expr.dtype, expr.bits)
        if isinstance(expr, Index):
            return self._index(expr, lane)
        if not isinstance(expr, Apply):
            width = expr.dtype.itemsize
            bits = self.body.let("u64" if width == 8 else "u32", self.bits(expr, lane).text(width))
            return scalars.decode(expr.dtype, bits)
        args = []
        for arg in expr.args:  # a comprehension would take one more frame at each level of a long chain
            args.append(self.value(arg, lane))
        if expr.op == "where":
            return "({} ? {} : {})".format(*args)
        if expr.op == "cast":
            return scalars.cast(expr.args[0].dtype, expr.dtype, args[0])
        return scalars.apply(expr.op, expr.args[0].dtype, args)

    def _index(self, expr: Index, lane: int) -> str:
        offset = self.points.offset(expr.strides, lane)
        terms = [
            self.body.row.word(Word(ZERO, expr.offset, expr.step), expr),
            f"u64({offset.constant % 2**64}ul)",
        ]
        terms += [f"u64(i64({name})) * u64({factor % 2**64}ul)" for name, factor in offset.terms]
        return f"i64({' + '.join(terms)})"

    def _pending(self, load: Load) -> list[Pending]:
        if load not in self.loaded:
            self.loaded[load] = self._load(load)
        return self.loaded[load]

    def _load(self, load: Load) -> list[Pending]:
        access, points = load.access, self.points
        plain = not access.layout and not access.storage.image
        if isinstance(points, RunPoints) and plain and load not in self._indices:
            pace, looked_up_along = points.pace(access.strides), varying_axes(access.children)
            overhangs = points.loose and suits_windows(access)
            if overhangs and pace in (1, -1) and looked_up_along.isdisjoint(points.run.axes):
                first = self._looked_up(access, points.sweep(access.strides, pace), 0)
                return accesses.load_overhanging(self.body, access, first, pace, points.count)
            if (rows := points.rows(access.strides, looked_up_along)) and straddling.suits(access, rows):
                starts = Values(self.body, rows.starts, [load]).places(access)
                return straddling.load(self.body, access, points, rows, starts)
        return accesses.load(self.body, access, self.places(access))

    def places(self, access: Access) -> list[Place]:
        places = (
            self._looked_up(access, self.points.offset(access.strides, k), k)
            for k in range(self.points.count)
        )
        return [Place(accesses.through_layout(self.body, access, offset), valid) for offset, valid in places]

    def _looked_up(self, access: Access, offset: Affine, lane: int) -> Place:
        conditions = []
        for number, lookup in enumerate(access.lookups):
            position, valid = self.position(lookup, (access, number), lane)
            offset = offset.plus(variable(position).times(lookup.stride))
            conditions.append(valid)
        return Place(offset, self.body.all_of(conditions))

    def position(self, lookup: Lookup, key: object, lane: int) -> tuple[str, str]:
        """The index, counted from the front and made harmless; and whether it was in range."""
        body, index = self.body, self.value(lookup.index, lane)
        kind = "u32" if lookup.index.dtype.itemsize <= 4 and lookup.extent < 2**31 else "u64"
        extent = body.let(kind, f"{kind}({body.row.word(Word(ZERO, lookup.extent), (key, 'extent'))})")
        position = f"{kind}({index})" if kind == "u32" else f"u64(i64({index}))"
        if lookup.fault and lookup.index.dtype in SIGNED:
            position += f" + ({index} < 0 ? {extent} : {kind}(0))"
        position = body.let(kind, position)
        valid = body.let("bool", f"{position} < {extent}")
        if lookup.fault:
            site = body.row.word(Word(ZERO, fault_site(lookup.fault)), (key, "site"))
            when = [f"!{valid}", *self.points.active]
            when += [self.value(lookup.when, lane)] if lookup.when else []
            body.do(f"report_fault({body.row.word(Word(FAULTS))}, {site}, i64({index}))", when)
        return body.let("Index", f"{valid} ? Index({position}) : Index(0)"), valid
