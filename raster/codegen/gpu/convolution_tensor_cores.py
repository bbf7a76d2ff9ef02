"""The generated functions of the convolution on tensor cores."""

from math import gcd

from raster.codegen.gpu import accesses, patches
from raster.codegen.gpu.patches import tile_of
from raster.codegen.gpu.product_blocks import Run, finish, run_at
from raster.codegen.gpu.text import Body, Row, defines, variable
from raster.codegen.sources import kernel_file
from raster.plan.arithmetic import ceil_div
from raster.plan.convolutions.tensor_cores import TensorConvolution
from raster.plan.exprs import cost
from raster.plan.facts import Target
from raster.plan.nodes import Node

_CHEAP = 16  # instructions of epilogue that are worth repeating for a whole fragment's filters
_EMULATED_ROWS = 8  # of the fragments of drivers on the CPU, which are slow to compile each multiplication


def tensor_convolution(node: Node, schedule: TensorConvolution, row: Row, target: Target) -> str:
    patch, shape, fragment = schedule.patch, schedule.shape, schedule.fragment
    finished = fragment.m if cost(node.exprs) <= _CHEAP else fragment.m // 4
    file = "cuda_kernels/{}.cuh" if target.kind == "cuda" else "vk_kernels/{}.glsl"
    body = Body(row)
    start = tile_of(body, schedule).pixels.times(schedule.tile[1])
    image = patches.image(
        body, schedule, start, patch.convolution.image.value, fragment.k, schedule.pitches[1]
    )
    return (
        defines(_constants(schedule, finished))
        + kernel_file(file.format("fragments"))
        + (_wgmma(schedule) if shape.wgmma else "")
        + kernel_file(file.format("convolution"))
        + patches.preamble(schedule, finished, target)
        + image.replace("load16(", "load16_uncleared(")
        + _first_weights(Body(row), schedule)
        + _finish(Body(row), schedule, finished)
        + kernel_file("common_kernels/convolution_tensor.inc")
    )


def _constants(schedule: TensorConvolution, finished: int) -> dict[str, object]:
    patch, shape, fragment = schedule.patch, schedule.shape, schedule.fragment
    return {
        "DOWN": shape.subgroups[0],
        **dict(zip(("M_FRAGMENTS", "N_FRAGMENTS"), shape.fragments, strict=True)),
        **dict(zip(("FRAGMENT_M", "FRAGMENT_N", "FRAGMENT_K"), fragment[1:4], strict=True)),
        **dict(zip(("POSITION_PITCH", "CHUNK_PITCH"), schedule.pitches, strict=True)),
        "BFLOAT16": int(fragment.dtype == "bfloat16"),
        "WGMMA": int(shape.wgmma),
        "PHASE_TAPS": ceil_div(patch.taps.size, schedule.phases),
        "STEPS": schedule.steps,
        "TAPS": patch.taps.size,
        "TAP_LOOP": "UNROLLED" if fragment.m > _EMULATED_ROWS else "ROLLED",
        "POSITIONS": schedule.positions,
        "TURNS": schedule.turns,
        "STAGE_BYTES": schedule.stage_bytes,
        "STRIP_PITCH": schedule.strip_pitch,
        "FINISHED": finished,
    }


def _wgmma(schedule: TensorConvolution) -> str:
    """One wgmma, which names each of a thread's sums for a row of fragments."""
    fragments, kind = schedule.shape.fragments[1], "bf16" if schedule.fragment.dtype == "bfloat16" else "f16"
    sums = [f'"+f"(sums[{j}].{x}.{y})' for j in range(fragments) for x in ("left", "right") for y in "xyzw"]
    *names, b = (f"%{k}" for k in range(len(sums) + 5))
    instruction = (
        f"wgmma.mma_async.sync.aligned.m64n{16 * fragments}k16.f32.{kind}.{kind} "
        f"{{{', '.join(names[:-4])}}}, {{{', '.join(names[-4:])}}}, {b}, 1, 1, 1, 0;"
    )
    return (
        "FUNCTION void OWN(multiply)(Sums* sums, Fragment_a a, u64 b) {\n"
        f'    asm volatile("{instruction}"\n        : {", ".join(sums)}\n'
        '        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));\n}\n'
    )


def _first_weights(body: Body, schedule: TensorConvolution) -> str:
    """The address of the packed weights for a row of the tile's fragments, held to those that there are."""
    access, fragment = schedule.patch.convolution.weights.access, schedule.fragment
    tile = tile_of(body, schedule)
    assert access is not None
    number = tile.filters.times(schedule.tile[0] // fragment.m).plus(body.parameter("within"))
    held = variable(body.let("Index", f"min({body.index(number)}, «{schedule.filter_fragments - 1}»)"))
    elements = schedule.steps * schedule.patch.taps.size * fragment.m * fragment.k
    offset = tile.batch.times(schedule.filter_fragments).plus(held).times(elements)
    body.do(f"return {accesses.address(body, access, offset)}")
    return body.function("u64 OWN(first_weights)(ROW_PARAMETER, Index group, Index within)")


def _finish(body: Body, schedule: TensorConvolution, count: int) -> str:
    """The epilogue of `count` filters at one of the tile's positions, if an output lies there."""
    patch, convolution, tile = schedule.patch, schedule.patch.convolution, tile_of(body, schedule)
    found = patches.at_position(body, patch, tile.pixels.times(schedule.tile[1]).plus(variable("position")))
    inside = [patches.is_output(body, patch, axis, at) for axis, at in found.items()]
    body.do("return", [f"!({' && '.join(['present', *inside])})"])
    width = gcd(count, convolution.filters.sizes[-1])
    runs = schedule.tile[0] // width
    first = tile.filters.times(runs).plus(variable("filters").times(count // width))
    reached = schedule.counts[2] * runs
    filters = [
        run_at(body, convolution.filters, first.plus(k), width, reached) for k in range(count // width)
    ]
    finish(body, convolution.product, tile.coordinates, [Run([found], ())], filters)
    place = "Index group, Index filters, Index position, bool present"
    return body.function(f"void OWN(finish)(ROW_PARAMETER, {place}, OWN(Sums) sums)")
