"""The clips that a row has or has had, and the one test of whether a request asks for one of them.

A clip is identified by its row, its output index and what it asks for. Its review, its scores and
the seed that reseeding gave it belong to the clip, and so pass from one of its jobs to the next.
"""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from ...spec.batch import next_seed
from ...spec.card import ModelCard
from ...spec.errors import InvalidRequest
from ...spec.job import Status
from ...spec.prompts import needs_upsampling
from ...spec.request import JobRequest
from ...spec.resolve import resolve
from ..db.bulk import among
from ..db.database import Database, Row, now
from ..db.tables import RowRecord, batch_rows, clips, jobs
from ..db.texts import Packed
from ..queue import transitions
from ..queue.upsampling import Upsampled
from .row_checks import Draft

# A row that was reseeded more often than this is rendered again when its metadata changes.
_MOST_RESEEDS = 100
_SET_ASIDE = "Its row was changed or pruned, and no longer needs it"
_JOB = jobs.c["id", "status", "request", "request_negative", "output", "gpu_seconds"]


@dataclass(frozen=True, slots=True)
class KnownClip:
    """One of a row's clips, with what is needed of its latest job."""

    id: str
    job_id: str
    status: Status | None
    """None if the job was deleted."""
    request: Packed | None
    """None if the job was deleted before migration 0017."""
    output: dict[str, Any] | None
    gpu_seconds: float
    rejected: bool
    upsampled: Upsampled | None
    """The prompt that a language model wrote for its deleted job."""

    @property
    def seed(self) -> int | None:
        return int(json.loads(self.request.document)["seed"]) if self.request else None


@dataclass(frozen=True, slots=True)
class RowClips:
    """All clips that a row has or has had."""

    current: KnownClip | None
    """None for a pruned row."""
    earlier: list[KnownClip]
    """The one that the row had last comes first."""

    def __iter__(self) -> Iterator[KnownClip]:
        if self.current:
            yield self.current
        yield from self.earlier


def find_rows(
    db: Database, connection: sa.Connection, identities: Collection[str]
) -> dict[str, RowRecord]:
    """Return the rows with these identities that exist, by identity."""
    wanted = among(db, batch_rows.c.identity, list(identities))
    found = connection.execute(sa.select(batch_rows).where(wanted))
    return {row.identity: RowRecord.of(row) for row in found}


def clips_of(
    db: Database, connection: sa.Connection, rows: Collection[RowRecord], *, lock: bool
) -> dict[str, RowClips]:
    """Return the clips of each row, by its identity.

    With `lock`, their jobs can neither end nor be deleted before the transaction does.
    """
    if not rows:
        return {}
    of_rows = among(db, clips.c.identity, [row.identity for row in rows])
    job_ids = [row.job_id for row in rows]
    job_ids += connection.scalars(sa.select(clips.c.job_id).where(of_rows))
    of_clips = sa.select(*_JOB).where(among(db, jobs.c.id, job_ids)).order_by(jobs.c.id)
    if lock:
        of_clips = of_clips.with_for_update()
    stored_jobs = {job.id: job for job in connection.execute(of_clips)}

    # The entries are read after the jobs, because deleting a job writes its request into one.
    latest_first = clips.c.set_aside_at.desc().nulls_last(), clips.c.job_id.desc()
    entries: dict[str, dict[str, Row]] = {row.identity: {} for row in rows}
    for entry in connection.execute(sa.select(clips).where(of_rows).order_by(*latest_first)):
        entries[entry.identity][entry.job_id] = entry
    found = {}
    for row in rows:
        of_row = entries[row.identity]
        current = _known_clip(row.job_id, of_row.pop(row.job_id, None), stored_jobs.get(row.job_id))
        earlier = [
            _known_clip(job_id, entry, stored_jobs.get(job_id)) for job_id, entry in of_row.items()
        ]
        found[row.identity] = RowClips(None if row.outcome == "pruned" else current, earlier)
    return found


def asks_for(draft: Draft, clip: KnownClip, card: ModelCard | None) -> bool:
    """Return whether the draft asks for this very clip.

    The two requests may differ in metadata, in a default that is spelt out, and in a seed that came
    from reseeding.
    """
    if clip.seed is None or clip.seed not in _seeds(draft.seed, draft.seed_name):
        return False
    return _same_but_for_seed(draft, clip, card)


