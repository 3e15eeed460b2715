"""Waits out a database or store that does not answer."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from .errors import Broken, Unavailable

log = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 1.0


class Outage:
    """Logs a lasting fault once, and not at every try."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._logged = False

    def note(self, error: Unavailable | Broken) -> None:
        if not self._logged:
            log.warning("%s: will try again. %s", self._subject, error.message)
        self._logged = True

    @contextmanager
    def tolerated(self) -> Iterator[None]:
        """Log and swallow any error of one pass of a background task, which must go on."""
        try:
            yield
        except (Unavailable, Broken) as error:
            self.note(error)
        except Exception:
            log.exception("%s: unexpected error", self._subject)
        else:
            self._logged = False


def retrying(
    subject: str,
    call: Callable[[], T],
    seconds: float = math.inf,
    sleep: Callable[[float], object] = time.sleep,
) -> T:
    """Repeat a call through an outage, for up to `seconds`. `sleep` may raise, to stop early."""
    deadline = time.monotonic() + seconds
    pause = _FIRST_PAUSE_SECONDS
    outage = Outage(subject)
    while True:
        try:
            return call()
        except Unavailable as error:
            if time.monotonic() >= deadline:
                raise
            outage.note(error)
        sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def every(seconds: float, task: Callable[[], object], stop: threading.Event) -> None:
    """Repeat a task in a thread of its own, through any failure, until `stop` is set."""

    def run() -> None:
        outage = Outage("Upkeep")
        while not stop.wait(seconds):
            with outage.tolerated():
                task()

    threading.Thread(target=run, name=task.__name__, daemon=True).start()
