"""Submits a manifest as a batch, follows and controls the batch, and exports its clips."""

import builtins
import json
import math
import os
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import Any, Literal

from ..spec.batch import (
    DEFAULT_SCORE,
    NAME_PATTERN,
    NAME_RULE,
    Batch,
    BatchCost,
    BatchPage,
    JobWarning,
    JobWarnings,
    Retried,
    RowFilter,
    RowKind,
)
from ..spec.errors import InvalidRequest
from ..spec.jsontext import brief
from ..spec.review import Reviewed
from .clip_lists import ClipList, read_clips, with_scores
from .comparison import Comparer, Comparison
from .export.exporter import Exported, destination_at, export
from .export.formats import Format
from .export.options import given_options
from .export.remote import RemoteBatch, holding
from .installation import require
from .judge import DEFAULT_CONCURRENCY, DEFAULT_FRAMES, Judge, Judged, JudgeOptions, endpoint_for
from .manifest import Manifest
from .manifest.flags import as_keywords
from .manifest.manifest import Rows
from .manifest.records import plain
from .review import Review, Row
from .session import LONG_CALL_SECONDS, Session
from .submission.estimate import Forecast
from .submission.plan import OnProgress, SubmissionPlan, fetch_flags
from .submission.submit import Preview, Submission, Submitted, Uploader, preview

POLL_SECONDS = 0.5


def _no_progress(stage: str, done: int, total: int) -> None:
    pass


