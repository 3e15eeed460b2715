"""Sends a manifest to a batch: first the server's own checks, then the uploads, then the rows."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import RootModel
from pydantic_core import to_json

from ...spec.batch import (
    MAX_BYTES_A_CALL,
    MAX_ROWS_A_CALL,
    Batch,
    Estimate,
    Flags,
    JobWarning,
    RowFilter,
    RowsTaken,
    WarningCounter,
)
from ...spec.errors import InvalidRequest, ReelqError
from ...spec.review import Clip
from ...spec.upload import inputs_of, with_inputs
from ..cancellation import stop_if_cancelled
from ..errors import ApiError
from ..review import Review
from ..session import Session
from .attachments import expected_id, is_upload
from .manifest import Manifest
from .prompt_warnings import warnings_for

_BYTES_A_CALL = MAX_BYTES_A_CALL // 4  # This leaves room for the defaults and for one large row.
_UPLOADS_AT_ONCE = 4
_UPLOADS_BETWEEN_REPORTS = 32
_JSON = {"Content-Type": "application/json"}

Upload = Callable[[str], str]
OnProgress = Callable[[str, int, int], None]
"""Is called with the name of the current stage, how much of it is done, and its total."""


@dataclass(frozen=True)
class Forecast:
    """What it would take to render all of a manifest's good rows."""

    model: str
    gpu_hours: float
    bytes: int
    measured: bool
    """True if the estimate rests on the pool's recent jobs, false if on figures for an H100."""
    warnings: list[JobWarning]
    """Those warnings of the rows' jobs that can be known before they run."""


@dataclass(frozen=True)
class Changes:
    """What a manifest does to a batch. Each output of a row counts as one row."""

    added: int
    changed: int
    unchanged: int
    skipped: int
    """Bad rows."""
    others: int
    """Rows of the batch that this manifest does not have, and that stay."""
    pruned: int
    """Such rows that `prune` takes out of the batch."""
    updated: int
    """Unchanged rows whose job is updated in place, for example with new metadata."""
    restored: int
    """Changed or pruned rows that get back a clip that they had earlier."""
    redone: int
    """Added rows that are rendered again because the server no longer has their job."""
    superseded_clips: int
    """Finished clips that changed rows give up. They stay on the server, and can be restored."""
    superseded_gpu_hours: float
    inherited_flags: dict[str, Any]
    """The flags that the manifest left out and that the batch remembered."""
    earlier_flags: dict[str, Any] | None
    """All flags that the batch remembered before. None if it had never been given any."""


@dataclass(frozen=True)
class Submitted(Changes):
    batch: Batch


