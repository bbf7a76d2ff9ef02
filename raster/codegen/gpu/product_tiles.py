"""The generated functions of the register-tiled product."""

from math import gcd

from raster.codegen.gpu.phases import Phase, hoisted, phased
from raster.codegen.gpu.points import Coordinates
from raster.codegen.gpu.product_blocks import (
    Factors,
    Run,
    batch_at,
    finish,
    product_family,
    run_at,
    share,
)
from raster.codegen.gpu.text import Affine, Body, Row, variable
from raster.plan.arithmetic import ceil_div
from raster.plan.facts import Target
from raster.plan.lanes import CHUNK
from raster.plan.nodes import Node
from raster.plan.products.recognise import Axes, Product, Side, product_of
from raster.plan.products.tiles import Panel, TiledProduct, Weave


def tiled(node: Node, schedule: TiledProduct, row: Row, target: Target) -> str:
    product = product_of(node)
    turns, rest = divmod(product.k.size, schedule.depth)
    functions = _finishing(Body(row), product, schedule)
    if turns:
        functions += _fetching(Body(row), product, schedule)
    if rest:
        functions += _sharing_rest(Body(row), product, schedule)
    return product_family(
        "product_tiled.inc",
        product,
        functions,
        (schedule.rows, schedule.columns),
        DEPTH=schedule.depth,
        TURNS=turns,
        REST=rest,
        STACKED=1 if schedule.is_woven and schedule.weave.threads >= target.subgroup else 2,
        DOWN=schedule.a.extent // schedule.rows,
        ACROSS=schedule.b.extent // schedule.columns,
        A_PITCH=schedule.a.pitch(schedule.total_bytes),
        B_PITCH=schedule.b.pitch(schedule.total_bytes),
    )


def _tile(body: Body, product: Product, schedule: TiledProduct) -> tuple[Coordinates, Affine, Affine]:
    """The batch of workgroup `group`, and the number of its tile along m and along n."""
    counts = schedule.tile_counts(product)
    group = body.parameter("group")
    *batch, down, across = body.unravel(group, counts if product.batch.numbers else counts[1:])
    return batch_at(body, product, *batch) if batch else {}, down, across


def _run_in_tile(body: Body, axes: Axes, extent: int, tile: Affine, number: Affine, width: int) -> Run:
    runs = extent // width
    return run_at(body, axes, tile.times(runs).plus(number), width, ceil_div(axes.size, extent) * runs)


