"""The machine code that runs a list of kernels, and shares each among threads.

Handing work to a thread through Python takes tens of microseconds, which is longer than many kernels. Here
the caller posts each kernel on a board that helpers watch. It works too, and takes over whatever a helper
has not begun, so it never waits for one to wake. Numba's own threading layers cannot serve: each survives
either fork or concurrent callers, but not both.
"""

import ctypes
import os
import platform
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir

from raster.codegen.numba.emit.control import Loop, Variable, counted, when
from raster.codegen.numba.emit.values import I32, I64, Value, least
from raster.ir.dtypes import INT64

# The words of a step. `LATER` is added to the call's iteration, and a kernel of 0 ends the list.
KERNEL, TABLE, LATER, FIRST, LAST, THREADS = range(6)
STEP_WORDS = 6
# The board is a cache line of these words, and then a line for each seat. The caller has seat 0.
_STATE, _TAKEN, _STEP, _SLOTS, _SEATS, HELPERS = range(6)
_NEXT, _END, _ASLEEP, BELL = range(4)
LINE_WORDS = 8
# The state counts postings and closings in its high half, and helpers at work in its low half.
_TURN = 1 << 32
_PATIENCE = 4096  # spins of about 25 ns, before a helper sleeps or a waiting caller yields its core
_POLITE = 256  # spins between an idle helper's offers of its core


class _Words:
    """64-bit words that other threads may be using."""

    def __init__(self, address: Value) -> None:
        self.address = address

    def __getitem__(self, number: int) -> Value:
        return self.address.made(self.address.builder.load_atomic(self._pointer(number), "acquire", 8))

    def __setitem__(self, number: int, value: Value | int) -> None:
        self.address.builder.store_atomic(self.address.like(value).llvm, self._pointer(number), "release", 8)

    def update(self, op: str, number: int, value: int) -> Value:
        """Returns what the word held before."""
        builder = self.address.builder
        return self.address.made(builder.atomic_rmw(op, self._pointer(number), I64(value), "seq_cst"))

    def seat(self, number: Value) -> "_Words":
        return _Words(self.address + (number + 1) * (8 * LINE_WORDS))

    def _pointer(self, number: int) -> Any:
        return self.address.builder.inttoptr((self.address + 8 * number).llvm, I64.as_pointer())


def assembly(board: int) -> str:
    """LLVM's text for `run`, `serve` and `launch`, with the board at this address."""
    module = ir.Module()

    def define(name: str, count: int, body: Callable[..., Value | None]) -> None:
        function = ir.Function(module, ir.FunctionType(I64, [I64] * count), name)
        frame, builder = (ir.IRBuilder(function.append_basic_block(each)) for each in ("frame", "start"))
        frame.branch(builder.block)
        arguments = (Value(builder, x, INT64) for x in function.args)
        result = body(_Words(Value.constant(builder, board)), *arguments)
        builder.ret(I64(0) if result is None else result.llvm)

    define("run", 2, _run)
    define("serve", 1, _serve)
    define("launch", 3, _launch)
    return str(module)


def _launch(board: _Words, own: Value, arguments: Value, count: Value) -> Value:
    """A Launcher as a Python builtin, which is entered in a fifth of the time that ctypes takes.

    `own` is a tuple that starts with the bytes of the steps.
    """
    builder, python, listed = own.builder, partial(_python, own.builder), _Words(arguments)[0]
    size = python("PyList_Size", listed)
    slots = python("PyMem_Malloc", 8 * size)
    with when(slots.equals(0)):
        builder.ret(python("PyErr_NoMemory").llvm)
    for number in counted(own.like(0), size):
        item = python("PyList_GetItem", listed, number)
        _Words(slots + 8 * number)[0] = python("PyLong_AsUnsignedLongLongMask", item)
    with when(~python("PyErr_Occurred").equals(0)):
        python("PyMem_Free", slots)
        builder.ret(I64(0))
    steps = python("PyBytes_AsString", python("PyTuple_GetItem", own, own.like(0)))
    thread = python("PyEval_SaveThread")
    builder.call(builder.module.globals["run"], [steps.llvm, slots.llvm])
    python("PyEval_RestoreThread", thread)
    python("PyMem_Free", slots)
    python("Py_IncRef", own.like(id(None)))
    return own.like(id(None))


