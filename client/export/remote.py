"""The batch on the server, as an export reads it."""

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from pathlib import Path
from typing import get_args

import httpx

from ...spec.actions import Actions
from ...spec.batch import Batch, BatchRow, RowFilter, RowKind
from ...spec.errors import ReelqError
from ...spec.job import ACTIONS, VIDEO, Failure, Job
from ...spec.review import Rejection
from ..errors import ApiError
from ..review import Review
from ..session import Session
from ..submission.plan import fetch_flags
from .samples import Sample, is_attachment
from .selection import DELETED

DOWNLOAD_FAILED = "download_failed"
_HOLD_SECONDS = 60
RENEW_SECONDS = 5


class RemoteBatch:
    """Reads a batch's rows, and fetches their jobs' files."""

    def __init__(self, session: Session, batch: Batch) -> None:
        self.batch = batch
        self._session = session
        self._review = Review(session, batch.name)

    def ended_rows(self) -> Iterator[BatchRow]:
        return self._review.rows(RowFilter(status=list(get_args(RowKind))))

    def rejections(self) -> Iterator[Rejection]:
        return self._review.rejections()

    def untyped_columns(self) -> list[str]:
        flags = fetch_flags(self._session, self.batch.name)
        return flags.untyped_columns if flags else []

    def download(self, sample: Sample, name: str, path: Path) -> Failure | None:
        """Save one of a sample's files, or return why this one file cannot be had."""
        try:
            self._session.download(sample.route_of(name), sample.files[name].sha256, path)
        except ApiError as error:
            return self._failure_for(sample.job_id, error)
        return None

    def has_file(self, sample: Sample, name: str) -> bool:
        """Whether the sample's job still exists, and the store still has that file of it."""
        # An attachment may outlive its job on the server, but not for long.
        needed = [name, VIDEO] if is_attachment(name) else [name]
        return all(self._session.has_file(sample.route_of(file)) for file in needed)

    def actions(self, job_id: str) -> Actions | Failure:
        try:
            return self._session.ask(Actions, "GET", f"/jobs/{job_id}/artifacts/{ACTIONS}")
        except ApiError as error:
            return self._failure_for(job_id, error)

    def _failure_for(self, job_id: str, error: ApiError) -> Failure:
        """Explain an error that concerns only one job's file, and raise any other."""
        if error.status != 404 and error.code != "checksum_mismatch":
            raise error  # The other clips would fail in the same way.
        if self._session.find(Job, f"/jobs/{job_id}") is None:
            return DELETED
        return Failure(code=DOWNLOAD_FAILED, message=error.message)


@contextmanager
def holding(session: Session, batch_path: str) -> Iterator[None]:
    """Keep retention from deleting a batch's clips. If this process dies, the hold runs out."""
    done, holder = threading.Event(), secrets.token_hex(8)

    def hold(seconds: float) -> None:
        path, query = f"{batch_path}/hold", {"seconds": seconds, "holder": holder}
        session.call("POST", path, httpx.Response.read, retry=False, params=query)

    def try_to_hold(seconds: float) -> None:
        with suppress(ReelqError):
            hold(seconds)

    def renew() -> None:
        while not done.wait(RENEW_SECONDS):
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