def differ_by_reseeding(draft: Draft, clip: KnownClip, card: ModelCard | None) -> bool:
    """Return whether reseeding leads from the clip to the draft, or from the draft to the clip."""
    if clip.seed is not None and draft.seed in _seeds(clip.seed, draft.seed_name):
        return _same_but_for_seed(draft, clip, card)
    return asks_for(draft, clip, card)


def set_aside(
    db: Database, connection: sa.Connection, replaced: Sequence[tuple[RowRecord, KnownClip]]
) -> list[str]:
    """Record that these rows no longer have these clips, and cancel the jobs that are queued.

    Returns the jobs that are running, for the caller to cancel.
    """
    job_ids = [clip.job_id for _, clip in replaced]
    transitions.cancel_queued(connection, among(db, jobs.c.id, job_ids), _SET_ASIDE)
    # A camera's clip is remembered even if it was never rendered, since it is reviewed with others.
    remembered = [
        (row, clip.job_id)
        for row, clip in replaced
        if row.group_name or clip.status in ("running", "succeeded")
    ]
    add_entries(db, connection, remembered)
    # All get the very same time, by which the cameras of a variant find each other again.
    moment = connection.scalar(sa.select(now()))
    connection.execute(
        clips.update().where(among(db, clips.c.job_id, job_ids)).values(set_aside_at=moment)
    )
    return [clip.job_id for _, clip in replaced if clip.status == "running"]


def cancel_running(db: Database, job_ids: Collection[str]) -> None:
    """Cancel the jobs that `set_aside` has returned, once its transaction has ended."""
    for job_id in job_ids:
        transitions.cancel(db, job_id, _SET_ASIDE)


def add_entries(
    db: Database, connection: sa.Connection, jobs_of_rows: Sequence[tuple[RowRecord, str]]
) -> None:
    """Give an entry in `clips` to each of these jobs that has none."""
    entries = [
        {"id": job_id, "job_id": job_id, "batch_id": row.batch_id, "identity": row.identity}
        for row, job_id in jobs_of_rows
    ]
    if entries:
        connection.execute(db.insert(clips).on_conflict_do_nothing(), entries)


def reassign(connection: sa.Connection, job_ids: dict[str, str]) -> None:
    """Give each clip to the job that renders it again. `job_ids` is keyed by the clips' ids."""
    moves = [{"clip": clip_id, "job_id": job_id} for clip_id, job_id in job_ids.items()]
    if moves:
        connection.execute(clips.update().where(clips.c.id == sa.bindparam("clip")), moves)


def _known_clip(job_id: str, entry: Row | None, job: Row | None) -> KnownClip:
    """Combine a clip's entry in `clips` with its job. Either may be missing."""
    request = upsampled = None
    stored = job or entry
    if stored and stored.request is not None:
        request = Packed(stored.request, stored.request_negative)
    if entry and entry.upsampled_prompt:
        upsampled = Upsampled(entry.upsampled_prompt, entry.upsampled_by)
    return KnownClip(
        id=entry.id if entry else job_id,
        job_id=job_id,
        status=job.status if job else None,
        request=request,
        output=job.output if job else None,
        gpu_seconds=job.gpu_seconds if job else 0,
        rejected=entry is not None and entry.decision == "rejected",
        upsampled=upsampled,
    )


def _same_but_for_seed(draft: Draft, clip: KnownClip, card: ModelCard | None) -> bool:
    if clip.request is None:
        return False
    try:
        return _resolved(clip.request, card, draft) == _resolved(draft.request, card, draft)
    except InvalidRequest:
        return False


def _resolved(stored: Packed, card: ModelCard | None, draft: Draft) -> str:
    """Return, as one text, everything but the seed that decides which clip a request makes."""
    fields = json.loads(stored.document) | {"seed": 0, "metadata": None}
    if stored.negative_digest:  # A long negative prompt is compared by its digest.
        fields["negative_prompt"] = stored.negative_digest
    request = JobRequest.model_validate(fields).stored_by(draft.batch_release)
    resolved = resolve(request, card, draft.inputs) if card else request
    return f"{resolved.model_dump_json(exclude={'warnings'})} {needs_upsampling(request)}"


def _seeds(seed: int, name: str) -> Iterator[int]:
    """Yield the seed, and then those that reseeding gives the row or group after it."""
    for _ in range(1 + _MOST_RESEEDS):
        yield seed
        seed = next_seed(seed, name)
