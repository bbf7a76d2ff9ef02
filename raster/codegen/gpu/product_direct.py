"""The generated functions of the direct product."""

from raster.codegen import scalars
from raster.codegen.gpu.bits import CARRIERS, element
from raster.codegen.gpu.family import getter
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
from raster.codegen.sources import kernel_file
from raster.ir.dtypes import DType
from raster.plan.facts import Target
from raster.plan.nodes import Node
from raster.plan.products.direct import DirectProduct, Share
from raster.plan.products.recognise import Axes, Product, product_of


def direct(node: Node, schedule: DirectProduct, row: Row, target: Target) -> str:
    product = product_of(node)
    finishing = Body(row)
    finish(finishing, product, *_block(finishing, product, schedule))
    functions = (
        getter("item_count", row.number(schedule.items(product), "items"))
        + _fetching(Body(row), product, schedule)
        + finishing.function("void OWN(finish)(ROW_PARAMETER, Index item, OWN(Sums) sums)")
        + (_adding_slices(row, schedule, product.fold.dtype) if schedule.slices > 1 else "")
    )
    if schedule.slices > 1 and target.kind == "cuda":
        functions += kernel_file("cuda_kernels/many_registers.cuh")
    return product_family(
        "product_direct.inc",
        product,
        functions,
        (schedule.rows.size, schedule.columns.size),
        DEPTH=schedule.depth.size,
        TURNS=schedule.turns(product),
        SLICES=schedule.slices,
        SLICES_ADJOIN=str(schedule.slices_adjoin).lower(),
    )


def _block(body: Body, product: Product, schedule: DirectProduct) -> tuple[Coordinates, list[Run], list[Run]]:
    """The batch, rows and columns of `item`. Items count in the order of the destination's memory."""
    shares = {product.batch: Share(1, 1), product.m: schedule.rows, product.n: schedule.columns}
    roles = sorted((axes for axes in shares if axes.numbers), key=lambda axes: axes.numbers[-1])
    item = body.parameter("item")
    digits = dict(zip(roles, body.unravel(item, [shares[axes].takers(axes) for axes in roles]), strict=True))
    batch, m, n = (digits.get(axes, Affine()) for axes in (product.batch, product.m, product.n))
    rows, columns = _runs(body, product.m, schedule.rows, m), _runs(body, product.n, schedule.columns, n)
    return batch_at(body, product, batch), rows, columns


def _runs(body: Body, axes: Axes, taken: Share, taker: Affine) -> list[Run]:
    """Neighbouring threads take neighbouring runs, unless the code would then hold the outermost size."""
    takers = taken.takers(axes)
    if 0 in axes.numbers:
        numbers = [taker.times(taken.runs).plus(run) for run in range(taken.runs)]
        return [run_at(body, axes, number, taken.width, takers * taken.runs) for number in numbers]
    return [
        run_at(body, axes, taker.plus(run * takers), taken.width, (run + 1) * takers)
        for run in range(taken.runs)
    ]


def _fetching(body: Body, product: Product, schedule: DirectProduct) -> str:
    batch, rows, columns = _block(body, product, schedule)
    depth, slices = schedule.depth, schedule.slices
    stride = depth.runs * slices
    first = variable("turn").times(stride)
    if slices > 1:
        first = first.plus(body.parameter("slice"))
    last_turn = (schedule.turns(product) - 1) * stride
    k = [
        run_at(body, product.k, first.plus(run * slices), depth.width, last_turn + (run + 1) * slices)
        for run in range(depth.runs)
    ]
    a = Factors(body, product, product.a, batch, rows, k)
    b = Factors(body, product, product.b, batch, columns, k)
    fixed, fetching = hoisted(body.lines, "turn")
    body.lines = fetching
    for term in range(depth.size):
        for name, factors, count in ("a", a, schedule.rows.size), ("b", b, schedule.columns.size):
            for own in range(count):
                body.do(f"terms.at[{term}].{name}[{own}] = {factors.at(own, term)}")
    prepare = "void OWN(prepare)(ROW_PARAMETER, Index item, Index slice, OUT(OWN(Prepared)) prepared)"
    fetch = "void OWN(fetch)(ROW_PARAMETER, OWN(Prepared) prepared, Index turn, OUT(OWN(Terms)) terms)"
    return "struct OWN(Terms) { OWN(Term) at[DEPTH]; };\n" + phased(
        Phase(prepare, fixed, "Prepared"), Phase(fetch, body.lines)
    )


def _adding_slices(row: Row, schedule: DirectProduct, dtype: DType) -> str:
    """Each thread has a place for its sums, in pieces that lie beside those of its neighbours."""
    count, width = schedule.rows.size * schedule.columns.size, dtype.itemsize
    size = next(size for size in (16, 8, 4) if count * width % size == 0)
    sharing, adding = Body(row), Body(row)
    for first in range(0, count, size // width):
        sums = [f"sums.at[{first + lane}]" for lane in range(size // width)]
        plus = first * width * schedule.threads
        share(sharing, f"thread * {size}u + {plus}u", dtype, sums)
        loaded = adding.let(CARRIERS[size], f"shared{8 * size}(thread * {size}u, {plus}u)")
        for lane, own in enumerate(sums):
            other = f"OWN(from_bits)({element(loaded, size, lane * width, width).text(width)})"
            adding.do(f"{own} = {scalars.apply('add', dtype, [own, other])}")
    adding.do("return sums")
    parameters = "u32 thread, OWN(Sums) sums"
    code = sharing.function(f"void OWN(share_sums)({parameters})")
    return code + adding.function(f"OWN(Sums) OWN(add_shared_sums)({parameters})")
