"""Shows progress on stderr, as a bar on a terminal and as an occasional line in a log."""

import sys
import time
from typing import TYPE_CHECKING, Self

from ..output import note, printable

if TYPE_CHECKING:
    import rich.progress

_FIRST_LINE_SECONDS = 2
_LINE_EVERY_SECONDS = 10


class ProgressDisplay:
    """Shows what is reported to it until its `with` block ends."""

    def __init__(self) -> None:
        self._bar: rich.progress.Progress | None = None
        self._stage = ""
        self._latest_line = self._printed_line = ""
        self._next_line_at = 0.0

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            self._bar = _new_bar()
            self._task = self._bar.add_task("", total=None, tail="")
            self._bar.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._bar:
            self._bar.stop()
        self._end_stage()

    def report(self, stage: str, done: int, total: int | None = None, detail: str = "") -> None:
        count = f"{done:,}" if total is None else f"{done:,}/{total:,}"
        tail = f"{count}  {detail}".rstrip()
        if self._bar:
            self._bar.update(
                self._task, description=stage, completed=done, total=total, tail=printable(tail)
            )
            return
        # In a log, a stage that is soon over prints nothing.
        now = time.monotonic()
        if stage != self._stage:
            self._end_stage()
            self._stage = stage
            self._next_line_at = now + _FIRST_LINE_SECONDS
        self._latest_line = f"{stage}: {tail}"
        if now >= self._next_line_at:
            note(self._latest_line)
            self._printed_line = self._latest_line
            self._next_line_at = now + _LINE_EVERY_SECONDS

    def _end_stage(self) -> None:
        """Print how a stage ended, if it has printed an earlier line."""
        if self._printed_line not in ("", self._latest_line):
            note(self._latest_line)
        self._printed_line = ""


def _new_bar() -> "rich.progress.Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    stage = TextColumn("{task.description}", markup=False)
    tail = TextColumn("{task.fields[tail]}", markup=False)
    return Progress(stage, BarColumn(24), tail, console=Console(stderr=True), transient=True)
