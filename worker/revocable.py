"""Work that other threads can watch for missed deadlines, and can call off."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from ..jobs.outages import retrying

T = TypeVar("T")


class Revoked(Exception):
    """The work was called off, so whoever does it should stop and record nothing."""


class _Deadline(NamedTuple):
    stage: str
    seconds: float
    started_at: float


_NO_DEADLINE = _Deadline("", math.inf, 0)


class Revocable:
    """A piece of work with a flag that calls it off, and a deadline for each of its threads."""

    def __init__(self, job_id: str) -> None:
        self.id = job_id
        self.revoked = threading.Event()
        self._deadlines: dict[int, _Deadline] = {}

    @contextmanager
    def deadline(self, stage: str, seconds: float) -> Iterator[None]:
        """Make the work `overdue` if this thread spends longer than that in the block.

        An inner deadline suspends the outer one, which starts afresh afterwards.
        """
        thread = threading.get_ident()
        outer = self._deadlines.get(thread, _NO_DEADLINE)
        self._deadlines[thread] = _Deadline(stage, seconds, time.monotonic())
        try:
            yield
        finally:
            self._deadlines[thread] = outer._replace(started_at=time.monotonic())

    def overdue(self) -> str | None:
        """Return a message that names the stage which has missed its deadline, if one has."""
        for stage, seconds, started_at in list(self._deadlines.values()):
            if time.monotonic() - started_at > seconds:
                return f"The {stage} stage made no progress in {seconds:.0f} s"
        return None

    def raise_if_revoked(self) -> None:
        if self.revoked.is_set():
            raise Revoked

    def retrying(self, call: Callable[[], T], seconds: float = math.inf) -> T:
        """Repeat a call through an outage, for that long or until the work is revoked."""
        return retrying(self.id, call, seconds, self._sleep)

    def _sleep(self, seconds: float) -> None:
        self.revoked.wait(seconds)
        self.raise_if_revoked()
