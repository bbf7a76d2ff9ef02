"""Runs a Plan's nodes in NumPy, compiling nothing, and fails on whatever would be a race on a device.

This tests the planner apart from the kernels, on many more programs than could be compiled.
"""

from functools import cache
from itertools import product

import numpy as np
from harness import Guarded, compare, raises_index_error

from raster import reference
from raster.ir.dtypes import BOOL
from raster.plan.facts import Options
from raster.plan.nodes import Apply, Argument, Const, Fold, Index, Load, Mode
from raster.plan.planner import make_plan
from raster.plan.scans.node import Scan
from raster.reference_math import apply, convert, exact
from raster.runtime.aliasing import placements
from raster.runtime.operands import host_operand


def check_plan(program, arrays, target, *, tolerance=None, constants=(), **options):
    """Like harness.check, for the plan that `target` would get. Returns the plan."""
    expected, got = Guarded(arrays), Guarded(arrays)
    expects_fault = raises_index_error(lambda: reference.run(program, expected.arrays))
    names = [buffer.name for buffer in program.arguments]
    operands = [host_operand(got.arrays[name]) for name in names]
    placed = placements(operands, [x in program.written for x in names])
    plan = make_plan(program, target, placed, Options(**options), constants)
    blocks = [(got.blocks[k], start) for k, start in map(got.spots.get, names)]
    kept = {
        x.storage: np.full(x.storage.high * x.storage.dtype.itemsize, 0xFF, np.uint8) for x in plan.packings
    }
    only_constants = [block if name in constants else None for name, block in zip(names, blocks, strict=True)]
    assert not any(run_plan(packing.plan, only_constants, kept) for packing in plan.packings)
    for block in kept.values():
        block.flags.writeable = False
    faulted = run_plan(plan, blocks, kept)
    assert faulted == expects_fault, f"IndexError is {faulted}, expected {expects_fault}"
    compare(got, expected, program.written, tolerance, f"the plan for {target.kind}")
    return plan


def run_plan(plan, blocks, kept=()):
    """`blocks` has, for each argument, its bytes and where element 0 is. Returns whether an index strayed."""
    arena = np.full(plan.scratch_bytes, 0xFF, np.uint8)

    @cache
    def elements(storage):
        if storage in kept:
            return kept[storage].view(storage.dtype)
        block, start = (arena, plan.arena[storage]) if storage.argument is None else blocks[storage.argument]
        start += storage.low * storage.dtype.itemsize
        return np.ndarray(storage.high - storage.low, storage.dtype, block, start)

    faulted = False
    with np.errstate(all="ignore"):
        for stage in plan.stages:
            for outer, launch in product(range(stage.count), stage.launches):
                # Unless they run in order the pieces must not depend on one another, so any order has to do.
                pieces = launch.pieces if launch.count > 1 or launch.in_order else launch.pieces[::-1]
                count = min(launch.count, elements(launch.limit)[0]) if launch.limit else launch.count
                assert not (launch.board and elements(launch.board).any()), "the board is not cleared"
                for inner, piece in product(range(count), pieces):
                    faulted |= Points(piece.node, outer + inner, elements).run()
    return faulted