def _run(board: _Words, steps: Value, slots: Value) -> None:
    """While one caller has the board, any other works alone."""
    cursor = Variable(steps)
    with Loop(steps.builder) as loop:
        step = _Words(cursor.get())
        loop.only_while(~step[KERNEL].equals(0))
        seats, alone = least(step[THREADS], board[HELPERS] + 1), Variable(steps.like(1))
        with when(seats > 1):
            alone.set(board.update("xchg", _TAKEN, 1))
        with steps.builder.if_else(alone.get().equals(1).llvm) as (single, shared):
            with single:
                _call(step[KERNEL], step[TABLE], slots, step[LATER], step[FIRST], step[LAST])
            with shared:
                _post(board, step, slots, seats)
                _work(board, steps.like(0))
                _close(board)
        cursor.set(step.address + 8 * STEP_WORDS)


def _post(board: _Words, step: _Words, slots: Value, seats: Value) -> None:
    """Each seat starts on the same part of every kernel, which its cache may still hold from the last."""
    first, count = step[FIRST], step[LAST] - step[FIRST]
    for number in counted(seats.like(0), seats):
        seat = board.seat(number)
        seat[_NEXT], seat[_END] = (first + count * n // seats for n in (number, number + 1))
    board[_STEP], board[_SLOTS], board[_SEATS] = step.address, slots, seats
    board.update("add", _STATE, _TURN)
    for number in counted(seats.like(1), seats):
        seat = board.seat(number)
        with when(seat.update("xchg", _ASLEEP, 0).equals(1)):
            _python(seats.builder, "PyThread_release_lock", seat[BELL])


def _work(board: _Words, own: Value) -> None:
    """Take groups from our own seat until it has none, and then from each of the others."""
    step, slots, seats = _Words(board[_STEP]), board[_SLOTS], board[_SEATS]
    for number in counted(own, own + seats):
        seat = board.seat(number % seats)
        with Loop(own.builder) as loop:
            loop.only_while(seat[_NEXT] < seat[_END])  # looking is cheaper than taking
            group = seat.update("add", _NEXT, 1)
            loop.only_while(group < seat[_END])
            _call(step[KERNEL], step[TABLE], slots, step[LATER], group, group + 1)


def _close(board: _Words) -> None:
    """Let no more helpers in, and wait for those at work."""
    board.update("add", _STATE, _TURN)
    spins = Variable(board.address.like(0))
    with Loop(board.address.builder) as loop:
        loop.only_while((board[_STATE] & _TURN - 1) > 0)
        _spin(spins)
        with when(spins.get() > _PATIENCE):  # the helper may be waiting for this core
            _call(board.address.like(_address(_yielder())))
            spins.set(0)
    board[_TAKEN] = 0


def _serve(board: _Words, own: Value) -> None:
    """A helper's whole life. Missing a posting only leaves its part to the others."""
    seat, seen, spins = board.seat(own), Variable(own.like(0)), Variable(own.like(0))
    with Loop(own.builder):
        state = board[_STATE]
        with when(_is_open(state) & ~(state >> 32).equals(seen.get())):
            state = board.update("add", _STATE, 1)
            seen.set(state >> 32)
            with when(_is_open(state)), when(own < board[_SEATS]):
                _work(board, own)
                spins.set(0)
            board.update("sub", _STATE, 1)
        _spin(spins)
        with when((spins.get() % _POLITE).equals(0)):  # a thread with work may be waiting for this core
            _call(own.like(_address(_yielder())))
        with when(spins.get() > _PATIENCE):
            seat[_ASLEEP] = 1
            _python(own.builder, "PyThread_acquire_lock", seat[BELL], own.like(1))
            spins.set(0)


def _is_open(state: Value) -> Value:
    return (state & _TURN).equals(_TURN)


def _spin(spins: Variable) -> None:
    count = spins.get()
    spins.set(count + 1)
    module, machine = count.builder.module, platform.machine().lower()
    if machine in ("x86_64", "amd64"):
        name, arguments = "llvm.x86.sse2.pause", []
    elif machine in ("aarch64", "arm64"):
        name, arguments = "llvm.aarch64.isb", [I32(15)]
    else:
        return
    kind = ir.FunctionType(ir.VoidType(), [I32] * len(arguments))
    count.builder.call(module.globals.get(name) or ir.Function(module, kind, name), arguments)


def _call(address: Value, *arguments: Value) -> Value:
    """The result means nothing unless the function returns 64 bits."""
    builder, kind = address.builder, ir.FunctionType(I64, [I64] * len(arguments))
    function = builder.inttoptr(address.llvm, kind.as_pointer())
    return address.made(builder.call(function, [x.llvm for x in arguments]))


def _python(builder: Any, name: str, *arguments: Value) -> Value:
    """Call a function of Python's stable C interface."""
    return _call(Value.constant(builder, _address(getattr(ctypes.pythonapi, name))), *arguments)


def _yielder() -> Any:
    return ctypes.CDLL("kernel32").SwitchToThread if os.name == "nt" else ctypes.CDLL(None).sched_yield


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0
