"""Sending a manifest to a batch: the server's own checks, then the uploads, then the rows."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from ...spec.batch import MAX_BYTES_A_CALL, MAX_ROWS_A_CALL, Batch, Estimate, RowsTaken
from ...spec.errors import ReelqError
from ..errors import ApiError
from ..session import Session
from .manifest import Manifest

_BYTES_A_CALL = MAX_BYTES_A_CALL // 4  # Leaves room for the defaults and for one outsize row.
_SHAPES_A_CALL = 200
_UPLOADS_AT_ONCE = 4
_FILES_IN_HAND = 32

Upload = Callable[[str], str]
OnProgress = Callable[[str, int, int], None]
"""Is told what is going on, how much of it is done, and of how much."""


@dataclass(frozen=True)
class Forecast:
    model: str
    gpu_hours: float
    bytes: int
    measured: bool
    """Whether the pool's own recent jobs set the scale, and not nominal H100 figures."""


@dataclass(frozen=True)
class Submitted:
    batch: Batch
    added: int
    changed: int
    unchanged: int
    skipped: int
    """Bad rows."""
    others: int
    """Rows of the batch that this manifest does not have. They stay."""


class Submission:
    def __init__(
        self, session: Session, upload: Upload, manifest: Manifest, existing: Batch | None
    ) -> None:
        self._upload = upload
        self._session, self._manifest, self._spool = session, manifest, manifest._spool
        self._destination = manifest._destination
        if existing:
            self._destination = {"pool": existing.pool} | self._destination

    def forecast(self) -> Forecast:
        """Also marks as bad the rows that the server's model cannot run."""
        shapes, refusals = self._spool.shapes(), []
        seconds, size = 0.0, 0
        while True:
            some = list(itertools.islice(shapes, _SHAPES_A_CALL))
            body = self._destination | {"requests": [request for _, request, _ in some]}
            answer = self._session.ask(Estimate, "POST", "/batches/estimate", json=body)
            for (shape, _, clips), cost in zip(some, answer.data, strict=True):
                seconds, size = seconds + clips * cost.gpu_seconds, size + clips * cost.bytes
                if cost.error:
                    refusals.append((shape, cost.error.message))
            if len(some) < _SHAPES_A_CALL:
                break
        for refusal in refusals:
            self._spool.note_refusal(*refusal)
        return Forecast(answer.model, seconds / 3600, size, answer.measured)

    def send(
        self, name: str, webhook_url: str | None, skip_invalid: bool, report: OnProgress
    ) -> Submitted:
        self._prepare(skip_invalid, report)
        new = {"name": name, "webhook_url": webhook_url} | self._destination
        before = self._session.ask(Batch, "POST", "/batches", json=new)
        total = self._send_rows(f"/batches/{name}/rows", report)
        after = self._session.ask(Batch, "POST", f"/batches/{name}/close")
        # From the batch's own counts, since a call that was repeated finds its rows unchanged.
        added = after.rows - before.rows + max(before.counts.deleted - after.counts.deleted, 0)
        changed = after.superseded - before.superseded
        unchanged = max(total - added - changed, 0)
        return Submitted(
            after, added, changed, unchanged, self._manifest.bad_rows, after.rows - total
        )

    def _prepare(self, skip_invalid: bool, report: OnProgress) -> None:
        """Find every bad row before any is queued, by the cheapest steps first."""

        def stop_if_bad() -> None:
            if not skip_invalid or not self._manifest:
                self._manifest.check()

        self.forecast()
        stop_if_bad()
        if files := self._spool.files_to_upload():
            self._upload_all(files, report)
            self.forecast()
            stop_if_bad()

    def _upload_all(self, files: list[str], report: OnProgress) -> None:
        with ThreadPoolExecutor(_UPLOADS_AT_ONCE) as threads:
            for start in range(0, len(files), _FILES_IN_HAND):
                some = files[start : start + _FILES_IN_HAND]
                report("Uploading", start, len(files))
                for file, result in zip(some, threads.map(self._try_upload, some), strict=True):
                    if isinstance(result, str):
                        self._spool.note_upload(file, result)
                    else:
                        self._spool.note_refusal(file, f"input: {Path(file).name}: {result}")

    def _try_upload(self, file: str) -> str | ReelqError:
        try:
            return self._upload(file)
        except OSError as error:
            return ReelqError(f"cannot be read: {error.strerror}")
        except ApiError as error:
            if error.status not in (413, 422):
                raise
            return error

    def _send_rows(self, path: str, report: OnProgress) -> int:
        total, done = len(self._manifest), 0
        start = b'{"defaults":%b,"rows":[' % to_json(self._manifest._shared)

        def say_why(cause: ReelqError) -> None:
            report("Waiting for room" if cause.code == "queue_full" else "Retrying", done, total)

        for rows in _in_calls(self._spool.clips()):
            report("Queueing", done, total)
            self._post_when_there_is_room(path, start + b",".join(rows) + b"]}", say_why)
            done += len(rows)
        report("Queueing", done, total)
        return total

    def _post_when_there_is_room(
        self, path: str, body: bytes, on_wait: Callable[[ReelqError], None]
    ) -> RowsTaken:
        """A full queue may take days to drain, so this outlasts the session's own patience."""
        headers = {"Content-Type": "application/json"}
        while True:
            try:
                return self._session.ask(
                    RowsTaken, "POST", path, content=body, headers=headers, on_wait=on_wait
                )
            except ApiError as error:
                if error.status != 429:
                    raise
                on_wait(error)
                time.sleep(1)


def _in_calls(clips: Iterable[dict[str, Any]]) -> Iterator[list[bytes]]:
    rows: list[bytes] = []
    size = 0
    for clip in clips:
        rows.append(to_json(clip))
        size += len(rows[-1])
        if len(rows) == MAX_ROWS_A_CALL or size >= _BYTES_A_CALL:
            yield rows
            rows, size = [], 0
    if rows:
        yield rows
