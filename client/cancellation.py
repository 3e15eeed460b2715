"""Lets a call that runs in a thread for `AsyncClient` stop once its task has been cancelled."""

import threading
from concurrent.futures import CancelledError
from contextvars import ContextVar

_NEVER = threading.Event()
CANCELLED = ContextVar("cancelled", default=_NEVER)


def stop_if_cancelled(*, after: float = 0) -> None:
    """Sleeps for `after` seconds, and raises as soon as the task is cancelled."""
    if CANCELLED.get().wait(after):
        raise CancelledError
