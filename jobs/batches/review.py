"""Rejects, accepts and scores clips. A review belongs to the clip, and outlives its jobs."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from operator import attrgetter
from typing import Literal, NamedTuple

import sqlalchemy as sa

from ...spec.batch import Verdict, check_score_name
from ...spec.errors import InvalidRequest
from ...spec.fidelity import FIDELITY
from ...spec.jsontext import brief
from ...spec.review import (
    Clips,
    Rejection,
    RejectionPage,
    Reviewed,
    ScoredClip,
    Scores,
    camera_score,
)
from ...spec.views import captions_of
from ..db.bulk import among
from ..db.database import Database, Row
from ..db.tables import BatchRecord, batch_rows, clips, jobs, scores
from . import control
from .clips import add_entries
from .selection import Selected, select_all, select_clips

_NO_REASON = "It was rejected in review"
_UPDATE = clips.update().where(clips.c.job_id == sa.bindparam("job"))
_VERDICT = {"score", "answer", "model", "question"}


class _Decision(NamedTuple):
    decision: Literal["accepted", "rejected"]
    reason: str | None


def reject(db: Database, batch: BatchRecord, named: Clips) -> Reviewed:
    """Reject the clips. One that is named without a reason keeps any that it had."""
    with control.changing(db, batch.id) as (connection, batch):
        found = select_all(db, connection, batch, named)
        entries = _entries(db, connection, found)
        changes = {}
        for clip, name in found.items():
            earlier = entries[clip.job_id].reason if clip.job_id in entries else None
            changes[clip] = _Decision("rejected", name.reason or earlier or _NO_REASON)
        # A camera that is still to be rendered is rejected with the rest of its variant.
        seen = {clip.row.variant for clip in found if clip.is_current and clip.has_clip}
        return _decide(
            db, connection, changes, {clip for clip in found if clip.row.variant in seen}
        )


def accept(db: Database, batch: BatchRecord, named: Clips) -> tuple[Reviewed, list[Selected]]:
    """Accept the clips. Also returns those that their rows no longer have."""
    with control.changing(db, batch.id) as (connection, batch):
        found = select_all(db, connection, batch, named)
        done = _decide(db, connection, dict.fromkeys(found, _Decision("accepted", None)))
        return done, [clip for clip in found if not clip.is_current]


def score(db: Database, batch: BatchRecord, call: Scores) -> Reviewed:
    """Store each clip's score, in place of any of that name."""
    check_score_name(call.name)
    with control.changing(db, batch.id) as (connection, batch):
        scored = _scored_clips(db, connection, batch, call)
        cameras = _cameras_of(db, connection, [clip for clip, named in scored if named.camera])
        given = _verdicts(call, scored, cameras)
        if call.dry_run:
            return Reviewed()
        entries = _entries(db, connection, given)
        stored = scores_of(db, connection, [entry.id for entry in entries.values()])
        updates, changed, unchanged = [], [], 0
        for clip, verdicts in given.items():
            entry = entries.get(clip.job_id)
            earlier = stored[entry.id] if entry else {}
            verdicts = _with_lowest(call.name, cameras.get(clip.job_id, []), earlier, verdicts)
            if all(earlier.get(name) == verdict for name, verdict in verdicts.items()):
                unchanged += 1
            elif _is_reviewable(clip, entry):
                changed.append((clip.row, clip.job_id))
                key = {"clip_id": entry.id if entry else clip.job_id, "batch_id": batch.id}
                for name, verdict in verdicts.items():
                    updates.append(key | {"name": name} | verdict.model_dump(include=_VERDICT))
        if updates:
            add_entries(db, connection, changed)
            insert = db.insert(scores)
            values = {column: insert.excluded[column] for column in _VERDICT}
            upsert = insert.on_conflict_do_update(index_elements=["clip_id", "name"], set_=values)
            connection.execute(upsert, updates)
    skipped = len(given) - len(changed) - unchanged
    return Reviewed(changed=len(changed), unchanged=unchanged, skipped=skipped)


def scores_of(
    db: Database, connection: sa.Connection, clip_ids: Collection[str]
) -> dict[str, dict[str, Verdict]]:
    """Return the scores of each of these clips, by name."""
    found: dict[str, dict[str, Verdict]] = {clip_id: {} for clip_id in clip_ids}
    query = sa.select(scores).where(among(db, scores.c.clip_id, clip_ids)).order_by(scores.c.name)
    for row in connection.execute(query):
        verdict = Verdict.model_validate(row._asdict() | {"measured": row.name == FIDELITY})
        found[row.clip_id][row.name] = verdict
    return found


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