class Points:
    """One node in one iteration. Values are arrays that broadcast to the node's sizes."""

    def __init__(self, node, iteration, elements):
        self.node, self.iteration, self.elements = node, iteration, elements
        self.sizes = (1, *node.sizes)  # a leading axis keeps NumPy from making scalars
        self.grid = np.indices(self.sizes, sparse=True)
        self.folded = tuple(range(1 + len(node.outer), len(self.sizes)))
        self.values, self.loads, self.faulted = {}, [], False

    def run(self):
        node = self.node
        if 0 in node.outer:
            return False
        if isinstance(node, Scan):
            return self.scan()
        value, address, valid = self.results()
        point = np.arange(np.prod(node.outer, dtype=int)).reshape(1, *node.outer, *[1] * node.folded)
        ordered = np.empty(self.sizes if node.mode is Mode.ORDERED else (), bool)
        value, address, valid, writer, _ = np.broadcast_arrays(value, address, valid, point, ordered)
        value, address, writer = value[valid], address[valid], writer[valid]
        self.store(value, address, writer)
        self.check_reads(address, writer, point)
        return self.faulted

    def scan(self):
        """Nothing is stored until the end, since a scan's loads may not rely on its stores."""
        node, recurrence, stores = self.node, self.node.recurrence, []

        def step(time, states, exprs, outputs=()):
            at = Points(node, self.iteration, self.elements)
            at.grid, at.values = (*self.grid[:-1], time), dict(zip(node.states, states, strict=False))
            stores.extend((x.place.access, at.locate(x.place.access)[0], at.value(x.value)) for x in outputs)
            values = list(map(at.value, exprs))
            self.faulted |= at.faulted
            return values

        states = step(0, [], [carry.start for carry in recurrence.carries])
        for time in range(node.count):
            states = step(time, states, [carry.update for carry in recurrence.carries], recurrence.outputs)
        step(0, states, [], recurrence.finals)
        for access, address, value in stores:
            self.elements(access.storage)[address] = value
        return self.faulted

    def results(self):
        address, valid = self.locate(self.node.store)
        if self.node.guard:
            valid = valid & exact(self.value(self.node.guard))
        return self.value(self.node.value), address, valid

    def store(self, value, address, writer):
        node, target = self.node, self.elements(self.node.store.storage)
        assert value.dtype == target.dtype and node.mode is not Mode.REPEATED
        if node.mode is Mode.ATOMIC:
            getattr(np, node.accumulate).at(target, address, value)
            return
        if node.mode in (Mode.DISTINCT, Mode.ROWS):
            target[address] = value
            assert target[address].tobytes() == value.tobytes(), f"{node.origins}: stores race"
            return
        owner = np.zeros(len(target), int)
        owner[address] = writer
        assert np.array_equal(owner[address], writer), f"{node.origins}: ordered stores race"
        if any(access.storage is node.store.storage for access in node.reads):
            self.store_step_by_step(target)
        else:
            target[address] = value

    def store_step_by_step(self, target):
        """Each point along the fold axes sees what those before it stored."""
        outer = len(self.node.outer)
        for coordinates in np.ndindex(self.node.sizes[outer:]):
            step = Points(self.node, self.iteration, self.elements)
            step.grid = (*self.grid[: 1 + outer], *coordinates)
            value, address, valid = np.broadcast_arrays(*step.results())
            target[address[valid]] = value[valid]

    def check_reads(self, address, writer, point):
        target = self.elements(self.node.store.storage)
        owner = np.full(len(target), -1)
        owner[address] = writer
        # What a point that is guarded off reads is thrown away: a loop's promises end at its limit.
        live = self.value(self.node.guard) if self.node.guard else True
        for source, read, valid in self.loads:
            if np.may_share_memory(source, target):
                slot = (source.ctypes.data + read * source.itemsize - target.ctypes.data) // target.itemsize
                found = np.where(
                    valid & live & (slot >= 0) & (slot < len(target)), owner.take(slot, mode="clip"), -1
                )
                assert np.all((found == -1) | (found == point)), f"{self.node.origins}: a load races a store"

    def value(self, expr):
        if expr not in self.values:
            self.values[expr] = self.evaluate(expr)
            assert self.values[expr].dtype == expr.dtype
        return self.values[expr]

    def evaluate(self, expr):
        match expr:
            case Const():
                return np.full(self.grid[0].shape, expr.bits, f"u{expr.dtype.itemsize}").view(expr.dtype)
            case Argument():
                return self.elements(expr.storage)[:1].reshape(self.grid[0].shape).copy()
            case Index():
                return self.affine(expr)
            case Load():
                return self.load(expr.access)
            case Fold():
                return self.fold(expr)
            case Apply(op="cast"):
                return convert(self.value(expr.args[0]), expr.dtype)
            case Apply(op="where"):
                condition, a, b = map(self.value, expr.args)
                return np.where(exact(convert(condition, BOOL)), a, b)
        return apply(expr.op, np.broadcast_arrays(*map(self.value, expr.args)), expr.dtype)

    def fold(self, expr):
        start, ufunc = self.value(expr.start), getattr(np, expr.op)
        if self.node.fold_steps == 0:
            return start
        body = np.broadcast_to(self.value(expr.body), self.sizes)
        return ufunc(start, ufunc.reduce(body, self.folded, expr.dtype, keepdims=True))

    def load(self, access):
        source = self.elements(access.storage)
        address, valid = self.locate(access)
        self.loads.append((source, address, valid))
        values = np.zeros(address.shape, source.dtype)
        values[valid] = source[address[valid]]
        return values

    def affine(self, x):
        moves = (c * stride for c, stride in zip(self.grid[1:], x.strides, strict=True) if stride)
        return sum(moves, self.grid[0] + x.offset + self.iteration * x.step)

    def locate(self, access):
        address, valid = self.affine(access), True
        for lookup in access.lookups:
            given = self.value(lookup.index)
            index = given.astype(np.int64) + (given < 0) * (lookup.extent if lookup.fault else 0)
            inside = (index >= 0) & (index < lookup.extent)
            if lookup.fault:
                self.faulted |= bool(
                    np.any(~inside & (exact(self.value(lookup.when)) if lookup.when else True))
                )
            address, valid = address + index * lookup.stride, valid & inside
        address, valid = np.broadcast_arrays(address, valid)
        if access.layout:
            sizes, strides = zip(*access.layout, strict=True)
            # Flat, because NumPy 2.4 unravels a large array wrongly if its last axis has length 1.
            coordinates = np.unravel_index(np.where(valid, address, 0).ravel(), sizes)
            address = np.dot(strides, coordinates).reshape(valid.shape)
        address = address - access.storage.low
        inside = (address >= 0) & (address < access.storage.high - access.storage.low)
        assert np.all(inside | ~valid), f"{self.node.origins}: outside {access.storage.name!r}"
        return address, valid
