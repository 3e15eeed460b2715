"""Waiting out a database or store that does not answer."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .errors import Unavailable

log = logging.getLogger(__name__)


class Outage:
    """Logs a lasting fault once, and not at every try."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._noted = False

    def note(self, error: Unavailable) -> None:
        if not self._noted:
            log.warning("%s: will try again. %s", self._subject, error.message)
        self._noted = True

    @contextmanager
    def tolerated(self) -> Iterator[None]:
        """For one pass of a background task, which must outlive any failure."""
        try:
            yield
        except Unavailable as error:
            self.note(error)
        except Exception:
            log.exception("%s: unexpected error", self._subject)
        else:
            self._noted = False


def every(seconds: float, task: Callable[[], object], stop: threading.Event) -> None:
    """Repeat a task in a thread of its own, through any failure, until `stop` is set."""

    def run() -> None:
        outage = Outage("Upkeep")
        while not stop.wait(seconds):
            with outage.tolerated():
                task()

    threading.Thread(target=run, name=task.__name__, daemon=True).start()
