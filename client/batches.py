"""Submits a manifest as a batch, follows and controls the batch, and exports its clips."""

import builtins
import json
import math
import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

import httpx

from ..spec.batch import (
    NAME_PATTERN,
    NAME_RULE,
    Batch,
    BatchPage,
    BatchRow,
    JobWarning,
    JobWarnings,
    Retried,
    RowFilter,
    RowKind,
)
from ..spec.errors import InvalidRequest
from ..spec.jsontext import brief
from ..spec.review import Reviewed
from .errors import ApiError, Unreachable
from .export.exporter import Exported, destination_at, export
from .export.hold import holding
from .export.options import Format, given_options
from .export.source import Source
from .installation import require
from .judge import DEFAULT_CONCURRENCY, DEFAULT_FRAMES, Inquiry, Judge, Judged, endpoint_for
from .manifest import Manifest
from .manifest.submission import Changes, Forecast, OnProgress, Submission, Submitted, Upload
from .review import Named, Review, as_clips, as_scores
from .session import LONG_CALL_SECONDS, Session

POLL_SECONDS = 0.5


def _no_progress(stage: str, done: int, total: int) -> None:
    pass


class Batches:
    """The methods of `client.batches`. Each finds its batch by name."""

    def __init__(self, session: Session, upload: Upload) -> None:
        self._session, self._upload = session, upload

    def submit(
        self,
        name: str,
        manifest: Manifest,
        *,
        skip_invalid: bool = False,
        reset_flags: bool = False,
        prune: bool = False,
        paused: bool = False,
        webhook_url: str | None = None,
        on_progress: OnProgress = _no_progress,
    ) -> Submitted:
        """Queues the manifest's new and changed rows, and closes the batch.

        The batch remembers the manifest's defaults and `num_outputs`, and applies those that a
        later manifest leaves out. `reset_flags` makes it forget the earlier ones. `prune` takes
        out of the batch the rows that the manifest lacks; their clips stay on the server.
        `paused` pauses the batch first, so that no row starts until you `resume` it.

        If a row is bad, this raises BadRows and queues nothing, unless `skip_invalid` is set. It
        waits for as long as the tenant's queue is full, and is safe to repeat after any failure.
        """
        try:
            submission = self._submission(name, manifest, reset_flags, on_progress)
        except (ApiError, Unreachable):
            if not skip_invalid:
                manifest.check()  # Bad rows can be reported without a server.
            raise
        return submission.send(name, self._upload, webhook_url, skip_invalid, prune, paused)

    def compare(
        self,
        name: str,
        manifest: Manifest,
        *,
        reset_flags: bool = False,
        prune: bool = False,
        on_progress: OnProgress = _no_progress,
    ) -> Changes:
        """What `submit` would do with the manifest's good rows. It changes nothing."""
        return self._submission(name, manifest, reset_flags, on_progress).compare(prune)

    def estimate(
        self, manifest: Manifest, name: str | None = None, *, reset_flags: bool = False
    ) -> Forecast:
        """What all good rows would cost, in the pool and with the flags of the batch `name`.

        Rows that the model cannot run are added to the manifest's problems.
        """
        return self._submission(name, manifest, reset_flags, _no_progress).forecast(
            read_prompts=True
        )

    def get(self, name: str) -> Batch:
        """The batch as it is now."""
        return self._session.ask(Batch, "GET", _path(name))

    def list(self) -> Iterator[Batch]:
        """Your batches, newest first."""
        return self._session.pages(BatchPage, "/batches", {"limit": 200})

    def rows(
        self,
        name: str,
        *,
        status: Collection[RowKind] = (),
        where: Mapping[str, object] | None = None,
        score_at_least: float | None = None,
        score_below: float | None = None,
    ) -> Iterator[BatchRow]:
        """The batch's rows in the order of submission, or those that match all that is given.

        `status` picks ended rows by outcome, and a rejected row counts only as `rejected`. `where`
        has values of the rows' columns.
        """
        pairs = [
            f"{column}={value if isinstance(value, str) else json.dumps(value)}"
            for column, value in (where or {}).items()
        ]
        only: dict[str, Any] = {
            "status": [*status],
            "where": pairs,
            "score_at_least": score_at_least,
            "score_below": score_below,
        }
        return self._review(name).rows(RowFilter.model_construct(None, **only))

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
        start = time.monotonic()
        while True:
            on_update(batch := self.get(name))
            if has_ended(batch, start, timeout):
                return batch
            time.sleep(POLL_SECONDS)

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
        return self._session.ask(Retried, "POST", path, params=query, timeout=LONG_CALL_SECONDS)

    def reject(self, name: str, clips: Named, *, reason: str | None = None) -> Reviewed:
        """Keeps clips out of every export. They stay on the server.

        Each of `clips` is a row's id, which names all of its outputs, a job's id, a row from
        `rows`, or a dict with `id` and `output_index`, or `job_id`, and perhaps its own `reason`.
        """
        return self._review(name).change("reject", as_clips(clips, reason))

    def accept(self, name: str, clips: Named) -> Reviewed:
        """Takes a rejection back. Naming the job that a reseeding replaced undoes that too."""
        return self._review(name).change("accept", as_clips(clips))

    def reseed(self, name: str, clips: Named) -> Reviewed:
        """Renders rows again with another seed. Their earlier clips stay on the server."""
        return self._review(name).change("reseed", as_clips(clips))

    def score(
        self, name: str, scores: Iterable[Mapping[str, Any]], *, model: str | None = None
    ) -> Reviewed:
        """Stores scores. Each dict names a clip as for `reject`, and has its `score`."""
        return self._review(name).score(as_scores(scores), model)

    def judge(
        self,
        name: str,
        question: str,
        *,
        llm_url: str | None = None,
        llm_model: str | None = None,
        llm_key: str | None = None,
        frames: int = DEFAULT_FRAMES,
        concurrency: int = DEFAULT_CONCURRENCY,
        reject_below: float | None = None,
        again: bool = False,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Judged:
        """Has a vision model score each clip from 0 to 1, and stores its verdicts with the rows.

        The endpoint's settings default to `REELQ_LLM_URL`, `REELQ_LLM_MODEL` and `REELQ_LLM_KEY`,
        and are not sent to the server. A clip that has a verdict on this question is skipped,
        unless `again` is set. No clip is rejected unless `reject_below` is given.
        """
        require("judge", "Judging")
        model = llm_model or os.environ.get("REELQ_LLM_MODEL") or None
        inquiry = Inquiry(question, model, frames, concurrency, reject_below, again)
        endpoint = endpoint_for(llm_url, model, llm_key)
        with closing(endpoint), holding(self._session, _path(name)):
            batch = self.get(name)
            total = batch.counts.succeeded + batch.counts.flagged - batch.rejected
            judge = Judge(self._session, name, endpoint, inquiry)
            return judge.run(lambda done: on_progress(done, max(done, total)))

    def warnings(self, name: str) -> builtins.list[JobWarning]:
        """The warnings of the rows' jobs, each with how many rows have it."""
        return self._session.ask(JobWarnings, "GET", f"{_path(name)}/warnings").data

    def delete(self, name: str) -> None:
        """Deletes the batch from the server, with all of its jobs and clips."""
        self.get(name)  # After this, a 404 means that an earlier try worked but got no answer.
        try:
            self._session.call(
                "DELETE", _path(name), httpx.Response.read, timeout=LONG_CALL_SECONDS
            )
        except ApiError as error:
            if error.status != 404:
                raise

    def export(
        self,
        name: str,
        folder: str | os.PathLike[str],
        *,
        format: Format = "videofolder",
        include_flagged: bool | None = None,
        shard_size: int | None = None,
        best: int | None = None,
        split: Mapping[str, float] | None = None,
        split_column: str | None = None,
        name_pattern: str | None = None,
        reset_flags: bool = False,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Exported:
        """Brings `folder`, or an s3:// URL, up to date with the rows that have ended.

        It fetches only what is lacking. A clip stays until its row's new clip has arrived, even if
        the server has deleted it. Blank and frozen clips are added if `include_flagged` is True,
        removed if it is False, and otherwise left as they are. `shard_size` is the most rows in
        one shard of a webdataset.

        `best` keeps that many outputs of each row, by score. `split` has shares such as
        `{"val": 0.1}`. The export remembers these, `split_column` and `name_pattern`, until it is
        given `reset_flags`.
        """
        options = given_options(
            format,
            shard_size=shard_size,
            best=best,
            split=split or None,
            split_column=split_column,
            name_pattern=name_pattern,
        )
        destination = destination_at(folder)
        with holding(self._session, _path(name)):
            source = Source(self._session, self.get(name))
            return export(source, destination, options, reset_flags, include_flagged, on_progress)

    def _submission(
        self, name: str | None, manifest: Manifest, reset_flags: bool, report: OnProgress
    ) -> Submission:
        existing = None if name is None else self._session.find(Batch, _path(name))
        return Submission(self._session, manifest, existing, reset_flags, report)

    def _review(self, name: str) -> Review:
        return Review(self._session, check_name(name))


def has_ended(batch: Batch, start: float, timeout: float) -> bool:
    """Whether a wait that began at `start` is over. Raises TimeoutError if its time is up."""
    if batch.status in ("completed", "cancelled"):
        return True
    if time.monotonic() >= start + timeout:
        raise TimeoutError(f"Batch {batch.name} is still {batch.status} after {timeout:g} s")
    return False


def check_name(name: str) -> str:
    if not re.fullmatch(NAME_PATTERN, name):
        raise InvalidRequest(f"name: {brief(name)} cannot name a batch; use {NAME_RULE}")
    return name


def _path(name: str) -> str:
    return f"/batches/{check_name(name)}"
