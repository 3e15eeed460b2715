"""Batches: submitting a manifest, following and steering the batch, and exporting its clips."""

import math
import os
import re
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, get_args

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
from ..spec.jsontext import brief
from .errors import ApiError
from .export.exporter import Download, Exported, export
from .export.folder import Format
from .manifest import Manifest
from .manifest.submission import Forecast, OnProgress, Submission, Submitted, Upload
from .session import Session

_POLL_SECONDS = 0.5
_ROWS_A_PAGE = 200
_RETRY_TIMEOUT_SECONDS = 3600


class Batches:
    """`client.batches`. A batch is known by its name."""

    def __init__(self, session: Session, upload: Upload, download: Download) -> None:
        self._session, self._upload, self._download = session, upload, download

    def submit(
        self,
        name: str,
        manifest: Manifest,
        *,
        skip_invalid: bool = False,
        webhook_url: str | None = None,
        on_progress: OnProgress = lambda doing, done, total: None,
    ) -> Submitted:
        """Queues the rows that the batch lacks or has in another form, and closes it.

        Raises BadRows before anything is queued, unless told to skip them. Waits for as long as
        the tenant's queue is full. Safe to run again after any failure.
        """
        if not skip_invalid:
            manifest.check()
        submission = Submission(self._session, self._upload, manifest, self._find(name))
        return submission.send(name, webhook_url, skip_invalid, on_progress)

    def estimate(self, manifest: Manifest, name: str | None = None) -> Forecast:
        """What all good rows would cost. Adds those that the model cannot run to the problems."""
        return Submission(
            self._session, self._upload, manifest, self._find(name) if name else None
        ).forecast()

    def get(self, name: str) -> Batch:
        return self._session.ask(Batch, "GET", _path(name))

    def list(self) -> Iterator[Batch]:
        """Your batches, newest first."""
        return self._pages(BatchPage, "/batches", {})

    def rows(self, name: str, *, status: Collection[Outcome] = ()) -> Iterator[BatchRow]:
        """Its rows in the order of submission, or just those that ended in one of these ways."""
        return self._pages(RowPage, f"{_path(name)}/rows", {"status": [*status]})

    def wait(
        self,
        name: str,
        *,
        timeout: float = math.inf,
        on_update: Callable[[Batch], None] = lambda batch: None,
    ) -> Batch:
        """The batch once it is completed or cancelled. Raises TimeoutError after `timeout` s."""
        deadline = time.monotonic() + timeout
        while True:
            on_update(batch := self.get(name))
            if batch.status in ("completed", "cancelled"):
                return batch
            if time.monotonic() >= deadline:
                raise TimeoutError(f"Batch {name} is still {batch.status} after {timeout:g} s")
            time.sleep(_POLL_SECONDS)

    def pause(self, name: str) -> Batch:
        """Starts none of its jobs until `resume`. Those that run go on to their end."""
        return self._session.ask(Batch, "POST", f"{_path(name)}/pause")

    def resume(self, name: str) -> Batch:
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
        include_flagged: bool = False,
        shard_size: int | None = None,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Exported:
        """Brings `folder` up to date with the rows that have ended, fetching only what it lacks.

        `shard_size` is the most rows in a shard of a webdataset.
        """
        batch, rows = self.get(name), self.rows(name, status=get_args(Outcome))

        def report(done: int) -> None:
            on_progress(done, max(done, batch.rows - batch.unfinished))

        return export(
            batch, rows, self._download, Path(folder), format, shard_size, include_flagged, report
        )

    def _find(self, name: str) -> Batch | None:
        try:
            return self.get(name)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def _pages(
        self, kind: type[BatchPage | RowPage], path: str, query: dict[str, Any]
    ) -> Iterator[Any]:
        query["limit"] = _ROWS_A_PAGE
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