class Batches:
    """The methods of `client.batches`. Each finds its batch by name."""

    def __init__(self, session: Session, upload: Uploader) -> None:
        self._session, self._upload = session, upload

    def submit(
        self,
        name: str,
        manifest: Manifest | Rows,
        *,
        skip_invalid: bool = False,
        reset_flags: bool = False,
        prune: bool = False,
        paused: bool = False,
        webhook_url: str | None = None,
        on_progress: OnProgress = _no_progress,
    ) -> Submitted:
        """Queue the manifest's new and changed rows, and close the batch.

        `manifest` may also be anything that `Manifest` takes. The batch remembers all of its
        keywords but `sample`, and applies those that a later one leaves out.
        `reset_flags` makes it forget the earlier ones. `prune` takes
        out of the batch the rows that the manifest lacks; their clips stay on the server.
        `paused` pauses the batch first, so that no row starts until you `resume` it.

        If a row is bad, this raises BadRows and queues nothing, unless `skip_invalid` is set. It
        waits for as long as the tenant's queue is full, and is safe to repeat after any failure.
        """
        with _opened(manifest) as opened:
            plan = self._plan(name, opened, reset_flags)
            submission = Submission(self._session, name, plan, self._upload, on_progress)
            return submission.send(webhook_url, skip_invalid, prune, paused)

    def compare(
        self,
        name: str,
        manifest: Manifest | Rows,
        *,
        reset_flags: bool = False,
        prune: bool = False,
        on_progress: OnProgress = _no_progress,
    ) -> Preview:
        """Return what `submit` would do with the manifest's good rows, and change nothing."""
        with _opened(manifest) as opened:
            return preview(self._session, self._plan(name, opened, reset_flags), prune, on_progress)

    def estimate(
        self, manifest: Manifest | Rows, name: str | None = None, *, reset_flags: bool = False
    ) -> Forecast:
        """Estimate the good rows' cost, apart from those that the batch `name` has rendered.

        Rows that the model cannot run are added to the manifest's problems.
        """
        with _opened(manifest) as opened:
            plan = self._plan(name, opened, reset_flags)
            return preview(self._session, plan, False, _no_progress).forecast

    def flags(self, name: str) -> dict[str, Any] | None:
        """Return the flags of the batch's last finished submission, as a `Manifest`'s keywords."""
        flags = fetch_flags(self._session, check_name(name), finished=True)
        return as_keywords(flags) if flags else None

    def get(self, name: str) -> Batch:
        """Return the batch as it is now."""
        return self._session.ask(Batch, "GET", _path(name))

    def list(self) -> Iterator[Batch]:
        """List your batches, newest first."""
        return self._session.pages(BatchPage, "/batches", {"limit": 200})

    def rows(
        self,
        name: str,
        *,
        status: Collection[RowKind] = (),
        where: Mapping[str, object] | None = None,
        score: str | None = None,
        score_at_least: float | None = None,
        score_below: float | None = None,
        sort: Literal["score", "-score"] | None = None,
    ) -> Iterator[Row]:
        """List the batch's rows in the order of submission, or those that match every filter.

        `status` picks ended rows by outcome, and a rejected row counts only as `rejected`. `where`
        has values of the rows' columns. `score` names the score that the thresholds and `sort` go
        by. `pandas.DataFrame` takes the result as it is.
        """
        pairs = []
        for column, value in (where or {}).items():
            text = value if isinstance(value, str) else json.dumps(plain(value))
            pairs.append(f"{column}={text}")
        filters: dict[str, Any] = {
            "status": list(status),
            "where": pairs,
            "score": score,
            "sort": sort,
            "score_at_least": score_at_least,
            "score_below": score_below,
        }
        # The filters are not validated here, since the server's messages are clearer.
        found = self._review(name).rows(RowFilter.model_construct(None, **filters))
        return (Row.model_construct(None, **vars(row)) for row in found)

    def wait(
        self,
        name: str,
        *,
        timeout: float = math.inf,
        on_update: Callable[[Batch], None] = lambda batch: None,
    ) -> Batch:
        """Wait until the batch is completed or cancelled, and return it.

        Raises TimeoutError after `timeout` seconds.
        """
        start = time.monotonic()
        while True:
            batch = self.get(name)
            on_update(batch)
            if has_ended(batch, start, timeout):
                return batch
            time.sleep(POLL_SECONDS)

    def pause(self, name: str) -> Batch:
        """Start no more of the batch's jobs until `resume`. Running jobs finish."""
        return self._session.ask(Batch, "POST", f"{_path(name)}/pause")

    def resume(self, name: str) -> Batch:
        """Let a paused batch run again."""
        return self._session.ask(Batch, "POST", f"{_path(name)}/resume")

    def cancel(self, name: str) -> Batch:
        """Cancel every row that has not ended. Finished clips stay."""
        return self._session.ask(Batch, "POST", f"{_path(name)}/cancel")

    def retry(self, name: str, *, reseed: bool = False) -> Retried:
        """Queue failed and cancelled rows again; with `reseed`, blank and frozen ones too."""
        path, query = f"{_path(name)}/retry", {"reseed": reseed}
        return self._session.ask(Retried, "POST", path, params=query, timeout=LONG_CALL_SECONDS)

    def reject(self, name: str, clips: ClipList, *, reason: str | None = None) -> Reviewed:
        """Keep clips out of every export. They stay on the server.

        Each of `clips` is a row's id, which names all of its outputs, a job's id, a row from
        `rows`, or a dict with `id` and `output_index`, or `job_id`, and perhaps its own `reason`.
        They may also be a DataFrame of such rows, or the `Path` of a file.
        """
        with_reasons = ({"reason": reason} | clip for clip in read_clips(clips))
        return self._review(name).change("reject", with_reasons)

    def accept(self, name: str, clips: ClipList) -> Reviewed:
        """Take a rejection back. Naming the job that a reseeding replaced undoes that too."""
        return self._review(name).change("accept", read_clips(clips))

    def reseed(self, name: str, clips: ClipList) -> Reviewed:
        """Render rows again with another seed. Their earlier clips stay on the server."""
        return self._review(name).change("reseed", read_clips(clips))

    def score(
        self, name: str, scores: ClipList, *, score: str = DEFAULT_SCORE, model: str | None = None
    ) -> Reviewed:
        """Store scores. Each row names a clip as for `reject`, and has its `score` or is left out.

        `scores` is a path, a DataFrame, or an iterable of dicts. `score` is the name that they get.
        """
        clips = read_clips(Path(scores) if isinstance(scores, str) else scores)
        return self._review(name).score(with_scores(clips), score, model)

    def judge(
        self,
        name: str,
        question: str,
        *,
        score: str = DEFAULT_SCORE,
        source: bool = False,
        hide_prompt: bool = False,
        llm_url: str | None = None,
        llm_model: str | None = None,
        llm_key: str | None = None,
        frames: int = DEFAULT_FRAMES,
        concurrency: int = DEFAULT_CONCURRENCY,
        reject_below: float | None = None,
        again: bool = False,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Judged:
        """Ask a vision model a yes-or-no question on each clip, and store the chance of a yes.

        `score` is the name that the scores get. With `source`, the model sees each clip beside its
        input. `hide_prompt` keeps the prompt from it, since a small model believes that.

        The endpoint's settings default to `REELQ_LLM_URL`, `REELQ_LLM_MODEL` and `REELQ_LLM_KEY`,
        and are not sent to the server. A clip that has a verdict on this question is skipped,
        unless `again` is set. No clip is rejected unless `reject_below` is given.
        """
        require("judge", "Judging")
        model = llm_model or os.environ.get("REELQ_LLM_MODEL") or None
        options = JudgeOptions(
            question, model, frames, concurrency, reject_below, again, score, source, hide_prompt
        )
        endpoint = endpoint_for(llm_url, model, llm_key)
        with closing(endpoint), holding(self._session, _path(name)):
            batch = self.get(name)
            total = batch.counts.succeeded + batch.counts.flagged - batch.rejected
            judge = Judge(self._session, name, endpoint, options)
            return judge.run(lambda done: on_progress(done, max(done, total)))

    def side_by_side(
        self,
        a: str,
        b: str,
        *,
        pixels: bool = True,
        limit: int | None = None,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Comparison:
        """Compare the time, cost, scores and pixels of the rows that have a clip in both batches.

        Without `pixels`, no clip is downloaded. `limit` is the most pairs to compare.
        """
        if pixels:
            require("judge", "Comparing pixels")
        first, second = self.get(a), self.get(b)
        total = min(first.rows, second.rows, limit or first.rows)
        with holding(self._session, _path(a)), holding(self._session, _path(b)):
            comparer = Comparer(self._session, first, second, pixels)
            return comparer.run(limit, lambda done: on_progress(done, max(done, total)))

    def cost(self, name: str) -> BatchCost:
        """Return the GPU time that the batch has taken, and an estimate of what is left."""
        return self._session.ask(BatchCost, "GET", f"{_path(name)}/cost")

    def warnings(self, name: str) -> builtins.list[JobWarning]:
        """Return the warnings of the rows' jobs, each with how many rows have it."""
        return self._session.ask(JobWarnings, "GET", f"{_path(name)}/warnings").data

    def delete(self, name: str) -> None:
        """Delete the batch from the server, with all of its jobs and clips."""
        self.get(name)
        self._session.delete_existing(_path(name), timeout=LONG_CALL_SECONDS)

    def export(
        self,
        name: str,
        folder: str | os.PathLike[str],
        *,
        format: Format = "videofolder",
        include_flagged: bool | None = None,
        shard_size: int | None = None,
        best: int | None = None,
        score: str | None = None,
        split: Mapping[str, float] | None = None,
        split_by: str | None = None,
        split_column: str | None = None,
        name_pattern: str | None = None,
        reset_flags: bool = False,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Exported:
        """Bring `folder`, or an s3:// URL, up to date with the rows that have ended.

        It fetches only what is lacking. A clip stays until its row's new clip has arrived, and a
        file that leaves goes to `.reelq-removed` unless the server still has it. Blank and frozen
        clips are added if `include_flagged` is True, removed if it is False, and otherwise left as
        they are. `shard_size` is the most rows in one shard of a webdataset.

        `best` keeps that many outputs of each row, by the score named `score` if that is given.
        `split` has shares such as `{"val": 0.1}`, and goes by scene, or by the column `split_by`.
        The export remembers these, `split_column` and `name_pattern`, until it gets `reset_flags`.
        """
        options = given_options(
            format,
            shard_size=shard_size,
            best=best,
            score=score,
            split=split or None,
            split_by=split_by,
            split_column=split_column,
            name_pattern=name_pattern,
        )
        destination = destination_at(folder)
        with holding(self._session, _path(name)):
            remote = RemoteBatch(self._session, self.get(name))
            return export(remote, destination, options, reset_flags, include_flagged, on_progress)

    def _plan(self, name: str | None, manifest: Manifest, reset_flags: bool) -> SubmissionPlan:
        batch = None if name is None else self._session.find(Batch, _path(name))
        return SubmissionPlan(self._session, manifest, batch, reset_flags)

    def _review(self, name: str) -> Review:
        return Review(self._session, check_name(name))


def _opened(manifest: Manifest | Rows) -> AbstractContextManager[Manifest]:
    """Return a context for the manifest, which leaves a caller's own `Manifest` open."""
    return nullcontext(manifest) if isinstance(manifest, Manifest) else Manifest(manifest)


def has_ended(batch: Batch, start: float, timeout: float) -> bool:
    """Whether a wait that began at `start` is over. Raise TimeoutError if its time is up."""
    if batch.status in ("completed", "cancelled"):
        return True
    if time.monotonic() >= start + timeout:
        raise TimeoutError(f"Batch {batch.name} is still {batch.status} after {timeout:g} s")
    return False


def check_name(name: str) -> str:
    """Return the name, or raise an error if no batch can have it."""
    if not re.fullmatch(NAME_PATTERN, name):
        raise InvalidRequest(f"name: {brief(name)} cannot name a batch; use {NAME_RULE}")
    return name


def _path(name: str) -> str:
    return f"/batches/{check_name(name)}"
