"""Compares submitted rows with a batch's, and decides which clip each row gets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from ...spec.batch import RowsTaken
from ...spec.card import ModelCard
from ..db.database import Database
from ..db.tables import RowRecord
from .clips import KnownClip, RowClips, asks_for, clips_of
from .row_checks import Draft


@dataclass(frozen=True, slots=True)
class Change:
    """What happens to one row."""

    draft: Draft
    row: RowRecord | None = None
    """None for a new row."""
    before: KnownClip | None = None
    """The clip that the row has now. None for a new or pruned row."""
    after: KnownClip | None = None
    """The clip that the row gets, if that is one that it has or has had."""
    renders: bool = True
    """Whether the row needs a new job."""

    @property
    def keeps_job(self) -> bool:
        return not self.renders and self.after is self.before

    @property
    def redoes_deleted_job(self) -> bool:
        return self.renders and self.before is not None and self.before.status is None

    @property
    def supersedes(self) -> bool:
        """Whether the row now asks for another clip than before."""
        if self.row is None or self.row.digest == self.draft.digest:
            return False
        return self.after is None or self.after is not self.before


def compare(
    db: Database,
    connection: sa.Connection,
    card: ModelCard | None,
    drafts: Sequence[Draft],
    rows: Mapping[str, RowRecord],
    *,
    lock: bool,
) -> list[Change]:
    """Return the changes for those drafts that are new, or differ from their entry in `rows`."""
    differing = [
        rows[draft.identity]
        for draft in drafts
        if draft.identity in rows and _differs(draft, rows[draft.identity])
    ]
    known = clips_of(db, connection, differing, lock=lock)
    changes = []
    for draft in drafts:
        if draft.identity not in rows:
            changes.append(Change(draft))
        elif draft.identity in known:
            change = _change(draft, rows[draft.identity], known[draft.identity], card)
            if change:
                changes.append(change)
    return changes


def tally(changes: Sequence[Change], submitted: int) -> RowsTaken:
    """Count the changes by kind, for the answer to a call that sent `submitted` rows."""
    moved = [change for change in changes if not change.keeps_job]
    replaced = [change.before for change in moved if change.before]
    redone = [change for change in moved if change.redoes_deleted_job]
    changed = len(replaced) - len(redone)
    superseded = [clip for clip in replaced if clip.status == "succeeded"]
    return RowsTaken(
        added=len(moved) - changed,
        changed=changed,
        unchanged=submitted - len(moved),
        updated=len(changes) - len(moved),
        restored=len([change for change in moved if not change.renders]),
        redone=len(redone),
        superseded_clips=len(superseded),
        superseded_gpu_seconds=sum(clip.gpu_seconds for clip in superseded),
    )


def itemize(
    drafts: Sequence[Draft], rows: Mapping[str, RowRecord], changes: Sequence[Change]
) -> dict[str, list[int]]:
    """Return the positions of the drafts that change the batch, and of those with work left."""
    by_identity = {change.draft.identity: change for change in changes}
    to_send, to_render = [], []
    for position, draft in enumerate(drafts):
        change = by_identity.get(draft.identity)
        if change:
            to_send.append(position)
        if change and not change.keeps_job:
            has_work = change.renders
        else:
            has_work = rows[draft.identity].outcome is None
        if has_work:
            to_render.append(position)
    return {"to_send": to_send, "to_render": to_render}


def _differs(draft: Draft, row: RowRecord) -> bool:
    return (
        row.digest != draft.digest
        or row.outcome in ("deleted", "pruned")
        or draft.sources not in (None, row.sources)
        or _is_relabelled(draft, row)
    )


def _is_relabelled(draft: Draft, row: RowRecord) -> bool:
    return (draft.group_name, draft.attachments) != (row.group_name, row.attachments)


def _change(draft: Draft, row: RowRecord, known: RowClips, card: ModelCard | None) -> Change | None:
    """Give the row the latest of its clips that the draft asks for, or else a new one.

    Returns None if the row stays as it is.
    """
    current = known.current
    if current and row.digest == draft.digest:
        clip: KnownClip | None = current
    else:
        matching = (candidate for candidate in known if asks_for(draft, candidate, card))
        clip = next(matching, None)
    if clip is None:
        return Change(draft, row, current)
    has_job = clip.status is not None
    if clip.status == "succeeded" or (clip is current and has_job):
        return Change(draft, row, current, clip, renders=False)
    # The clip's file is gone or was never made. A rejected one is not rendered again.
    if clip.rejected and clip is current:
        return Change(draft, row, clip, clip, renders=False) if _is_relabelled(draft, row) else None
    if clip.rejected:
        used = {other.seed for other in known if asks_for(draft, other, card)}
        return Change(draft.reseeded(used), row, current)
    if clip.seed is None:
        return Change(draft, row, current)
    return Change(draft.with_seed(clip.seed), row, current, clip)
