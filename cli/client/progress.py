"""Shows progress on stderr, as a bar on a terminal and as an occasional line in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..output import note, printable

Report = Callable[..., None]
_LINE_EVERY_SECONDS = 10


@contextmanager
def progress() -> Iterator[Report]:
    """Yields `report(doing, done, total=None, detail="")`."""
    if sys.stderr.isatty():
        yield from _bar()
    else:
        yield _lines()


def _bar() -> Iterator[Report]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(24)
    tail = TextColumn("{task.fields[tail]}", markup=False)
    with Progress(*columns, tail, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None, tail="")

        def report(doing: str, done: int, total: int | None = None, detail: str = "") -> None:
            tail = printable(_tail(done, total, detail))
            bar.update(task, description=doing, completed=done, total=total, tail=tail)

        yield report


def _lines() -> Report:
    last_doing, last_time = None, time.monotonic()

    def report(doing: str, done: int, total: int | None = None, detail: str = "") -> None:
        nonlocal last_doing, last_time
        if doing != last_doing or time.monotonic() - last_time > _LINE_EVERY_SECONDS:
            last_doing, last_time = doing, time.monotonic()
            note(f"{doing}: {_tail(done, total, detail)}")

    return report


def _tail(done: int, total: int | None, detail: str) -> str:
    return f"{done:,}{'' if total is None else f'/{total:,}'}  {detail}".rstrip()
