"""Shows progress on stderr, as a bar on a terminal and as an occasional line in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ..output import note, printable

_FIRST_LINE_SECONDS = 2
_LINE_EVERY_SECONDS = 10


class Progress:
    """Shows what is reported to it until its `with` block ends."""

    def __init__(self) -> None:
        self._bar: Any = None
        self._stage = self._latest = self._printed = ""
        self._due = 0.0

    def __enter__(self) -> None:
        if sys.stderr.isatty():
            self._bar = _new_bar()
            self._task = self._bar.add_task("", total=None, tail="")
            self._bar.start()

    def __exit__(self, *exc_info: object) -> None:
        if self._bar:
            self._bar.stop()
        self._end_stage()

    def report(self, doing: str, done: int, total: int | None = None, detail: str = "") -> None:
        tail = f"{done:,}{'' if total is None else f'/{total:,}'}  {detail}".rstrip()
        if self._bar:
            fields = {"completed": done, "total": total, "tail": printable(tail)}
            self._bar.update(self._task, description=doing, **fields)
            return
        # In a log, a stage that is soon over prints nothing.
        now = time.monotonic()
        if doing != self._stage:
            self._end_stage()
            self._stage, self._due = doing, now + _FIRST_LINE_SECONDS
        self._latest = f"{doing}: {tail}"
        if now >= self._due:
            note(self._latest)
            self._due, self._printed = now + _LINE_EVERY_SECONDS, self._latest

    def _end_stage(self) -> None:
        """A stage that has printed a line also prints how it ended."""
        if self._printed not in ("", self._latest):
            note(self._latest)
        self._printed = ""


@contextmanager
def progress() -> Iterator[Callable[..., None]]:
    """Yields the `report` of a new `Progress`."""
    shown = Progress()
    with shown:
        yield shown.report


def _new_bar() -> Any:
    from rich import progress as bars
    from rich.console import Console

    stage = bars.TextColumn("{task.description}", markup=False)
    tail = bars.TextColumn("{task.fields[tail]}", markup=False)
    console = Console(stderr=True)
    return bars.Progress(stage, bars.BarColumn(24), tail, console=console, transient=True)
