"""The generated functions of Hopper's product kernel."""

from raster.codegen.gpu.bits import CARRIERS, Bits, element
from raster.codegen.gpu.family import getter, store, values_at
from raster.codegen.gpu.points import Points, along_every_axis
from raster.codegen.gpu.text import Affine, Body, Row, defines, variable
from raster.codegen.gpu.values import Values
from raster.codegen.kernel import MAP_WORDS, ZERO, TensorMap, Word, storage_word
from raster.codegen.sources import kernel_file
from raster.ir.dtypes import DType, is_bfloat16
from raster.plan.arithmetic import ceil_div
from raster.plan.exprs import cost
from raster.plan.facts import Target
from raster.plan.lanes import CHUNK
from raster.plan.nodes import Load, Node
from raster.plan.products.matrices import Matrices, Matrix
from raster.plan.products.wgmma import BOX, TILE_M, Wgmma, stack
from raster.plan.rewriting import with_replaced
from raster.plan.scratch import temporary

_BAND_ROWS = 2048  # about the side of the square that a card's tiles cover at one time
_CHEAP, _FEW_LOADS = 64, 4  # the most instructions and loads in an epilogue that is worth unrolling


def wgmma(node: Node, schedule: Wgmma, row: Row, target: Target) -> str:
    matrices = schedule.matrices
    epilogue, slab = _epilogue(node, schedule)
    _, down, across = schedule.tiles(node)
    counts = {
        "tile_count": schedule.tile_count(node),
        "tiles_down": down,
        "tiles_across": across,
        "rows": node.sizes[matrices.m],
        "depth": node.sizes[-1],
    }
    functions = (
        "".join(getter(name, row.number(count, name)) for name, count in counts.items())
        + _which_matrix("a_matrix", node, matrices, matrices.a, row)
        + _which_matrix("b_matrix", node, matrices, matrices.b, row)
        + _multiply(schedule, "multiply", schedule.tile_n)
        + _multiply(schedule, "multiply_last", schedule.last_tile_n(node))
        + _items(epilogue, slab, matrices, schedule.lanes(node), row)
    )
    a_map, b_map = _tensor_maps(node, matrices, row)
    constants = _constants(node, schedule, epilogue, a_map, b_map)
    files = "cuda_kernels/hopper.cuh", "cuda_kernels/product_wgmma.cuh"
    return defines(constants) + functions + "".join(map(kernel_file, files))


def _constants(node: Node, schedule: Wgmma, epilogue: Node, a_map: str, b_map: str) -> dict[str, object]:
    matrices, total, lanes = schedule.matrices, schedule.total, schedule.lanes(node)
    cheap = cost(epilogue.exprs) <= _CHEAP and len(epilogue.reads) <= _FEW_LOADS
    return {
        "TILE_N": schedule.tile_n,
        "LAST_TILE_N": schedule.last_tile_n(node),
        "LAST_SLICES": ceil_div(node.sizes[-1] % BOX, 16) % (BOX // 16),
        "STAGES": schedule.stages,
        "CLUSTER": schedule.cluster,
        "CLUSTER_ATTRIBUTE": f"__cluster_dims__({schedule.cluster}, 1, 1)" if schedule.cluster > 1 else "",
        "BAND": _BAND_ROWS // (TILE_M * schedule.cluster),
        "A_MAP": a_map,
        "B_MAP": b_map,
        "A_ALONG_K": int(matrices.a.along_k),
        "B_ALONG_K": int(matrices.b.along_k),
        "SLAB_N": schedule.slab_n,
        "SLAB_PITCH": schedule.slab_pitch,
        "TOTAL_BYTES": total.dtype.itemsize,
        "ROUNDED_TYPE": f'"{_ptx_type(total.dtype)}"',
        "LANES": lanes,
        "UNROLL": 1 if not cheap else schedule.slab_n // 32 if lanes == 1 else 4,
        "FINISHERS": schedule.finishers,
    }


def _ptx_type(dtype: DType) -> str:
    return "bf16" if is_bfloat16(dtype) else "f16"


def _batch_corner(body: Body, node: Node, matrices: Matrices) -> list[Affine]:
    """The coordinates of the first point of the product numbered `batch`."""
    digits = body.unravel(body.parameter("batch"), [node.sizes[axis] for axis in matrices.batch])
    return along_every_axis(dict(zip(matrices.batch, digits, strict=True)), node)


def _which_matrix(name: str, node: Node, matrices: Matrices, matrix: Matrix, row: Row) -> str:
    """Its place in the side's stack. A stray index gives a place outside, from which zeros are fetched."""
    body, (first, spacing, _) = Body(row), stack(matrix, node, matrices.batch)
    values = Values(body, Points([_batch_corner(body, node, matrices)]), [Load(matrix.access)])
    ((offset, valid),) = values.places(matrix.access)
    place = f"i32({body.index(body.quotient(offset.plus(-first), spacing))})"
    body.do(f"return {valid[0]} ? {place} : -1" if valid else f"return {place}")
    return body.function(f"i32 OWN({name})(ROW_PARAMETER, Index batch)")


def _multiply(schedule: Wgmma, name: str, columns: int) -> str:
    """One wgmma, which names each of a thread's totals in so many columns."""
    count, (a, b, *_) = columns // 2, schedule.matrices
    kind = _ptx_type(a.access.storage.dtype)
    instruction = (
        f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind} "
        f"{{{', '.join(f'%{k}' for k in range(count))}}}, %{count}, %{count + 1}, "
        f"adding, 1, 1, {int(not a.along_k)}, {int(not b.along_k)};"
    )
    totals = ", ".join(f'"+f"(totals[{k}])' for k in range(count))
    return (
        f"FUNCTION void OWN({name})(f32 (&totals)[{schedule.tile_n // 2}], u64 a, u64 b, u32 adding) {{\n"
        f'    asm volatile("{{ .reg .pred adding; setp.ne.u32 adding, %{count + 2}, 0; {instruction} }}"\n'
        f'                 : {totals}\n                 : "l"(a), "l"(b), "r"(adding));\n}}\n'
    )


