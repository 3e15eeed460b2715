"""Rejects, accepts and scores clips. A review belongs to a clip's job, and outlives it."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief
from ...spec.review import Clip, Rejection, RejectionPage, Reviewed, Scores
from ..db.bulk import among
from ..db.database import Database
from ..db.tables import BatchRecord, batch_rows, reviews
from . import control
from .changes import find_jobs
from .selection import Selected, select_clips

_NO_REASON = "It was rejected in review"


def reject(db: Database, batch: BatchRecord, clips: Sequence[Clip]) -> Reviewed:
    with control.changing(db, batch.id) as (connection, batch):
        found = select_clips(db, connection, batch, clips)
        named = {
            each.job_id: (each, clip.reason)
            for clip, some in zip(clips, found, strict=True)
            for each in some
        }
        before = _stored(db, connection, list(named))
        found_jobs = find_jobs(db, connection, named, lock=False)
        changes = {}
        for job_id, (each, reason) in named.items():
            old = before.get(job_id, {})
            values = {"decision": "rejected", "reason": reason or old.get("reason") or _NO_REASON}
            # With these, the clip is recognised even after its job has been deleted.
            if job := found_jobs.get(job_id):
                values |= {"request": job.request, "request_negative": job.request_negative}
                values["sha256"] = job.output and job.output["sha256"]
            changes[each] = values
        return _write(db, connection, changes)


def accept(
    db: Database, batch: BatchRecord, clips: Sequence[Clip]
) -> tuple[Reviewed, list[Selected]]:
    """Also returns those of the clips that their rows no longer have."""
    with control.changing(db, batch.id) as (connection, batch):
        named = [each for some in select_clips(db, connection, batch, clips) for each in some]
        changes = {each: {"decision": "accepted", "reason": None} for each in named}
        return _write(db, connection, changes), [each for each in named if not each.is_current]


def score(db: Database, batch: BatchRecord, scores: Scores) -> Reviewed:
    """A clip has one score, so a new one replaces the old."""
    with control.changing(db, batch.id) as (connection, batch):
        changes = {}
        found = select_clips(db, connection, batch, scores.clips)
        for clip, some in zip(scores.clips, found, strict=True):
            if len(outputs := [each for each in some if each.row.outcome != "pruned"] or some) > 1:
                raise InvalidRequest(
                    f"id: {brief(clip.id)} has {len(outputs)} outputs; say which one the score is "
                    "for with output_index or job_id"
                )
            changes[outputs[0]] = clip.model_dump(include={"score", "answer"})
            changes[outputs[0]] |= scores.model_dump(include={"model", "question"})
        return Reviewed() if scores.dry_run else _write(db, connection, changes)


def rejections(db: Database, batch: BatchRecord, limit: int, cursor: str | None) -> RejectionPage:
    """All rejected clips of the batch, including those whose rows have had another job since."""
    query = (
        sa.select(*reviews.c["job_id", "sha256", "reason"])
        .add_columns(batch_rows.c.row_id.label("id"), batch_rows.c.output_index)
        .join_from(reviews, batch_rows, reviews.c.identity == batch_rows.c.identity)
        .where(reviews.c.batch_id == batch.id, reviews.c.decision == "rejected")
        .where(reviews.c.job_id > (cursor or "").replace("\0", ""))
    )
    with db.connect() as connection:
        found = connection.execute(query.order_by(reviews.c.job_id).limit(limit + 1)).all()
    return RejectionPage(
        data=[Rejection(**row._asdict()) for row in found[:limit]],
        next_cursor=found[limit - 1].job_id if len(found) > limit else None,
    )


def _stored(db: Database, connection: sa.Connection, job_ids: list[str]) -> dict[str, Any]:
    found = connection.execute(sa.select(reviews).where(among(db, reviews.c.job_id, job_ids)))
    return {review.job_id: review._asdict() for review in found}


def _write(
    db: Database, connection: sa.Connection, changes: dict[Selected, dict[str, Any]]
) -> Reviewed:
    """Set these columns of each clip's review, and leave its others as they are."""
    clips = {each: values for each, values in changes.items() if each.has_clip}
    before = _stored(db, connection, [each.job_id for each in clips])
    rows = []
    for each, values in clips.items():
        key = {"job_id": each.job_id, "batch_id": each.row.batch_id, "identity": each.row.identity}
        old = before.get(each.job_id) or dict.fromkeys(reviews.c.keys()) | key
        if old | values != old:
            rows.append(old | values)
    if rows:
        insert = db.insert(reviews)
        upsert = insert.on_conflict_do_update(index_elements=["job_id"], set_=dict(insert.excluded))
        connection.execute(upsert, rows)
    skipped = len(changes) - len(clips)
    return Reviewed(changed=len(rows), unchanged=len(clips) - len(rows), skipped=skipped)