class Submission:
    """A manifest on its way to a batch. `existing` is that batch, if it has been created."""

    def __init__(
        self,
        session: Session,
        manifest: Manifest,
        existing: Batch | None,
        reset_flags: bool,
        report: OnProgress,
    ) -> None:
        self._session, self._manifest, self._existing = session, manifest, existing
        self._report = report
        self._earlier = self._fetch_flags(existing) if existing else None
        remembered = _as_options(self._earlier) if self._earlier and not reset_flags else {}
        self._inherited_flags = manifest._inherit(remembered)
        self._spool = manifest._spool
        self._destination = manifest._destination
        if existing:
            self._destination = {"pool": existing.pool} | self._destination

    def forecast(self, read_prompts: bool = False) -> Forecast:
        """Also marks as bad the rows that the server's model cannot run.

        With `read_prompts`, it goes through all rows for the warnings that depend on their text.
        """
        shapes, requests = itertools.tee(self._spool.shapes())
        calls = _in_calls(request for _, request, _, _ in requests)
        refusals, seconds, size, warnings = [], 0.0, 0, WarningCounter()
        # Even without a good row there is one call, which finds the model.
        for some in itertools.chain([next(calls, [])], calls):
            body = _body(self._destination, "requests", some)
            answer = self._session.ask(
                Estimate, "POST", "/batches/estimate", content=body, headers=_JSON
            )
            for cost, (shape, _, name, clips) in zip(answer.data, shapes, strict=False):
                seconds, size = seconds + clips * cost.gpu_seconds, size + clips * cost.bytes
                warnings.add(cost.warnings, name, clips)
                if cost.error:
                    refusals.append((shape, cost.error.message))
        for refusal in refusals:
            self._spool.note_refusal(*refusal)
        for clip in self._spool.clips() if read_prompts else ():
            warnings.add(warnings_for(clip, answer.model, answer.vocabulary), clip["id"])
        return Forecast(answer.model, seconds / 3600, size, answer.measured, warnings.counts())

    def compare(self, prune: bool) -> Changes:
        """What `send` would do. It uploads and changes nothing."""
        self.forecast()
        changes = self._go_through(
            self._clips_as_if_uploaded(), "Comparing", lambda rows, done: None
        )
        if prune and not self._manifest.bad_rows:
            return replace(changes, others=0, pruned=len(self._lacking(changes)))
        return changes

    def send(
        self,
        name: str,
        upload: Upload,
        webhook_url: str | None,
        skip_invalid: bool,
        prune: bool,
        paused: bool,
    ) -> Submitted:
        if prune and skip_invalid:
            raise InvalidRequest("A skipped row would be pruned; pass --prune or --skip-invalid")
        self._prepare(upload, skip_invalid)
        new = {"name": name, "webhook_url": webhook_url, "flags": self._flags_to_remember(upload)}
        self._session.ask(Batch, "POST", "/batches", json=new | self._destination)
        if paused:
            self._session.ask(Batch, "POST", f"/batches/{name}/pause")
        post = functools.partial(self._post_when_there_is_room, name, len(self._manifest))
        changes = self._go_through(self._spool.clips(), "Queueing", post)
        if prune:
            done = Review(self._session, name).change("prune", self._lacking(changes))
            changes = replace(changes, others=0, pruned=done.changed)
        batch = self._session.ask(Batch, "POST", f"/batches/{name}/close")
        return Submitted(**vars(changes), batch=batch)

    def _fetch_flags(self, batch: Batch) -> Flags | None:
        return self._session.ask(
            RootModel[Flags | None], "GET", f"/batches/{batch.name}/flags"
        ).root

    def _flags_to_remember(self, upload: Upload) -> dict[str, Any]:
        flags = self._manifest._flags.model_dump()
        # The next submission may come from another machine, so a file is remembered by its id.
        files = inputs_of(flags["defaults"]).items()
        results = {name: f if is_upload(f) else _try_upload(upload, f) for name, f in files}
        ids = {name: result for name, result in results.items() if isinstance(result, str)}
        flags["defaults"] = with_inputs(flags["defaults"], ids)
        for name in results.keys() - ids:
            flags["defaults"].pop("input" if name == "input" else "controls", None)
        if self._earlier:  # The batch may keep rows of earlier files.
            flags["untyped_columns"] = sorted(
                {*flags["untyped_columns"], *self._earlier.untyped_columns}
            )
        return flags

    def _lacking(self, changes: Changes) -> list[Clip]:
        """The batch's rows that the file does not have."""
        if not self._existing or not (changes.others or self._manifest._sample):
            return []
        return [
            Clip(id=row.id, output_index=row.output_index)
            for row in Review(self._session, self._existing.name).rows(RowFilter())
            if not self._spool.has(row.id, row.output_index)
        ]

    def _prepare(self, upload: Upload, skip_invalid: bool) -> None:
        """Find every bad row before any row is queued, taking the cheapest steps first."""

        def stop_if_bad() -> None:
            if not skip_invalid or not self._manifest:
                self._manifest.check()

        stop_if_bad()
        self.forecast()
        stop_if_bad()
        if files := self._spool.files_to_upload():
            self._upload_all(upload, files)
            self.forecast()
            stop_if_bad()

    def _upload_all(self, upload: Upload, files: list[str]) -> None:
        with ThreadPoolExecutor(_UPLOADS_AT_ONCE) as threads:
            for start in range(0, len(files), _UPLOADS_BETWEEN_REPORTS):
                some = files[start : start + _UPLOADS_BETWEEN_REPORTS]
                self._report("Uploading", start, len(files))
                results = threads.map(functools.partial(_try_upload, upload), some)
                for file, result in zip(some, results, strict=True):
                    if isinstance(result, str):
                        self._spool.note_upload(file, result)
                    else:
                        self._spool.note_bad_file(file, f"input: {Path(file).name}: {result}")

    def _clips_as_if_uploaded(self) -> Iterator[dict[str, Any]]:
        id_of = functools.lru_cache(4096)(expected_id)
        for clip in self._spool.clips():
            if self._existing:
                tenant, files = self._existing.tenant, inputs_of(clip)
                clip = with_inputs(clip, {name: id_of(tenant, files[name]) for name in files})
            yield clip

    def _go_through(
        self, clips: Iterable[dict[str, Any]], stage: str, post: Callable[[list[bytes], int], None]
    ) -> Changes:
        """Ask what each call's rows would do, and `post` them unless that is nothing.

        The answer of the real call would not do: when a call is repeated after a 429 or a lost
        connection, it finds its own rows unchanged.
        """
        total, done = len(self._manifest), 0
        unmatched = self._existing.rows if self._existing else 0
        sums: dict[str, Any] = dict.fromkeys(RowsTaken.model_fields, 0)
        for rows in _in_calls(clips):
            self._report(stage, done, total)
            # Once all of the batch's rows have been met, the rest can only be new.
            taken = RowsTaken(added=len(rows), changed=0, unchanged=0)
            if self._existing and (unmatched > 0 or self._existing.pruned):
                taken = self._post_rows(self._existing.name, rows, dry_run=True)
            if taken.added or taken.changed or taken.updated:
                post(rows, done)
            for name, value in taken:
                sums[name] += value
            unmatched -= taken.changed + taken.unchanged + taken.redone
            done += len(rows)
        self._report(stage, done, total)
        hours = sums.pop("superseded_gpu_seconds") / 3600
        return Changes(
            **sums,
            superseded_gpu_hours=hours,
            skipped=self._manifest.bad_rows,
            others=0 if self._manifest._sample else max(unmatched, 0),
            pruned=0,
            inherited_flags=_to_show(self._inherited_flags),
            earlier_flags=_to_show(_as_options(self._earlier)) if self._earlier else None,
        )

    def _post_when_there_is_room(self, name: str, total: int, rows: list[bytes], done: int) -> None:
        """A full queue may take days to drain, so this goes on after the session has given up."""

        def say_why(cause: ReelqError) -> None:
            stage = "Waiting for room" if cause.code == "queue_full" else "Retrying"
            self._report(stage, done, total)

        while True:
            try:
                self._post_rows(name, rows, dry_run=False, on_wait=say_why)
                return
            except ApiError as error:
                if error.status != 429:
                    raise
                say_why(error)
                stop_if_cancelled(after=1)

    def _post_rows(self, name: str, rows: list[bytes], dry_run: bool, **more: Any) -> RowsTaken:
        body = _body({"defaults": self._manifest._shared, "dry_run": dry_run}, "rows", rows)
        path = f"/batches/{name}/rows"
        return self._session.ask(RowsTaken, "POST", path, content=body, headers=_JSON, **more)


