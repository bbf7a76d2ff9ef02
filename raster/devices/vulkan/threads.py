"""Sharing a long copy on the host among Python threads."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

_SLICES_A_THREAD = 4

Work = Callable[[int, int], None]  # does the groups from the first up to the second, without the GIL


def share(work: Work, groups: int, threads: int) -> None:
    _helpers.run(_Job(work, groups, threads))


class _Job:
    """One copy, as slices of its groups that threads take until none is left."""

    def __init__(self, work: Work, groups: int, threads: int) -> None:
        self._work, self.threads = work, threads
        slices = min(groups, threads * _SLICES_A_THREAD)
        self._slices = deque((groups * n // slices, groups * (n + 1) // slices) for n in range(slices))
        self._helping: list[threading.Lock] = []  # one for each helper, held while it works

    def work(self) -> None:
        with suppress(IndexError):
            while True:
                self._work(*self._slices.popleft())

    def help(self) -> None:
        with (busy := threading.Lock()):
            self._helping.append(busy)
            self.work()

    def finish(self) -> None:
        """Wait for the slices that helpers have begun, even if interrupted: they use the caller's memory."""
        try:
            self._slices.clear()
            for busy in self._helping:
                with busy:
                    pass
        except BaseException:
            self.finish()
            raise


class _Helpers:
    """Threads started as they are needed. The caller works too, so a copy never waits for a free one."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._jobs: SimpleQueue[_Job] = SimpleQueue()
        self._started = 0
        self._starting = threading.Lock()

    def run(self, job: _Job) -> None:
        if self._started < job.threads - 1:
            self._start(job.threads - 1)
        try:
            for _ in range(min(self._started, job.threads - 1)):
                self._jobs.put(job)
            job.work()
        finally:
            job.finish()

    def _start(self, wanted: int) -> None:
        with self._starting, suppress(RuntimeError):  # no more threads to be had: go on with fewer
            while self._started < wanted and not sys.is_finalizing():
                threading.Thread(target=self._serve, name="raster-copy", daemon=True).start()
                self._started += 1

    def _serve(self) -> None:
        while True:
            self._jobs.get().help()


_helpers = _Helpers()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_helpers.reset)
