"""Progress on stderr, for work that turns out to take long."""

from __future__ import annotations

import sys
from time import monotonic
from typing import Any

QUIET_SECONDS = 2.0  # work that ends sooner shows nothing
_LINE_SECONDS = 10.0  # between the lines of a log


class Progress:
    """A bar on a terminal, and a line now and then in a log. No thread draws it, to disturb no timing."""

    def __init__(self, title: str, unit: str) -> None:
        self._title, self._unit, self._due = title, unit, monotonic() + QUIET_SECONDS
        self._bar: Any = None

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def show(self, done: int, total: int, detail: str = "") -> None:
        if monotonic() < self._due:
            return
        from rich.console import Console  # slow to import

        if self._bar or (console := Console(stderr=True)).is_terminal:
            self._bar = self._bar or self._new_bar(console)
            text = f"{self._title}{detail}"
            self._bar.update(
                self._bar.task_ids[0], completed=done, total=total, description=text, refresh=True
            )
        else:
            print(f"{self._title}{detail}: {done} of {total} {self._unit} done", file=sys.stderr)
            self._due = monotonic() + _LINE_SECONDS

    @staticmethod
    def _new_bar(console: Any) -> Any:
        from rich import progress

        columns = "{task.description}", progress.BarColumn(20), progress.MofNCompleteColumn()
        bar = progress.Progress(*columns, console=console, transient=True, auto_refresh=False)
        bar.add_task("", total=None)
        bar.start()
        return bar
