"""Rejects, accepts and scores clips. A review belongs to the clip, and outlives its jobs."""

from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief
from ...spec.review import Clip, Rejection, RejectionPage, Reviewed, Scores
from ..db.bulk import among
from ..db.database import Database, Row
from ..db.tables import BatchRecord, batch_rows, clips, jobs
from . import control
from .clips import add_entries
from .selection import Selected, select_all, select_clips

_NO_REASON = "It was rejected in review"
_UPDATE = clips.update().where(clips.c.job_id == sa.bindparam("job"))


def reject(db: Database, batch: BatchRecord, named: Sequence[Clip]) -> Reviewed:
    """Reject the clips. One that is named without a reason keeps any that it had."""
    with control.changing(db, batch.id) as (connection, batch):
        found = select_clips(db, connection, batch, named)
        reasons = {}
        for name, matches in zip(named, found, strict=True):
            for clip in matches:
                reasons[clip] = name.reason
        entries = _entries(db, connection, reasons)
        changes = {}
        for clip, reason in reasons.items():
            earlier = entries[clip.job_id].reason if clip.job_id in entries else None
            changes[clip] = {"decision": "rejected", "reason": reason or earlier or _NO_REASON}
        return _write(db, connection, changes)


def accept(
    db: Database, batch: BatchRecord, named: Sequence[Clip]
) -> tuple[Reviewed, list[Selected]]:
    """Accept the clips. Also returns those that their rows no longer have."""
    with control.changing(db, batch.id) as (connection, batch):
        found = select_all(db, connection, batch, named)
        changes = {clip: {"decision": "accepted", "reason": None} for clip in found}
        return _write(db, connection, changes), [clip for clip in found if not clip.is_current]


def score(db: Database, batch: BatchRecord, scores: Scores) -> Reviewed:
    """Store each clip's score, in place of any that it had."""
    scorer = {"model": scores.model, "question": scores.question}
    with control.changing(db, batch.id) as (connection, batch):
        changes = {}
        found = select_clips(db, connection, batch, scores.clips)
        for name, matches in zip(scores.clips, found, strict=True):
            unpruned = [clip for clip in matches if clip.row.outcome != "pruned"]
            outputs = unpruned or matches
            if len(outputs) > 1:
                raise InvalidRequest(
                    f"id: {brief(name.id)} has {len(outputs)} outputs; say which one the score is "
                    "for with output_index or job_id"
                )
            changes[outputs[0]] = {"score": name.score, "answer": name.answer} | scorer
        return Reviewed() if scores.dry_run else _write(db, connection, changes)


def rejections(db: Database, batch: BatchRecord, limit: int, cursor: str | None) -> RejectionPage:
    """Return a page of the batch's rejected clips, even those that their rows no longer have."""
    query = (
        sa.select(*clips.c["id", "job_id", "sha256", "reason"], jobs.c.output)
        .add_columns(batch_rows.c.row_id, batch_rows.c.output_index)
        .join_from(clips, batch_rows, clips.c.identity == batch_rows.c.identity)
        .outerjoin(jobs, jobs.c.id == clips.c.job_id)
        .where(clips.c.batch_id == batch.id, clips.c.decision == "rejected")
        .where(clips.c.job_id > (cursor or "").replace("\0", ""))
    )
    with db.connect() as connection:
        found = connection.execute(query.order_by(clips.c.job_id).limit(limit + 1)).all()
    shown = [
        Rejection(
            first_job_id=clip.id,
            job_id=clip.job_id,
            id=clip.row_id,
            output_index=clip.output_index,
            sha256=clip.output["sha256"] if clip.output else clip.sha256,
            reason=clip.reason,
        )
        for clip in found[:limit]
    ]
    return RejectionPage(data=shown, next_cursor=shown[-1].job_id if len(found) > limit else None)


def _entries(db: Database, connection: sa.Connection, found: Iterable[Selected]) -> dict[str, Row]:
    """Return the reviews that these clips have, by the id of their job."""
    review = clips.c["id", "job_id", "decision", "reason", "score", "answer", "model", "question"]
    of_clips = among(db, clips.c.job_id, [clip.job_id for clip in found])
    return {entry.job_id: entry for entry in connection.execute(sa.select(*review).where(of_clips))}


def _write(
    db: Database, connection: sa.Connection, changes: dict[Selected, dict[str, Any]]
) -> Reviewed:
    """Set these columns of each clip's review, and leave its others as they are."""
    entries = _entries(db, connection, changes)
    updates, unchanged = {}, 0
    for clip, values in changes.items():
        entry = entries.get(clip.job_id)
        is_rendered_again = entry is not None and entry.id != entry.job_id
        if entry and all(getattr(entry, column) == value for column, value in values.items()):
            unchanged += 1
        elif clip.has_clip or is_rendered_again:
            updates[clip] = values | {"job": clip.job_id}
    if updates:
        add_entries(db, connection, [(clip.row, clip.job_id) for clip in updates])
        connection.execute(_UPDATE, list(updates.values()))
    skipped = len(changes) - len(updates) - unchanged
    return Reviewed(changed=len(updates), unchanged=unchanged, skipped=skipped)
