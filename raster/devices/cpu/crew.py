"""The process's helper threads, and lists of kernels for them and the caller to run."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from raster.codegen.kernel import STOP
from raster.devices.base import Launcher
from raster.devices.cpu import crew_code, objects
from raster.devices.cpu.crew_code import BELL, HELPERS, LINE_WORDS

_MOST_SEATS = 1024
_METH_FASTCALL = 0x80
_LOOK_SECONDS = 0.05  # a signal that another thread receives does not end a wait

_calloc = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(
    ("PyMem_RawCalloc", ctypes.pythonapi)
)
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class _Method(ctypes.Structure):
    """Python's PyMethodDef."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class Step(NamedTuple):
    """Some groups of a kernel, in the call's iteration plus `later`."""

    code: objects.Code
    table: array[int]
    later: int
    first: int
    last: int
    threads: int

    def words(self) -> tuple[int, ...]:
        return self.code.address, self.table.buffer_info()[0], *self[2:]


class Crew:
    """Helpers start as they are needed and never end, so the board and its code are never freed."""

    def __init__(self) -> None:
        address = _calloc(_MOST_SEATS + 2, 8 * LINE_WORDS)
        address += -address % (8 * LINE_WORDS)
        self._board = (ctypes.c_int64 * ((_MOST_SEATS + 1) * LINE_WORDS)).from_address(address)
        run, serve, launch = objects.permanent(crew_code.assembly(address), "run", "serve", "launch")
        # Python reads this as it frees a launcher, which may be after this module has gone.
        self._method = _calloc(1, ctypes.sizeof(_Method))
        method = _Method.from_address(self._method)
        method.name, method.function, method.flags = b"launch", launch, _METH_FASTCALL
        # ctypes releases the GIL around both.
        self._run, self._serve = ctypes.CFUNCTYPE(None)(run), ctypes.CFUNCTYPE(None, ctypes.c_int64)(serve)
        self._disband()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._disband)

    def launcher(self, steps: Iterable[Step]) -> Launcher:
        """An interrupt arrives once all the steps are done, when no helper still uses the caller's memory."""
        steps = list(steps)
        run: Launcher = _builtin(self._method, (_listed(steps), steps), None)
        threads = max(step.threads for step in steps)

        def launch(slots: list[int], stream: int) -> None:
            if self._threads < threads:
                self._hire(threads)
            run(slots, stream)

        return run if threads == 1 else launch

    def run_interruptibly(self, step: Step, slots: list[int]) -> None:
        """Another thread stands in for the caller, which waits where Python can run signal handlers."""
        self._hire(step.threads)
        words = (ctypes.c_uint64 * len(slots))(*slots)
        busy, done = threading.Lock(), threading.Event()

        def work() -> None:
            with busy:
                if not words[STOP]:
                    self._run(_listed([step]), words)
            done.set()

        try:
            try:
                threading.Thread(target=work, name="raster-call", daemon=True).start()
            except RuntimeError:  # no more threads to be had
                work()
            while not done.wait(_LOOK_SECONDS):
                pass
        finally:
            words[STOP] = 1
            _wait_for(busy)

    def _disband(self) -> None:
        ctypes.memset(self._board, 0, ctypes.sizeof(self._board))
        self._threads, self._hiring = 1, threading.Lock()

    def _hire(self, threads: int) -> None:
        with self._hiring, suppress(RuntimeError):  # no more threads to be had: go on with fewer
            while (seat := self._threads) < min(threads, _MOST_SEATS) and not sys.is_finalizing():
                self._threads += 1  # first, so that an interrupt never leaves two helpers on one seat
                bell = self._board[(seat + 1) * LINE_WORDS + BELL] = _new_lock()
                _acquire(bell, 1)
                threading.Thread(target=self._serve, args=(seat,), name="raster-cpu", daemon=True).start()
                self._board[HELPERS] = seat


def _listed(steps: Sequence[Step]) -> bytes:
    return array("Q", [*(word for step in steps for word in step.words()), 0]).tobytes()


def _wait_for(busy: threading.Lock) -> None:
    """Even if interrupted again, since the kernel uses the caller's memory."""
    try:
        with busy:
            pass
    except BaseException:
        _wait_for(busy)
        raise


crew = Crew()
