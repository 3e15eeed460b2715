"""Previews a submission, or applies it: first the checks, then the uploads, then the rows."""

import functools
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...spec.batch import Batch, RowsTaken
from ...spec.errors import InvalidRequest, ReelqError
from ...spec.request import RELEASE
from ...spec.upload import UploadedFile, inputs_of, with_inputs
from ..calls import JSON, body_of, in_calls
from ..errors import ApiError
from ..folders import as_one_file, files_in
from ..manifest.files import expected_attachment_id, is_upload, is_url, upload_id
from ..review import Review
from ..session import Session, stop_if_cancelled
from .estimate import Forecast, Pricing
from .plan import Changes, OnProgress, Steps, SubmissionPlan

Uploader = Callable[[str], str]

_UPLOADS_AT_ONCE = 4
_UPLOADS_BETWEEN_REPORTS = 32


@dataclass(frozen=True)
class Preview(Changes):
    """What a submission would change, and what it would cost."""

    forecast: Forecast


@dataclass(frozen=True)
class Submitted(Changes):
    """What a submission has changed, and the batch afterwards."""

    batch: Batch


def preview(session: Session, plan: SubmissionPlan, prune: bool, report: OnProgress) -> Preview:
    """Work out what `Submission.send` would do, and upload and change nothing."""
    pricing = Pricing(session, plan.table, plan.destination, probe=True)
    changes, steps = plan.compare(prune, report)
    return Preview(**vars(changes), forecast=pricing.forecast(steps.to_render))


@dataclass(frozen=True)
class Submission:
    """The sending of one plan to the batch `name`."""

    session: Session
    name: str
    plan: SubmissionPlan
    upload: Uploader
    report: OnProgress

    def send(
        self, webhook_url: str | None, skip_invalid: bool, prune: bool, paused: bool
    ) -> Submitted:
        """Check and upload, queue the rows that change, and close the batch."""
        if prune and skip_invalid:
            raise InvalidRequest("A skipped row would be pruned; pass --prune or --skip-invalid")
        self._prepare(skip_invalid)
        changes, steps = self.plan.compare(prune, self.report)
        new = {"name": self.name, "webhook_url": webhook_url, "flags": self._flags_to_remember()}
        # From here until it is closed, the batch says that it is incomplete.
        self.session.ask(Batch, "POST", "/batches", json=new | self.plan.destination)
        if paused:
            self.session.ask(Batch, "POST", f"/batches/{self.name}/pause")
        self._apply(steps)
        batch = self.session.ask(Batch, "POST", f"/batches/{self.name}/close")
        return Submitted(**vars(changes), batch=batch)

    def _prepare(self, skip_invalid: bool) -> None:
        """Find every bad row before any row is queued, taking the cheapest steps first."""
        manifest, table = self.plan.manifest, self.plan.table

        def stop_if_bad() -> None:
            if not skip_invalid or len(manifest) == 0:
                manifest.check()

        stop_if_bad()
        Pricing(self.session, table, self.plan.destination, probe=False)
        stop_if_bad()
        rows = table.rows
        if files := rows.files_to_upload():
            for file, result in self._send_all("Uploading", files, self._upload_if_new):
                if isinstance(result, str):
                    rows.note_upload(file, result)
                else:
                    rows.note_bad_file(file, f"input: {Path(file).name}: {result}")
            Pricing(self.session, table, self.plan.destination, probe=False)
            stop_if_bad()
        if files := rows.files_to_attach():
            for file, result in self._send_all("Attaching", files, self._attach_if_new):
                if isinstance(result, str):
                    rows.note_attachment(file, result)
                else:
                    rows.note_bad_attachment(file, f"attach: {Path(file).name}: {result}")
            stop_if_bad()

    def _send_all(
        self, stage: str, files: list[str], send: Uploader
    ) -> Iterator[tuple[str, str | ReelqError]]:
        """Send some files at a time, and yield each with its id or its error."""
        with ThreadPoolExecutor(_UPLOADS_AT_ONCE) as threads:
            for start in range(0, len(files), _UPLOADS_BETWEEN_REPORTS):
                chunk = files[start : start + _UPLOADS_BETWEEN_REPORTS]
                self.report(stage, start, len(files))
                results = threads.map(functools.partial(_try_to_send, send), chunk)
                yield from zip(chunk, results, strict=True)
        self.report(stage, len(files), len(files))

    def _attach_if_new(self, file: str) -> str:
        with as_one_file(Path(file), files_in) as path:
            if self.plan.batch:
                known = expected_attachment_id(self.plan.batch.tenant, str(path))
                if self.session.has_file(f"/uploads/{known}"):
                    return known
            with path.open("rb") as content:
                form = {"files": {"file": ("attachment", content)}, "timeout": 300}
                return self.session.ask(UploadedFile, "POST", "/attachments", **form).id

    def _upload_if_new(self, file: str) -> str:
        if is_upload(file):
            return file
        batch = self.plan.batch
        # The server measures an earlier release's upload anew when it gets the file again.
        if is_url(file) or batch is None or batch.release < RELEASE:
            return self.upload(file)
        with as_one_file(Path(file)) as path:
            known = upload_id(batch.tenant, path)
            return known if self.session.has_file(f"/uploads/{known}") else self.upload(str(path))

    def _flags_to_remember(self) -> dict[str, Any]:
        flags = self.plan.table.flags.model_dump()
        files = inputs_of(flags["defaults"])
        # The next submission may come from another machine, so a file is remembered by its id.
        results = {name: _try_to_send(self._upload_if_new, file) for name, file in files.items()}
        ids = {name: result for name, result in results.items() if isinstance(result, str)}
        flags["defaults"] = with_inputs(flags["defaults"], ids)
        for name in results.keys() - ids:
            flags["defaults"].pop(name if name in flags["defaults"] else "controls", None)
        if earlier := self.plan.remembered:  # The batch may keep rows of earlier files.
            flags["untyped_columns"] = sorted({*flags["untyped_columns"], *earlier.untyped_columns})
        return flags

    def _apply(self, steps: Steps) -> None:
        done, total = 0, sum(steps.to_send)
        for rows in in_calls(itertools.compress(self.plan.table.rows.clips(), steps.to_send)):
            self.report("Queueing", done, total)
            self.queue_rows(rows, functools.partial(self._report_wait, done, total))
            done += len(rows)
        self.report("Queueing", done, total)
        if steps.to_prune:
            clips = (clip._asdict() for clip in steps.to_prune)
            Review(self.session, self.name).change("prune", clips, alone=True)

    def queue_rows(self, rows: list[bytes], on_wait: Callable[[ReelqError], None]) -> None:
        """Send one call's rows, and wait for as long as the queue is full, which may be days."""
        body = body_of({"defaults": self.plan.table.shared}, "rows", rows)
        path = f"/batches/{self.name}/rows"
        while True:
            try:
                self.session.ask(
                    RowsTaken, "POST", path, content=body, headers=JSON, on_wait=on_wait
                )
                return
            except ApiError as error:
                if error.status != 429:
                    raise
                on_wait(error)
                stop_if_cancelled(after=1)

    def _report_wait(self, done: int, total: int, cause: ReelqError) -> None:
        self.report("Waiting for room" if cause.code == "queue_full" else "Retrying", done, total)


def _try_to_send(send: Uploader, file: str) -> str | ReelqError:
    """Send a file and return its id, or return why this one file cannot be used."""
    try:
        return send(file)
    except OSError as error:
        return ReelqError(f"cannot be read: {error.strerror}")
    except ApiError as error:
        if error.status not in (413, 422):
            raise
        return error
