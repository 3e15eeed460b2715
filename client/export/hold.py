"""Keeps retention from deleting a batch's clips while they are being exported."""

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import Context

import httpx

from ...spec.errors import ReelqError
from ..errors import ApiError
from ..session import Session

_HOLD_SECONDS = 60
_RENEW_SECONDS = 5


@contextmanager
def holding(session: Session, batch_path: str) -> Iterator[None]:
    """If this process dies, the hold runs out by itself."""
    done, holder = threading.Event(), secrets.token_hex(8)

    def hold(seconds: float) -> None:
        path, query = f"{batch_path}/hold", {"seconds": seconds, "holder": holder}
        session.call("POST", path, httpx.Response.read, retry=False, params=query)

    def try_to_hold(seconds: float) -> None:
        with suppress(ReelqError):
            hold(seconds)

    def renew() -> None:
        while not done.wait(_RENEW_SECONDS):
            try_to_hold(_HOLD_SECONDS)

    try:
        hold(_HOLD_SECONDS)
    except ReelqError as error:
        # An export must also work while the database takes no writes, when nothing is deleted.
        if isinstance(error, ApiError) and error.status == 403:
            raise
    thread = threading.Thread(target=renew, name="hold", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        Context().run(try_to_hold, 0)  # In an empty context, even a cancelled task can call.
