"""Keeps retention from deleting a batch's clips while they are being exported."""

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import Context

import httpx

from ...spec.errors import ReelqError
from ..session import Session

_HOLD_SECONDS = 60
_RENEW_SECONDS = 5


@contextmanager
def holding(session: Session, batch_path: str) -> Iterator[None]:
    """If this process dies, the hold runs out by itself."""
    done, holder = threading.Event(), secrets.token_hex(8)

    def hold(seconds: float) -> None:
        # An export must also work while the server's database takes no writes.
        with suppress(ReelqError):
            path, query = f"{batch_path}/hold", {"seconds": seconds, "holder": holder}
            session.call("POST", path, httpx.Response.read, retry=False, params=query)

    def renew() -> None:
        while not done.wait(_RENEW_SECONDS):
            hold(_HOLD_SECONDS)

    hold(_HOLD_SECONDS)
    thread = threading.Thread(target=renew, name="hold", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        Context().run(hold, 0)  # In an empty context, even a cancelled task makes this call.
