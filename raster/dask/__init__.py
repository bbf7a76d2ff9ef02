"""A parallel Loop, split into ranges of iterations over a Dask cluster."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from raster.dask.boxes import Box, interval
from raster.dask.cluster import Job, check_client, run_all, workers_of
from raster.dask.joining import Write, joined
from raster.dask.parts import Role, cannot_shard, parts_of
from raster.dask.shards import Array, Shard, bits
from raster.errors import RasterTypeError
from raster.ir.checks import brief
from raster.ir.commands import Region
from raster.ir.program import Loop, Program
from raster.ir.views import Buffer, View
from raster.runtime.aliasing import alias_groups, share_bytes
from raster.runtime.arguments import SCALARS, check_names, checked_operand
from raster.runtime.executor import Executor
from raster.runtime.transfer import to_numpy

__all__ = ["run"]


def run(loop: Loop, client: Any, device: str = "auto", **arrays: Any) -> None:
    """Run a parallel Loop on the workers of a `distributed.Client`, each on its own `device`.

    Takes one array for each buffer, as an Executor does, and writes none until every shard has succeeded.
    """
    program = _checked_program(loop, client, device)
    flat = _on_host(program, arrays)
    count = loop.count if loop.limit is None else min(loop.count, _read_limit(loop.limit, flat))
    commands = tuple(command for command in loop.commands if 0 not in command.dst.size)
    if count <= 0 or not commands:
        return
    writes = _run_shards(replace(loop, count=count, commands=commands, limit=None), client, device, flat)
    for buffer, write in writes:
        np.copyto(write.box.within(bits(flat[buffer.name])), write.values, where=write.mask)
    for buffer in {buffer for buffer, _ in writes if not _is_dense_numpy(arrays[buffer.name])}:
        result, array = (Buffer(name, buffer.count, buffer.dtype).view() for name in ("result", "array"))
        Executor(Region(array, result))(array=arrays[buffer.name], result=flat[buffer.name])


def _run_shards(
    loop: Loop, client: Any, device: str, flat: Mapping[str, Array]
) -> list[tuple[Buffer, Write]]:
    parts = parts_of(loop)
    workers = min(len(workers_of(client)), loop.count)
    edges = [loop.count * k // workers for k in range(workers + 1)]
    shards = [Shard(loop, parts, range(start, stop)) for start, stop in pairwise(edges)]

    def job(shard: Shard) -> Job:
        sent = [x for x in shard.pieces if x.part.role in (Role.READ, Role.UPDATED)]
        return Job(shard.task(device), {x.packed.name: (x.part.buffer.name, x.box) for x in sent})

    def packed(key: tuple[str, Box]) -> Array:
        return key[1].within(bits(flat[key[0]])).ravel()

    results = run_all(client, list(map(job, shards)), packed)
    writes = []
    for part, *pieces in zip(parts, *(shard.pieces for shard in shards), strict=True):
        if part.role not in (Role.READ, Role.SCRATCH):
            returned = [(x.box, result[x.packed.name]) for x, result in zip(pieces, results, strict=True)]
            whole = interval(part.views, range(loop.count))
            writes += [(part.buffer, x) for x in joined(part, whole, flat[part.buffer.name], returned)]
    return writes


def _checked_program(loop: Any, client: Any, device: Any) -> Program:
    if not isinstance(loop, Loop):
        raise RasterTypeError(f"raster.dask.run shards one Loop, not {brief(loop)}")
    if not loop.parallel:
        raise cannot_shard("its iterations run in order; if they are independent, say so with parallel=True")
    program = Program([loop])
    for buffer in program.arguments:
        if buffer.name in ("loop", "client", "device"):
            raise cannot_shard(f"buffer {buffer.name!r} has the name of one of run's own parameters")
    check_client(client)
    if not isinstance(device, str):
        raise RasterTypeError(f"device must be a name that each worker can open, not {brief(device)}")
    return program


def _on_host(program: Program, arrays: Mapping[str, Any]) -> dict[str, Array]:
    """Each buffer as a flat NumPy array: the caller's own memory where that is one, else a copy."""
    names = [buffer.name for buffer in program.arguments]
    check_names(arrays, names, ())
    written = [name in program.written for name in names]
    operands = list(map(checked_operand, program.arguments, map(arrays.get, names), written))
    for first, second, *_ in alias_groups(operands, written, share_bytes):
        raise cannot_shard(
            f"the arrays of {names[first]!r} and {names[second]!r} share memory that it writes"
        )
    flat = {}
    for name, operand in zip(names, operands, strict=True):
        in_place = _is_dense_numpy(arrays[name]) or isinstance(arrays[name], SCALARS)
        flat[name] = (operand.values() if in_place else to_numpy(arrays[name])).reshape(-1)
    return flat


def _is_dense_numpy(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.flags.c_contiguous and array.flags.aligned


def _read_limit(limit: View, flat: Mapping[str, Array]) -> int:
    """By the reference, since the view may look its element up."""
    into = Buffer("".join(flat) + "'", 1, limit.dtype)  # a name that no other buffer has
    executor = Executor(Region(into.view(limit.size), limit), "reference")
    value = np.zeros(1, limit.dtype)
    executor(**{x.name: flat.get(x.name, value) for x in executor.program.arguments})
    return int(value[0])
