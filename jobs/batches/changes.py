"""Compares submitted rows with a batch's, and finds the jobs that already make their clips."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from ...spec.batch import RowsTaken, next_seed
from ...spec.card import ModelCard
from ...spec.errors import InvalidRequest
from ...spec.job import Status
from ...spec.prompts import needs_upsampling
from ...spec.request import JobRequest
from ...spec.resolve import resolve
from ...spec.upload import Sources
from ..db.bulk import among
from ..db.database import Database
from ..db.tables import RowRecord, batch_rows, jobs, reviews, superseded_jobs
from .row_checks import Draft

# A row that was reseeded more often than this is rendered again when its metadata changes.
_MOST_RESEEDS = 100


@dataclass(frozen=True, slots=True)
class RowJob:
    """The columns that are needed of a job that a row has, or has had."""

    id: str
    status: Status
    request: str
    request_negative: str | None
    output: dict[str, Any] | None
    gpu_seconds: float

    @property
    def seed(self) -> int:
        return int(json.loads(self.request)["seed"])


@dataclass(frozen=True, slots=True)
class Change:
    """What submitting one row does to the batch."""

    draft: Draft
    row: RowRecord | None = None
    """None for a new row."""
    current: RowJob | None = None
    """The row's job, unless it was deleted."""
    reused: RowJob | None = None
    """The current job or an earlier one that makes the draft's clip. None if it needs a new job."""

    @property
    def keeps_job(self) -> bool:
        return self.reused is not None and self.reused is self.current

    @property
    def adds_row(self) -> bool:
        return self.row is None or self.row.outcome == "pruned"

    @property
    def supersedes(self) -> bool:
        """Whether the row now asks for another clip than before."""
        return bool(self.row and self.row.digest != self.draft.digest and not self.keeps_job)


def find_rows(
    db: Database, connection: sa.Connection, identities: Collection[str]
) -> dict[str, RowRecord]:
    """The rows that the batch has of these, by identity."""
    these = among(db, batch_rows.c.identity, list(identities))
    found = connection.execute(sa.select(batch_rows).where(these))
    return {row.identity: RowRecord.of(row) for row in found}


def find_jobs(
    db: Database, connection: sa.Connection, job_ids: Collection[str], lock: bool
) -> dict[str, RowJob]:
    if not job_ids:
        return {}
    columns = (jobs.c[name] for name in RowJob.__dataclass_fields__)
    query = sa.select(*columns).where(among(db, jobs.c.id, job_ids)).order_by(jobs.c.id)
    found = connection.execute(query.with_for_update() if lock else query)
    return {job.id: RowJob(**job._asdict()) for job in found}


def compare(
    db: Database,
    connection: sa.Connection,
    card: ModelCard | None,
    drafts: Sequence[Draft],
    *,
    lock: bool,
) -> list[Change]:
    """The changes for those drafts that are new or differ from their row.

    With `lock`, the jobs in them can neither end nor be deleted before the transaction does.
    """
    rows = find_rows(db, connection, [draft.identity for draft in drafts])
    differing = {
        row.identity: row
        for draft in drafts
        if (row := rows.get(draft.identity))
        and (
            row.digest != draft.digest
            or row.outcome in ("deleted", "pruned")
            or draft.sources not in (None, row.sources)
        )
    }
    earlier = earlier_job_ids(db, connection, list(differing))
    job_ids = [row.job_id for row in differing.values()]
    job_ids += [job_id for some in earlier.values() for job_id in some]
    found = find_jobs(db, connection, job_ids, lock)
    rejected = _rejected_jobs(db, connection, list(differing))

    changes: list[Change] = []
    for draft in drafts:
        if row := differing.get(draft.identity):
            past = [found[job_id] for job_id in earlier[row.identity] if job_id in found]
            change = _change(draft, row, found.get(row.job_id), past, rejected[row.identity], card)
            changes += filter(None, [change])
        elif draft.identity not in rows:
            changes.append(Change(draft))
    return changes