def _as_options(flags: Flags) -> dict[str, Any]:
    """Remembered flags as the keywords of a manifest."""
    return flags.defaults | flags.model_dump(
        exclude_defaults=True, exclude={"defaults", "untyped_columns"}
    )


def _to_show(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name != "input_source"}


def _try_upload(upload: Upload, file: str) -> str | ReelqError:
    """The upload's id, or why this one file cannot be used."""
    try:
        return upload(file)
    except OSError as error:
        return ReelqError(f"cannot be read: {error.strerror}")
    except ApiError as error:
        if error.status not in (413, 422):
            raise
        return error


def _in_calls(items: Iterable[dict[str, Any]]) -> Iterator[list[bytes]]:
    """The items as JSON, in lists that each fit into one call."""
    some: list[bytes] = []
    size = 0
    for item in items:
        some.append(to_json(item))
        size += len(some[-1])
        if len(some) == MAX_ROWS_A_CALL or size >= _BYTES_A_CALL:
            yield some
            some, size = [], 0
    if some:
        yield some


def _body(fields: dict[str, Any], name: str, items: list[bytes]) -> bytes:
    """A JSON object of `fields` and of the list `name`, whose items are JSON already."""
    return to_json(fields | {name: []}).removesuffix(b"]}") + b",".join(items) + b"]}"
