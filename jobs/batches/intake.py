"""Gives jobs to a batch's new, changed, retried and reseeded rows, a bounded number at a time."""

import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import sqlalchemy as sa

from ...spec.batch import MAX_ROWS_A_CALL, NewRows, Retried, RowsTaken
from ...spec.errors import InvalidRequest
from ...spec.job import Tenant
from ...spec.jsontext import brief
from ...spec.review import Clips, Reviewed
from ...spec.upload import NOT_UPLOADED, inputs_of, with_inputs
from ..db.bulk import among
from ..db.database import Database
from ..db.tables import WITH_JOBS, BatchRecord, RowRecord, Variant, batch_rows, jobs, uploads
from ..db.texts import TextStore, to_json
from ..errors import Conflict, QueueFull
from ..fleet import pins
from ..queue.intake import room
from ..stats.budgets import require_budget
from ..storage.uploads import require as require_uploads
from . import attachments, control
from .applying import apply
from .changes import Change, compare, itemize, tally
from .clips import RowClips, cancel_running, clips_of, differ_by_reseeding, find_rows
from .row_checks import Draft, Drafter
from .selection import Selected, select_all, variants_of

_RETRY_AFTER_SECONDS = 2
_DIGEST_LENGTH = 32  # An upload's id ends in this many digits of its content's hash.


def add_rows(
    db: Database, texts: TextStore, tenant: Tenant, batch: BatchRecord, new: NewRows
) -> RowsTaken:
    """Bring the batch in line with these rows, rendering only the clips that it has not made."""
    card = control.pinned_card(db, batch)
    drafts = Drafter(db, texts, batch, card).draft_all(new)
    upload_ids = {upload for draft in drafts for upload in draft.forecast.inputs.values()}
    upload_ids |= {file for draft in drafts for file in attachments.ids_in(draft.attachments)}
    require_uploads(db, tenant.name, upload_ids)
    with control.changing(db, batch.id) as (connection, batch):
        control.refuse_cancelled(batch)
        rows = find_rows(db, connection, [draft.identity for draft in drafts])
        changes = compare(db, connection, card, drafts, rows, lock=True)
        fitting = _within_limit(db, connection, tenant, changes)
        running = apply(db, connection, batch, fitting, closed=False)
        adapters = {change.draft.adapter for change in fitting if change.draft.adapter}
        if adapters:
            db.lock(connection, "pools")
            pins.pin_adapters(connection, batch.id, adapters)
    cancel_running(db, running)
    if left := len(changes) - len(fitting):
        raise _queue_full(tenant, f"{left} of these rows did not fit; send all of them again later")
    return tally(changes, len(drafts))


def preview_rows(db: Database, texts: TextStore, batch: BatchRecord, new: NewRows) -> RowsTaken:
    """Return what `add_rows` would. The rows' inputs need not have been uploaded yet."""
    control.refuse_cancelled(batch)
    card = control.pinned_card(db, batch)
    drafts = Drafter(db, texts, batch, card).draft_all(_with_known_uploads(db, batch, new))
    with db.connect() as connection:
        rows = find_rows(db, connection, [draft.identity for draft in drafts])
        changes = compare(db, connection, card, drafts, rows, lock=False)
    taken = tally(changes, len(drafts))
    return taken.model_copy(update=itemize(drafts, rows, changes)) if new.itemize else taken


def retry(
    db: Database, texts: TextStore, tenant: Tenant, batch: BatchRecord, reseed: bool
) -> Retried:
    """Queue failed and cancelled rows again as they are, and flagged ones with another seed."""
    drafter = Drafter(db, texts, batch, control.pinned_card(db, batch))
    with control.changing(db, batch.id) as (connection, batch):
        if batch.state == "cancelled":
            control.set_state(db, connection, batch, "active")
    outcomes = ["failed", "cancelled", "flagged"] if reseed else ["failed", "cancelled"]
    due = (
        sa.select(batch_rows)
        .select_from(WITH_JOBS)
        .where(batch_rows.c.batch_id == batch.id, batch_rows.c.outcome.in_(outcomes))
        .where(batch_rows.c.number > sa.bindparam("after"))
    )
    page = due.order_by(batch_rows.c.number).limit(MAX_ROWS_A_CALL)
    retried, left, after = 0, 0, -1
    while not left:
        with db.connect() as connection:
            rows = [RowRecord.of(row) for row in connection.execute(page, {"after": after})]
            flagged = [row for row in rows if row.outcome == "flagged"]
            variants = variants_of(db, connection, batch, flagged)
        if not rows:
            return Retried(retried=retried, left=0)
        by_number = {row.number: row for row in chain(rows, *variants.values())}
        with_cameras = [by_number[number] for number in sorted(by_number)]
        done = _render_again(db, drafter, tenant, batch, with_cameras, reseeded=variants)
        retried += done.retried
        left = done.left
        after = rows[-1].number
    if not retried:
        raise _queue_full(tenant, "retry when some have started")
    with db.connect() as connection:
        later = sa.select(sa.func.count()).select_from(due.subquery())
        left += connection.execute(later, {"after": after}).scalar_one()
    return Retried(retried=retried, left=left)