def tally(changes: Sequence[Change], submitted: int) -> RowsTaken:
    moved = [change for change in changes if not change.keeps_job]
    present = [change for change in moved if not change.adds_row]
    changed = sum(bool(change.current or change.reused) for change in present)
    set_aside = [
        change.current
        for change in moved
        if change.current and change.current.status == "succeeded"
    ]
    return RowsTaken(
        added=len(moved) - changed,
        changed=changed,
        unchanged=submitted - len(moved),
        updated=len(changes) - len(moved),
        restored=sum(bool(change.reused) for change in moved),
        redone=len(present) - changed,
        superseded_clips=len(set_aside),
        superseded_gpu_seconds=sum(job.gpu_seconds for job in set_aside),
    )


def differ_by_reseeding(job: RowJob, draft: Draft, card: ModelCard | None) -> bool:
    """Whether reseeding leads from the job to the draft, or from the draft to the job."""
    seed = json.loads(draft.columns["request"])["seed"]
    related = seed in _seeds(job.seed, draft.row_id) or job.seed in _seeds(seed, draft.row_id)
    return related and _same_but_for_seed(job, draft, card)


def earlier_job_ids(
    db: Database, connection: sa.Connection, identities: Collection[str]
) -> defaultdict[str, list[str]]:
    """Newest first, so that a reseeded clip comes before the flagged one that it replaced."""
    job_ids = defaultdict(list)
    if identities:
        query = sa.select(superseded_jobs).where(among(db, superseded_jobs.c.identity, identities))
        for job in connection.execute(query.order_by(superseded_jobs.c.job_id.desc())):
            job_ids[job.identity].append(job.job_id)
    return job_ids


def _rejected_jobs(
    db: Database, connection: sa.Connection, identities: Collection[str]
) -> defaultdict[str, list[RowJob]]:
    """The rows' rejected jobs as their reviews remember them, since they may have been deleted."""
    rejected = defaultdict(list)
    if identities:
        these = among(db, reviews.c.identity, identities)
        for each in connection.execute(
            sa.select(reviews).where(these).filter_by(decision="rejected")
        ):
            job = RowJob(
                each.job_id, "succeeded", each.request or "", each.request_negative, None, 0
            )
            rejected[each.identity].append(job)
    return rejected


def _change(
    draft: Draft,
    row: RowRecord,
    current: RowJob | None,
    past: list[RowJob],
    rejected: list[RowJob],
    card: ModelCard | None,
) -> Change | None:
    """What the draft does to a row that exists. It never renders a rejected clip again."""
    if current and (row.digest == draft.digest or _makes_clip(current, draft, card)):
        return Change(draft, row, current, current)
    unwanted = [job for job in rejected if job.request and _makes_clip(job, draft, card)]
    # The row's job is gone, and its clip was rejected, so the row stays as it is.
    for job in rejected:
        if job.id == row.job_id and (job in unwanted or row.digest == draft.digest):
            return None
    for job in past:
        if job.status == "succeeded" and _makes_clip(job, draft, card):
            return Change(draft, row, current, job)
    return Change(
        draft.reseeded({job.seed for job in unwanted}) if unwanted else draft, row, current
    )


def _makes_clip(job: RowJob, draft: Draft, card: ModelCard | None) -> bool:
    """Whether the job's request differs from the draft's only in ways that leave the clip alone.

    Those are metadata, a default that is spelt out, and a seed that came from reseeding.
    """
    seed = json.loads(draft.columns["request"])["seed"]
    return _same_but_for_seed(job, draft, card) and job.seed in _seeds(seed, draft.row_id)


def _same_but_for_seed(job: RowJob, draft: Draft, card: ModelCard | None) -> bool:
    had, asked = json.loads(job.request), json.loads(draft.columns["request"])
    try:
        old = _essence(had, job.request_negative, card, draft.inputs)
        return old == _essence(asked, draft.columns["request_negative"], card, draft.inputs)
    except InvalidRequest:
        return False


def _essence(
    fields: dict[str, Any],
    negative_digest: str | None,
    card: ModelCard | None,
    sources: Sources,
) -> str:
    """All that decides a clip but its seed. A digest stands in for a long negative prompt."""
    fields = fields | {"seed": 0, "metadata": None}
    if negative_digest:
        fields["negative_prompt"] = negative_digest
    request = JobRequest.model_validate(fields)
    made = resolve(request, card, sources) if card else request
    return f"{made.model_dump_json(exclude={'warnings'})} {needs_upsampling(request)}"


def _seeds(seed: int, row_id: str) -> Iterator[int]:
    for _ in range(1 + _MOST_RESEEDS):
        yield seed
        seed = next_seed(seed, row_id)