def _epilogue(node: Node, schedule: Wgmma) -> tuple[Node, Load]:
    """The node with a load in place of its total, and that load."""
    slab = Load(temporary("slab", schedule.total.dtype, ()))
    return with_replaced(node, schedule.total, slab), slab


def _items(epilogue: Node, slab: Load, matrices: Matrices, lanes: int, row: Row) -> str:
    body = Body(row)
    corner, inside = _batch_corner(body, epilogue, matrices), []
    for axis, name, side in ((matrices.m, "m", 1), (matrices.n, "item", lanes)):
        count = row.number(epilogue.sizes[axis] // side, ("size", name))
        loads = epilogue.reads != (slab.access,)  # which, unlike the store, are made even outside
        place = body.let("Index", f"min({name}, {count} - 1)" if loads else f"Index({name})")
        corner[axis] = variable(place).times(side)
        inside.append(f"{name} < {count}")
    points = [[c.plus(k * (axis == matrices.n)) for axis, c in enumerate(corner)] for k in range(lanes)]
    values = values_at(body, epilogue, Points(points, body.all_of(inside)))

    values.start_loads(skipped=[slab])
    body.end_loads()
    struct, totals = _totals(lanes, slab.dtype.itemsize)
    values.supply(slab, totals)
    store(epilogue, values)
    return struct + body.two_functions(
        "Held",
        "void OWN(load_item)(ROW_PARAMETER, Index batch, Index m, Index item, {held})",
        "void OWN(store_item)(ROW_PARAMETER, Totals totals, {held})",
    )


def _totals(lanes: int, width: int) -> tuple[str, list[Bits]]:
    """The struct that holds an item's totals, and each of them in a variable `totals` of it."""
    size = min(lanes * width, CHUNK)
    kind = CARRIERS[size] if size > 2 else "unsigned short"
    found = [
        element(f"totals.part[{k * width // size}]", size, k * width % size, width) for k in range(lanes)
    ]
    return f"struct Totals {{ {kind} part[{lanes * width // size}]; }};\n", found


def _tensor_maps(node: Node, matrices: Matrices, row: Row) -> list[str]:
    """Both sides' maps, as the row's last arguments: the first word of each."""
    row.words += [Word(ZERO)] * (-len(row.words) % MAP_WORDS)
    for matrix, own in ((matrices.a, matrices.m), (matrices.b, matrices.n)):
        access, (first, spacing, height) = matrix.access, stack(matrix, node, matrices.batch)
        line, lines = (node.sizes[-1], node.sizes[own])[:: 1 if matrix.along_k else -1]
        address = storage_word(access.storage, row.arena, access.offset + first, access.step)
        row.tensor_maps.append(
            TensorMap(address, (line, lines, height), (2 * matrix.pitch, 2 * spacing), (BOX, BOX, 1))
        )
    return [row.word(Word(slot)) for slot in range(-2 * MAP_WORDS, 0)][::MAP_WORDS]