def reseed(
    db: Database, texts: TextStore, tenant: Tenant, batch: BatchRecord, clips: Clips
) -> Reviewed:
    """Give these rows a new job with another seed. Their clips are kept as superseded."""
    drafter = Drafter(db, texts, batch, control.pinned_card(db, batch))
    with db.connect() as connection:
        named = set(select_all(db, connection, batch, clips))
    ended = "succeeded", "flagged", "failed", "cancelled"
    current = sorted((clip.row for clip in named if clip.is_current), key=lambda row: row.number)
    variants = {row.variant for row in current if row.outcome in ended}
    rows = [row for row in current if row.variant in variants]
    done = _render_again(db, drafter, tenant, batch, rows, reseeded=variants)
    if done.left:
        raise _queue_full(tenant, f"{done.left} of these rows did not fit; reseed them again later")
    skipped = len(current) - done.retried
    return Reviewed(changed=done.retried, unchanged=len(named) - len(current), skipped=skipped)


def undo_reseeding(
    db: Database, texts: TextStore, batch: BatchRecord, earlier: Sequence[Selected]
) -> None:
    """Give rows these earlier clips back, where only reseeding has set them aside."""
    card = control.pinned_card(db, batch)
    wanted = {clip.row: clip.job_id for clip in earlier}
    drafts = _draft_again(db, Drafter(db, texts, batch, card), wanted)
    with control.changing(db, batch.id) as (connection, batch):
        changes = []
        for row, draft, known in _still_current(db, connection, drafts):
            for clip in known.earlier:
                is_wanted = clip.job_id == wanted[row] and clip.status in ("succeeded", None)
                if is_wanted and differ_by_reseeding(draft, clip, card):
                    changes.append(Change(draft, row, known.current, clip, renders=False))
        restored = {change.draft.identity: change.row for change in changes if change.row}
        variants = variants_of(db, connection, batch, restored.values())
        cameras = (row for row in chain(*variants.values()) if row.outcome != "pruned")
        behind = [row for row in cameras if row.identity not in restored]
        running = apply(db, connection, batch, _without_variants_of(behind, changes))
    cancel_running(db, running)
    if behind:
        raise Conflict(
            f"Group {brief(behind[0].group_name)} keeps its new seed, since its row "
            f"{brief(behind[0].row_id)} has no clip from before the reseeding"
        )


def _render_again(
    db: Database,
    drafter: Drafter,
    tenant: Tenant,
    batch: BatchRecord,
    rows: Sequence[RowRecord],
    reseeded: Collection[Variant],
) -> Retried:
    """Give these rows new jobs, as far as the tenant's limit allows.

    The rows of a variant among `reseeded` get a seed that none of their jobs has had.
    """
    drafts = _draft_again(db, drafter, rows)
    with control.changing(db, batch.id) as (connection, batch):
        control.refuse_cancelled(batch)
        current = _still_current(db, connection, drafts)
        used: dict[Variant, set[int | None]] = defaultdict(set)
        for row, _, known in current:
            used[row.variant].update(clip.seed for clip in known)
        changes = []
        for row, draft, known in current:
            if known.current is None or known.current.status is None:
                continue  # Its job was deleted, and its inputs may have expired with that.
            if row.variant in reseeded:
                changes.append(Change(draft.reseeded(used[row.variant]), row, known.current))
            else:
                changes.append(Change(draft, row, known.current, known.current))
        fitting = _within_limit(db, connection, tenant, changes)
        left_out = {change.row for change in changes} - {change.row for change in fitting}
        split = [row for row in left_out if row and row.variant in reseeded]
        fitting = _without_variants_of(split, fitting)
        running = apply(db, connection, batch, fitting)
    cancel_running(db, running)
    return Retried(retried=len(fitting), left=len(changes) - len(fitting))


def _without_variants_of(rows: Sequence[RowRecord], changes: Sequence[Change]) -> list[Change]:
    """Leave out the changes to the variants of these rows, so that each keeps one seed."""
    variants = {row.variant for row in rows}
    return [change for change in changes if change.row and change.row.variant not in variants]


