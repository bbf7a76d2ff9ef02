"""The generated functions of the convolution in float32 arithmetic."""

from math import gcd

from raster.codegen.gpu import patches
from raster.codegen.gpu.family import family
from raster.codegen.gpu.patches import tile_of
from raster.codegen.gpu.product_blocks import Factors, Run, finish, run_at, share
from raster.codegen.gpu.text import Affine, Body, Row, dot, variable
from raster.ir.dtypes import FLOAT32
from raster.plan.convolutions.tiles import DEPTH, TiledConvolution
from raster.plan.exprs import cast
from raster.plan.facts import Target
from raster.plan.nodes import Node


def tiled(node: Node, schedule: TiledConvolution, row: Row, target: Target) -> str:
    (down, across), (rows, columns), _ = schedule.shape
    body, value = Body(row), cast(schedule.patch.convolution.image.value, FLOAT32)
    functions = (
        patches.preamble(schedule, rows * columns, target)
        + _pixel_position(Body(row), schedule)
        + patches.image(body, schedule, variable(body.index(_position(body, schedule))), value, DEPTH, 0)
        + _weights(Body(row), schedule)
        + _finish(Body(row), schedule)
    )
    return family(
        "convolution_tiled.inc",
        functions,
        DOWN=down,
        ACROSS=across,
        ROWS=rows,
        COLUMNS=columns,
        DEPTH=min(DEPTH, schedule.patch.channels.size),
        STEPS=schedule.steps,
        TAPS=schedule.patch.taps.size,
        POSITIONS=schedule.chunks[1],
    )


def _pixel(body: Body, schedule: TiledConvolution, within: Affine) -> Run:
    """One of the tile's outputs. Whether the last tile is whole must not change the code."""
    pixels = schedule.patch.convolution.pixels
    number = tile_of(body, schedule).pixels.times(schedule.tile[1]).plus(within)
    return run_at(body, pixels, number, 1, pixels.size + 1)


def _position(body: Body, schedule: TiledConvolution, within: Affine = Affine()) -> Affine:  # noqa: B008
    (coordinates,) = _pixel(body, schedule, within).lanes
    return dot(list(coordinates.values()), list(schedule.patch.pitches.values()))


def _pixel_position(body: Body, schedule: TiledConvolution) -> str:
    position = _position(body, schedule, body.parameter("pixel")).plus(_position(body, schedule).times(-1))
    body.do(f"return {body.index(position)}")
    return body.function("Index OWN(pixel_position)(ROW_PARAMETER, Index group, Index pixel)")


def _filters(body: Body, schedule: TiledConvolution, within: Affine, width: int) -> Run:
    runs = schedule.tile[0] // width
    number = tile_of(body, schedule).filters.times(runs).plus(within)
    return run_at(body, schedule.patch.convolution.filters, number, width, schedule.counts[2] * runs)


def _weights(body: Body, schedule: TiledConvolution) -> str:
    """A chunk is a step's channels for one tap of one filter."""
    patch, convolution = schedule.patch, schedule.patch.convolution
    within, *tap = body.unravel(body.parameter("number"), [schedule.tile[0], *patch.taps.sizes])
    corner = tile_of(body, schedule).coordinates | dict(zip(patch.taps.numbers, tap, strict=True))
    width = gcd(DEPTH, patch.channels.sizes[-1]) if patch.channels.numbers else DEPTH
    runs = DEPTH // width
    numbers = (body.parameter("step").times(runs).plus(run) for run in range(runs))
    terms = [run_at(body, patch.channels, number, width, schedule.steps * runs) for number in numbers]
    own = _filters(body, schedule, within, 1)
    factors = Factors(body, convolution.product, convolution.weights, corner, [own], terms)
    fetching, body.lines = body.lines, []
    last = len(factors.inside) - 1  # a lone channel fills the chunk
    share(body, "at", FLOAT32, [factors.at(0, min(k, last)) for k in range(DEPTH)])
    return patches.in_phases("Weight", "weights", fetching, body.lines)


def _finish(body: Body, schedule: TiledConvolution) -> str:
    convolution, ((_, across), (rows, columns), _) = schedule.patch.convolution, schedule.shape
    width = gcd(rows, convolution.filters.sizes[-1])
    first = variable("down").times(rows // width)
    filters = [_filters(body, schedule, first.plus(run), width) for run in range(rows // width)]
    pixels = [_pixel(body, schedule, variable("across").plus(j * across)) for j in range(columns)]
    finish(body, convolution.product, tile_of(body, schedule).coordinates, pixels, filters)
    return body.function(
        "void OWN(finish)(ROW_PARAMETER, Index group, Index down, Index across, OWN(Sums) sums)"
    )