def _scored_clips(
    db: Database, connection: sa.Connection, batch: BatchRecord, call: Scores
) -> list[tuple[Selected, ScoredClip]]:
    """Return the one clip that each score is for."""
    scored = []
    found = select_clips(db, connection, batch, call.clips)
    for name, matches in zip(call.clips, found, strict=True):
        unpruned = [clip for clip in matches if clip.row.outcome != "pruned"]
        outputs = unpruned or matches
        if len(outputs) > 1:
            raise InvalidRequest(
                f"id: {brief(name.id)} has {len(outputs)} outputs; say which one the score is "
                "for with output_index or job_id"
            )
        scored.append((outputs[0], name))
    return scored


def _cameras_of(
    db: Database, connection: sa.Connection, found: Collection[Selected]
) -> dict[str, list[str]]:
    """Return the cameras of each of these clips, by the id of its job, even a deleted one."""
    job_ids, cameras = {clip.job_id for clip in found}, {}
    if not job_ids:
        return {}
    for job_id, request in clips.c["job_id", "request"], jobs.c["id", "request"]:
        query = sa.select(job_id, request).where(among(db, job_id, job_ids), request.is_not(None))
        for known_id, document in connection.execute(query):
            cameras[known_id] = list(captions_of(json.loads(document)))
    return cameras


def _verdicts(
    call: Scores, scored: Iterable[tuple[Selected, ScoredClip]], cameras: Mapping[str, list[str]]
) -> dict[Selected, dict[str, Verdict]]:
    """Return what the call gives each clip, by the name of each score."""
    given: dict[Selected, dict[str, Verdict]] = defaultdict(dict)
    for clip, named in scored:
        name, known = call.name, cameras.get(clip.job_id)
        if named.camera and known:
            if named.camera not in known:
                raise InvalidRequest(
                    f"camera: row {brief(clip.row.row_id)} has no camera {brief(named.camera)}, "
                    f"only {', '.join(known)}"
                )
            name = camera_score(name, named.camera)
            check_score_name(name)
        given[clip][name] = Verdict(
            score=named.score, answer=named.answer, model=call.model, question=call.question
        )
    return given


def _with_lowest(
    name: str, cameras: list[str], earlier: dict[str, Verdict], given: dict[str, Verdict]
) -> dict[str, Verdict]:
    """Add the clip's own score, which is that of its worst camera, if all cameras now have one."""
    known, names = earlier | given, [camera_score(name, camera) for camera in cameras]
    if not (names and known.keys() >= set(names)):
        return given
    return {name: min((known[one] for one in names), key=attrgetter("score"))} | given


def _entries(db: Database, connection: sa.Connection, found: Iterable[Selected]) -> dict[str, Row]:
    """Return the reviews that these clips have, by the id of their job."""
    review = clips.c["id", "job_id", "decision", "reason"]
    of_clips = among(db, clips.c.job_id, [clip.job_id for clip in found])
    return {entry.job_id: entry for entry in connection.execute(sa.select(*review).where(of_clips))}


def _is_reviewable(clip: Selected, entry: Row | None) -> bool:
    """Whether the clip has been rendered, if only by an earlier job, or is rejected already."""
    if clip.has_clip:
        return True
    return entry is not None and (entry.id != entry.job_id or entry.decision == "rejected")


def _decide(
    db: Database,
    connection: sa.Connection,
    changes: dict[Selected, _Decision],
    even_unrendered: Collection[Selected] = (),
) -> Reviewed:
    """Store the decision on each clip."""
    entries = _entries(db, connection, changes)
    updates, unchanged = {}, 0
    for clip, decision in changes.items():
        entry = entries.get(clip.job_id)
        if entry and (entry.decision, entry.reason) == decision:
            unchanged += 1
        elif _is_reviewable(clip, entry) or clip in even_unrendered:
            updates[clip] = decision._asdict() | {"job": clip.job_id}
    if updates:
        add_entries(db, connection, [(clip.row, clip.job_id) for clip in updates])
        connection.execute(_UPDATE, list(updates.values()))
    skipped = len(changes) - len(updates) - unchanged
    return Reviewed(changed=len(updates), unchanged=unchanged, skipped=skipped)