def _draft_again(
    db: Database, drafter: Drafter, rows: Collection[RowRecord]
) -> dict[RowRecord, Draft]:
    """Draft each row from the request of its current clip."""
    with db.connect() as connection:
        known = clips_of(db, connection, rows, lock=False)
    drafts = {}
    for row in rows:
        clip = known[row.identity].current
        if clip and clip.request:
            with suppress(InvalidRequest):  # The row can never run, so it stays as it is.
                drafts[row] = drafter.draft_again(row, clip.request)
    return drafts


def _still_current(
    db: Database, connection: sa.Connection, drafts: dict[RowRecord, Draft]
) -> list[tuple[RowRecord, Draft, RowClips]]:
    """Lock the rows' jobs, and leave out the rows that have changed since they were drafted."""
    known = clips_of(db, connection, drafts, lock=True)
    stored = find_rows(db, connection, known)
    unchanged = []
    for row, draft in drafts.items():
        latest = stored.get(row.identity)
        if latest and _as_submitted(latest) == _as_submitted(row):
            unchanged.append((row, draft, known[row.identity]))
    return unchanged


def _as_submitted(row: RowRecord) -> tuple[str | None, ...]:
    return row.job_id, row.digest, row.group_name, row.attachments


def _within_limit(
    db: Database, connection: sa.Connection, tenant: Tenant, changes: list[Change]
) -> list[Change]:
    """Return those of the changes that keep the tenant within its limit on queued jobs."""
    if any(change.renders for change in changes):
        require_budget(connection, tenant)
    places = room(db, connection, tenant)
    if places is None:
        return changes
    fitting = []
    for change in changes:
        # A new job that replaces an unfinished one takes over its place.
        if change.renders and (change.row is None or change.row.outcome):
            if places <= 0:
                continue
            places -= 1
        fitting.append(change)
    return fitting


def _with_known_uploads(db: Database, batch: BatchRecord, new: NewRows) -> NewRows:
    """Replace the ids that a client has guessed for its inputs with those of stored uploads.

    A client can compute the hash in a file's id, but only guess its `image_` or `video_`. Of a URL
    it knows neither, so one that the batch has fetched before is taken to give the same file.
    """
    digests, unfetched = [], []
    for row in new.rows:
        for upload_id in inputs_of(row).values():
            digests.append(upload_id[-_DIGEST_LENGTH:])
            if upload_id.endswith(NOT_UPLOADED):
                unfetched.append(to_json(row.get("sources")))
    if not digests:
        return new
    with db.connect() as connection:
        by_digest = _uploads_by_digest(db, connection, batch.tenant, digests)
        by_sources = _inputs_by_sources(db, connection, batch.id, unfetched)

    def with_stored_inputs(row: dict[str, Any]) -> dict[str, Any]:
        stored = {}
        for name, guess in inputs_of(row).items():
            if guess.endswith(NOT_UPLOADED):
                found = by_sources.get(to_json(row.get("sources")), {}).get(name)
            else:
                found = by_digest.get(guess[-_DIGEST_LENGTH:])
            if found:
                stored[name] = found
        return with_inputs(row, stored)

    return new.model_copy(update={"rows": [with_stored_inputs(row) for row in new.rows]})


def _uploads_by_digest(
    db: Database, connection: sa.Connection, tenant: str, digests: Collection[str]
) -> dict[str, str]:
    """Return the ids of the tenant's uploads that have these digests."""
    possible_ids = [f"{kind}_{digest}" for digest in digests for kind in ("image", "video")]
    query = sa.select(uploads.c.id).where(among(db, uploads.c.id, possible_ids))
    ids: Sequence[str] = connection.scalars(query.filter_by(tenant=tenant)).all()
    return {upload_id[-_DIGEST_LENGTH:]: upload_id for upload_id in ids}


def _inputs_by_sources(
    db: Database, connection: sa.Connection, batch_id: int, sources: Collection[str]
) -> dict[str, dict[str, str]]:
    """Return the uploads, by input name, of the batch's rows that have these `sources`."""
    if not sources:
        return {}
    query = sa.select(batch_rows.c.sources, jobs.c.request).select_from(WITH_JOBS)
    query = query.where(batch_rows.c.batch_id == batch_id, among(db, batch_rows.c.sources, sources))
    rows = connection.execute(query.where(jobs.c.id.is_not(None)))
    return {row.sources: inputs_of(json.loads(row.request)) for row in rows}


def _queue_full(tenant: Tenant, remedy: str) -> QueueFull:
    message = f"Tenant {tenant.name} has {tenant.max_queued} jobs queued, which is its limit"
    return QueueFull(f"{message}: {remedy}", _RETRY_AFTER_SECONDS)
