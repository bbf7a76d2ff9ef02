"""The process's helper threads, and lists of kernels for them and the caller to run."""

import ctypes
import os
import sys
import threading
from array import array
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from struct import Struct
from typing import NamedTuple

from raster.devices.base import Launcher
from raster.devices.cpu import crew_code, objects
from raster.devices.cpu.crew_code import BELL, HELPERS, LINE_WORDS

_MOST_SEATS = 1024

_calloc = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(
    ("PyMem_RawCalloc", ctypes.pythonapi)
)
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)


class Step(NamedTuple):
    """Some groups of a kernel, in the call's iteration plus `later`."""

    code: objects.Code
    table: "array[int]"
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
        run, serve = objects.permanent(crew_code.assembly(address), "run", "serve")
        # ctypes releases the GIL around both. Left undeclared, bytes are passed sooner.
        self._run, self._serve = ctypes.CFUNCTYPE(None)(run), ctypes.CFUNCTYPE(None, ctypes.c_int64)(serve)
        self._disband()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._disband)

    def launcher(self, steps: Iterable[Step]) -> Launcher:
        """An interrupt arrives once all the steps are done, when no helper still uses the caller's memory."""
        steps, run = list(steps), self._run
        listed = array("Q", [*(word for step in steps for word in step.words()), 0]).tobytes()
        threads = max(step.threads for step in steps)

        def launch(slots: list[int], stream: int, _alive: object = steps) -> None:
            if self._threads < threads:
                self._hire(threads)
            run(listed, _packer(len(slots))(*slots))

        return launch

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


@cache
def _packer(count: int) -> Callable[..., bytes]:
    return Struct(f"{count}Q").pack


crew = Crew()
