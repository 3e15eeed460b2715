"""Submits a manifest as a batch, follows and controls the batch, and exports its clips."""

import math
import os
import re
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, get_args

from ..spec.actions import Actions
from ..spec.batch import (
    NAME_PATTERN,
    NAME_RULE,
    Batch,
    BatchPage,
    BatchRow,
    Outcome,
    Retried,
    RowPage,
)
from ..spec.errors import InvalidRequest
from ..spec.job import ACTIONS, Failure, Job
from ..spec.jsontext import brief
from .errors import ApiError, Unreachable
from .export.exporter import DELETED, DOWNLOAD_FAILED, Exported, export
from .export.folder import Format, local_folder
from .export.hold import holding
from .manifest import Manifest
from .manifest.submission import Changes, Forecast, OnProgress, Submission, Submitted, Upload
from .session import Model, Session

_POLL_SECONDS = 0.5
_ROWS_PER_PAGE = 200
_RETRY_TIMEOUT_SECONDS = 3600


def _no_progress(stage: str, done: int, total: int) -> None:
    pass


class Batches:
    """The methods of `client.batches`. Each finds its batch by name."""

    def __init__(
        self, session: Session, upload: Upload, download: Callable[[Job, Path], Path]
    ) -> None:
        self._session, self._upload, self._download = session, upload, download

    def submit(
        self,
        name: str,
        manifest: Manifest,
        *,
        skip_invalid: bool = False,
        reset_flags: bool = False,
        webhook_url: str | None = None,
        on_progress: OnProgress = _no_progress,
    ) -> Submitted:
        """Queues the manifest's new and changed rows, and closes the batch.

        The batch remembers the manifest's defaults and `num_outputs`, and applies those that a
        later manifest leaves out. `reset_flags` makes it forget the earlier ones.

        If a row is bad, this raises BadRows and queues nothing, unless `skip_invalid` is set. It
        waits for as long as the tenant's queue is full, and is safe to repeat after any failure.
        """
        try:
            submission = self._submission(name, manifest, reset_flags, on_progress)
        except (ApiError, Unreachable):
            if not skip_invalid:
                manifest.check()  # Bad rows can be reported without a server.
            raise
        return submission.send(name, self._upload, webhook_url, skip_invalid)

    def compare(
        self,
        name: str,
        manifest: Manifest,
        *,
        reset_flags: bool = False,
        on_progress: OnProgress = _no_progress,
    ) -> Changes:
        """What `submit` would do with the manifest's good rows. It changes nothing."""
        return self._submission(name, manifest, reset_flags, on_progress).compare()

    def estimate(
        self, manifest: Manifest, name: str | None = None, *, reset_flags: bool = False
    ) -> Forecast:
        """What all good rows would cost, in the pool and with the flags of the batch `name`.

        Rows that the model cannot run are added to the manifest's problems.
        """
        return self._submission(name, manifest, reset_flags, _no_progress).forecast()

    def get(self, name: str) -> Batch:
        """The batch as it is now."""
        return self._session.ask(Batch, "GET", _path(name))

    def list(self) -> Iterator[Batch]:
        """Your batches, newest first."""
        return self._pages(BatchPage, "/batches", {})

    def rows(self, name: str, *, status: Collection[Outcome] = ()) -> Iterator[BatchRow]:
        """The batch's rows in the order of submission. `status` picks ended rows by outcome."""
        return self._pages(RowPage, f"{_path(name)}/rows", {"status": [*status]})

    def wait(
        self,
        name: str,
        *,
        timeout: float = math.inf,
        on_update: Callable[[Batch], None] = lambda batch: None,
    ) -> Batch:
        """Waits until the batch is completed or cancelled, and returns it.

        Raises TimeoutError after `timeout` seconds.
        """
        deadline = time.monotonic() + timeout
        while True:
            on_update(batch := self.get(name))
            if batch.status in ("completed", "cancelled"):
                return batch
            if time.monotonic() >= deadline:
                raise TimeoutError(f"Batch {name} is still {batch.status} after {timeout:g} s")
            time.sleep(_POLL_SECONDS)

    def pause(self, name: str) -> Batch:
        """Starts no more of the batch's jobs until `resume`. Running jobs finish."""
        return self._session.ask(Batch, "POST", f"{_path(name)}/pause")

    def resume(self, name: str) -> Batch:
        """Lets a paused batch run again."""
        return self._session.ask(Batch, "POST", f"{_path(name)}/resume")

    def cancel(self, name: str) -> Batch:
        """Cancels every row that has not ended. Finished clips stay."""
        return self._session.ask(Batch, "POST", f"{_path(name)}/cancel")

    def retry(self, name: str, *, reseed: bool = False) -> Retried:
        """Queues failed and cancelled rows again; with `reseed`, blank and frozen ones too."""
        path, query = f"{_path(name)}/retry", {"reseed": reseed}
        return self._session.ask(
            Retried, "POST", path, params=query, timeout=_RETRY_TIMEOUT_SECONDS
        )

    def export(
        self,
        name: str,
        folder: str | os.PathLike[str],
        *,
        format: Format = "videofolder",
        include_flagged: bool | None = None,
        shard_size: int | None = None,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Exported:
        """Brings `folder` up to date with the rows that have ended, fetching only what it lacks.

        A clip stays in the folder until its row's new clip has arrived, even if the server has
        deleted it. Blank and frozen clips are added if `include_flagged` is True, removed if it
        is False, and otherwise left as they are. `shard_size` is the most rows in one shard of a
        webdataset.
        """
        path = local_folder(folder)
        with holding(self._session, _path(name)):
            batch, rows = self.get(name), self.rows(name, status=get_args(Outcome))

            def report(done: int) -> None:
                on_progress(done, max(done, batch.rows - batch.unfinished))

            fetchers = self._try_download, self._try_actions
            return export(batch, rows, *fetchers, path, format, shard_size, include_flagged, report)

    def _try_download(self, job: Job, path: Path) -> Failure | None:
        try:
            self._download(job, path)
        except ApiError as error:
            return self._why_missing(job, error)
        return None

    def _try_actions(self, job: Job) -> Actions | Failure:
        try:
            return self._session.ask(Actions, "GET", f"/jobs/{job.id}/artifacts/{ACTIONS}")
        except ApiError as error:
            return self._why_missing(job, error)

    def _why_missing(self, job: Job, error: ApiError) -> Failure:
        if error.status != 404 and error.code != "checksum_mismatch":
            raise error  # The other clips would fail in the same way.
        if self._find(Job, f"/jobs/{job.id}") is None:
            return DELETED
        return Failure(code=DOWNLOAD_FAILED, message=error.message)

    def _submission(
        self, name: str | None, manifest: Manifest, reset_flags: bool, report: OnProgress
    ) -> Submission:
        existing = None if name is None else self._find(Batch, _path(name))
        return Submission(self._session, manifest, existing, reset_flags, report)

    def _find(self, model: type[Model], path: str) -> Model | None:
        try:
            return self._session.ask(model, "GET", path)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def _pages(
        self, kind: type[BatchPage | RowPage], path: str, query: dict[str, Any]
    ) -> Iterator[Any]:
        query["limit"] = _ROWS_PER_PAGE
        while True:
            page = self._session.ask(kind, "GET", path, params=query)
            yield from page.data
            if page.next_cursor is None:
                return
            query["cursor"] = page.next_cursor


def check_name(name: str) -> str:
    if not re.fullmatch(NAME_PATTERN, name):
        raise InvalidRequest(f"name: {brief(name)} cannot name a batch; use {NAME_RULE}")
    return name


def _path(name: str) -> str:
    return f"/batches/{check_name(name)}"
