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
from raster.plan.products.tiles import Panel, TiledProduct


def tiled(node: Node, schedule: TiledProduct, row: Row, target: Target) -> str:
    product = product_of(node)
    return product_family(
        "product_tiled.inc",
        product,
        _fetching(Body(row), product, schedule) + _finishing(Body(row), product, schedule),
        (schedule.rows, schedule.columns),
        DEPTH=schedule.depth,
        TURNS=schedule.turns(product),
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
    ) -> None:
        self.body, self.schedule, self.dtype = body, schedule, product.fold.dtype
        axes, self.panel = (product.m, schedule.a) if side == product.a else (product.n, schedule.b)
        extent, along_k, width = self.panel
        self.widths = (1, width) if along_k else (width, 1)
        self.own, self.k = _dealt(body, schedule, self.panel)
        own = [_run_in_tile(body, axes, extent, tile, number, self.widths[0]) for number in self.own]
        turn = body.parameter("turn")
        k = [_run_in_tile(body, product.k, schedule.depth, turn, number, self.widths[1]) for number in self.k]
        self.factors = Factors(body, product, side, batch, own, k)

    def share(self, start: int) -> None:
        """Into the panel that lies `start` bytes into `stage`."""
        (own_width, k_width), size = self.widths, self.dtype.itemsize
        together, pitch = min(own_width, CHUNK // size), self.panel.pitch(size)
        terms = [number.times(k_width).plus(lane) for number in self.k for lane in range(k_width)]
        places = [number.times(own_width).plus(lane) for number in self.own for lane in range(own_width)]
        for first in range(0, len(places), together):
            for k, term in enumerate(terms):
                offset = term.times(pitch).plus(places[first].times(size)).plus(start)
                at = f"stage + u32({self.body.index(Affine(offset.terms))}) + {offset.constant}u"
                share(self.body, at, self.dtype, [self.factors.at(first + i, k) for i in range(together)])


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
    a = _Fetch(body, product, schedule, product.a, batch, down)
    b = _Fetch(body, product, schedule, product.b, batch, across)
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
        Phase(f"void OWN(share_panels)({given}, OWN(Fetched) fetched, u32 stage)", body.lines),
    )


def _finishing(body: Body, product: Product, schedule: TiledProduct) -> str:
    batch, down, across = _tile(body, product, schedule)
    chunk = CHUNK // schedule.total_bytes

    def runs(axes: Axes, panel: Panel, tile: Affine, thread: str, count: int) -> list[Run]:
        width = gcd(chunk, axes.sizes[-1])
        apart = panel.extent // count * chunk
        first = variable(thread).times(chunk // width)
        numbers = [first.plus((i // chunk * apart + i % chunk) // width) for i in range(0, count, width)]
        return [_run_in_tile(body, axes, panel.extent, tile, number, width) for number in numbers]

    rows = runs(product.m, schedule.a, down, "down", schedule.rows)
    finish(body, product, batch, rows, runs(product.n, schedule.b, across, "across", schedule.columns))
    return body.function(
        "void OWN(finish)(ROW_PARAMETER, Index group, Index down, Index across, OWN(Sums) sums)"
    )
