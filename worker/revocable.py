"""Work that other threads watch, and may call off."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from ..jobs.outages import retrying

T = TypeVar("T")


class Revoked(Exception):
    """The task is over, so whoever works on it should stop and record nothing."""


class Task:
    def __init__(self, name: str) -> None:
        self.revoked = threading.Event()
        self._name = name
        self._deadlines: dict[int, tuple[str, float, float]] = {}

    @contextmanager
    def deadline(self, stage: str, seconds: float) -> Iterator[None]:
        """The task is `overdue` if this thread takes longer than that.

        An inner deadline suspends the outer one, which starts afresh afterwards.
        """
        thread = threading.get_ident()
        outer = self._deadlines.get(thread, ("", math.inf, 0))
        self._deadlines[thread] = stage, seconds, time.monotonic()
        try:
            yield
        finally:
            self._deadlines[thread] = *outer[:2], time.monotonic()

    def overdue(self) -> str | None:
        """Which stage has missed its deadline, in words."""
        for stage, seconds, since in list(self._deadlines.values()):
            if time.monotonic() - since > seconds:
                return f"The {stage} stage made no progress in {seconds:.0f} s"
        return None

    def require_held(self) -> None:
        if self.revoked.is_set():
            raise Revoked

    def retrying(self, call: Callable[[], T], seconds: float = math.inf) -> T:
        """Repeat a call through an outage, for that long or until the task is revoked."""
        return retrying(self._name, call, seconds, self._sleep)

    def _sleep(self, seconds: float) -> None:
        self.revoked.wait(seconds)
        self.require_held()