class _Fetch:
    """One thread's part of one side's panel. Making it starts the loads."""

    def __init__(
        self,
        body: Body,
        product: Product,
        schedule: TiledProduct,
        side: Side,
        batch: Coordinates,
        tile: Affine,
        whole: bool,
    ) -> None:
        """For a `whole` turn, or for the terms that those leave over."""
        self.body, self.schedule, self.dtype = body, schedule, product.fold.dtype
        axes, self.panel = (product.m, schedule.a) if side == product.a else (product.n, schedule.b)
        self.is_woven = side != product.a and schedule.is_woven
        extent, along_k, width = self.panel
        self.widths = (1, width) if along_k else (width, 1)
        self.own, self.k = _dealt(body, schedule, self.panel)
        own = [_run_in_tile(body, axes, extent, tile, number, self.widths[0]) for number in self.own]
        runs = schedule.depth // self.widths[1]
        turns, rest = divmod(product.k.size // self.widths[1], runs)
        if whole:
            first, reached = body.parameter("turn").times(runs), 0
        else:
            first, reached = Affine((), turns * runs), (turns + 1) * runs
            self.k = [number for number in self.k if number.constant < rest]
        k = [run_at(body, product.k, first.plus(number), self.widths[1], reached) for number in self.k]
        self.factors = Factors(body, product, side, batch, own, k)

    def share(self, start: int) -> None:
        """Into the panel that lies `start` bytes into shared memory."""
        (own_width, k_width), size = self.widths, self.dtype.itemsize
        together = min(own_width, self.schedule.weave.width if self.is_woven else CHUNK // size)
        pitch = self.panel.pitch(size)
        terms = [number.times(k_width).plus(lane) for number in self.k for lane in range(k_width)]
        places = [number.times(own_width).plus(lane) for number in self.own for lane in range(own_width)]
        for first in range(0, len(places), together):
            place = _woven(self.body, self.schedule, places[first]) if self.is_woven else places[first]
            for k, term in enumerate(terms):
                offset = term.times(pitch).plus(place.times(size)).plus(start)
                at = f"u32({self.body.index(Affine(offset.terms))}) + {offset.constant}u"
                share(self.body, at, self.dtype, [self.factors.at(first + i, k) for i in range(together)])


def _woven(body: Body, schedule: TiledProduct, column: Affine) -> Affine:
    """Where a column of the tile lies in its panel."""
    (threads, width), chunk = schedule.weave, CHUNK // schedule.total_bytes
    within = column.constant % (threads * chunk)
    at = body.let("u32", f"u32({body.index(Affine(column.terms, within))})")
    span, turn = threads * chunk, threads * width
    thread, lane = f"{at} % {turn}u / {width}u", f"{at} % {span}u / {turn}u * {width}u + {at} % {width}u"
    place = body.let("Index", f"Index({at} / {span}u * {span}u + {thread} * {chunk}u + {lane})")
    return variable(place).plus(column.constant - within)


def _dealt(body: Body, schedule: TiledProduct, panel: Panel) -> tuple[list[Affine], list[Affine]]:
    """The runs of a panel that this thread fetches: their numbers along m or n, and along k."""
    slow, fast = (panel.extent, schedule.depth) if panel.along_k else (schedule.depth, panel.extent)
    fast //= panel.width
    abreast = min(fast, schedule.threads)
    thread = body.let("u32", "u32(THREAD)")
    line, place = (variable(body.let("Index", f"Index({thread} {op} {abreast}u)")) for op in "/%")
    lines = [line.plus(first) for first in range(0, slow, schedule.threads // abreast)]
    places = [place.plus(first) for first in range(0, fast, abreast)]
    return (lines, places) if panel.along_k else (places, lines)


def _fetching(body: Body, product: Product, schedule: TiledProduct) -> str:
    batch, down, across = _tile(body, product, schedule)
    a = _Fetch(body, product, schedule, product.a, batch, down, whole=True)
    b = _Fetch(body, product, schedule, product.b, batch, across, whole=True)
    fixed, fetching = hoisted(body.lines, "turn")
    body.lines = []
    a.share(0)
    b.share(schedule.depth * schedule.a.pitch(schedule.total_bytes))
    given = "ROW_PARAMETER, OWN(Prepared) prepared"
    return phased(
        Phase(
            "void OWN(prepare)(ROW_PARAMETER, Index group, OUT(OWN(Prepared)) prepared)", fixed, "Prepared"
        ),
        Phase(f"void OWN(fetch)({given}, Index turn, OUT(OWN(Fetched)) fetched)", fetching, "Fetched"),
        Phase(f"void OWN(share_panels)({given}, OWN(Fetched) fetched)", body.lines),
    )


def _sharing_rest(body: Body, product: Product, schedule: TiledProduct) -> str:
    batch, down, across = _tile(body, product, schedule)
    a = _Fetch(body, product, schedule, product.a, batch, down, whole=False)
    b = _Fetch(body, product, schedule, product.b, batch, across, whole=False)
    a.share(0)
    b.share(schedule.depth * schedule.a.pitch(schedule.total_bytes))
    return body.function("void OWN(share_rest)(ROW_PARAMETER, Index group)")


def _finishing(body: Body, product: Product, schedule: TiledProduct) -> str:
    batch, down, across = _tile(body, product, schedule)
    chunk = CHUNK // schedule.total_bytes

    def runs(axes: Axes, panel: Panel, tile: Affine, thread: str, count: int, weave: Weave) -> list[Run]:
        (threads, width), apart = weave, panel.extent // count * chunk
        team, member = (variable(body.let("Index", f"Index(u32({thread}) {op} {threads}u)")) for op in "/%")
        first = team.times(threads * chunk // width).plus(member)
        starts = (i // chunk * apart + i % chunk * threads for i in range(0, count, width))
        numbers = [first.plus(start // width) for start in starts]
        return [_run_in_tile(body, axes, panel.extent, tile, number, width) for number in numbers]

    rows = runs(product.m, schedule.a, down, "down", schedule.rows, Weave(1, gcd(chunk, product.m.sizes[-1])))
    columns = runs(product.n, schedule.b, across, "across", schedule.columns, schedule.weave)
    finish(body, product, batch, rows, columns)
    return body.function(
        "void OWN(finish)(ROW_PARAMETER, Index group, Index down, Index across, OWN(Sums) sums)"
    )
