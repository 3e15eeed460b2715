"""Finds the rows and jobs that a call names, by a row's id or by a job's."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief
from ...spec.review import Clip, Clips
from ..db.bulk import among
from ..db.database import Database
from ..db.tables import BatchRecord, RowRecord, Variant, batch_rows, clips

_UNKNOWN_SHOWN = 5
_MOST_SELECTED = 10_000


@dataclass(frozen=True, slots=True)
class Selected:
    """A clip that a call has named."""

    row: RowRecord
    job_id: str
    """The row's current job, or one that it had before."""

    @property
    def is_current(self) -> bool:
        return self.job_id == self.row.job_id

    @property
    def has_clip(self) -> bool:
        """Whether there is a clip to review. A deleted job's may still be in an export."""
        return not self.is_current or self.row.outcome in ("succeeded", "flagged", "deleted")


def select_clips(
    db: Database, connection: sa.Connection, batch: BatchRecord, named: Sequence[Clip]
) -> list[list[Selected]]:
    """Return the clips that each of `named` stands for. Refuses all if one names nothing."""
    row_ids = {str(name.id) for name in named if not name.job_id}
    by_id = _rows_by_id(db, connection, batch, row_ids)
    # An `id` that is no row's may be a job's.
    job_ids = {str(name.job_id or name.id) for name in named if name.job_id or name.id not in by_id}
    by_job = _clips_by_job(db, connection, batch, job_ids)

    def select(name: Clip) -> list[Selected]:
        given = str(name.job_id or name.id)
        if given in by_job:
            return [by_job[given]]
        if name.job_id:
            return []
        rows = by_id.get(given) or _rows_of_sweep(connection, batch, given)
        return [
            Selected(row, row.job_id)
            for row in rows
            if name.output_index in (None, row.output_index)
        ]

    found = [select(name) for name in named]
    unknown = [_describe(name) for name, matches in zip(named, found, strict=True) if not matches]
    if unknown:
        shown = ", ".join(unknown[:_UNKNOWN_SHOWN])
        if len(unknown) > _UNKNOWN_SHOWN:
            shown += f" and {len(unknown) - _UNKNOWN_SHOWN:,} more"
        raise InvalidRequest(
            f"Nothing was changed, as batch {batch.name} has no row or clip {shown}; "
            f"`reelq batch rows {batch.name}` lists them"
        )
    if sum(len(matches) for matches in found) > _MOST_SELECTED:
        raise InvalidRequest(
            f"These ids have more than the {_MOST_SELECTED:,} outputs that a call takes; name fewer"
        )
    return found


def select_all(
    db: Database, connection: sa.Connection, batch: BatchRecord, call: Clips
) -> dict[Selected, Clip]:
    """Return the clips that a call acts on, each with the name that selected it.

    A clip brings the other cameras of its variant with it, unless the call says `alone`.
    """
    found = select_clips(db, connection, batch, call.clips)
    named = {clip: name for name, same in zip(call.clips, found, strict=True) for clip in same}
    if call.alone:
        return named
    variants = variants_of(db, connection, batch, [clip.row for clip in named])
    selected = dict(named)
    current = {clip.row.variant: name for clip, name in named.items() if clip.is_current}
    for variant, name in current.items():
        for row in variants[variant]:
            if row.outcome != "pruned":
                selected.setdefault(Selected(row, row.job_id), name)
    for clip, name in named.items():
        if clip.row.group_name and not clip.is_current:
            for other in _set_aside_with(db, connection, clip, variants[clip.row.variant]):
                selected.setdefault(other, name)
    return selected


def variants_of(
    db: Database, connection: sa.Connection, batch: BatchRecord, rows: Iterable[RowRecord]
) -> dict[Variant, list[RowRecord]]:
    """Return all rows of the variants that these rows belong to, even pruned ones."""
    variants = {row.variant: [] if row.group_name else [row] for row in rows}
    if groups := {variant[0] for variant in variants if isinstance(variant, tuple)}:
        query = _rows_in(batch).where(among(db, batch_rows.c.group_name, groups))
        with connection.execute(query.order_by(batch_rows.c.number)) as found:
            members = (row for row in map(RowRecord.of, found) if row.variant in variants)
            for count, row in enumerate(members, 1):
                if count > _MOST_SELECTED:
                    raise InvalidRequest(
                        f"The groups of these rows have more than the {_MOST_SELECTED:,} clips "
                        "that a call takes; name fewer, or make the groups smaller"
                    )
                variants[row.variant].append(row)
    return variants


def _set_aside_with(
    db: Database, connection: sa.Connection, clip: Selected, rows: Sequence[RowRecord]
) -> list[Selected]:
    """Return the clips that these rows gave up in the same step as `clip`, such as a reseeding."""
    by_identity = {row.identity: row for row in rows}
    moment = sa.select(clips.c.set_aside_at).where(clips.c.job_id == clip.job_id).correlate(None)
    query = sa.select(clips.c.identity, clips.c.job_id).where(
        among(db, clips.c.identity, list(by_identity)),
        clips.c.set_aside_at == moment.scalar_subquery(),
    )
    found = [Selected(by_identity[row], job_id) for row, job_id in connection.execute(query)]
    return [other for other in found if not other.is_current]


def _rows_of_sweep(connection: sa.Connection, batch: BatchRecord, own_id: str) -> list[RowRecord]:
    """Return the rows that `--vary` has made of one, such as `a/color=red` of `a`."""
    # "0" follows "/" in byte order, so this range holds all ids that start with the prefix.
    below = (batch_rows.c.row_id > f"{own_id}/") & (batch_rows.c.row_id < f"{own_id}0")
    query = _rows_in(batch).where(below).limit(_MOST_SELECTED + 1)
    swept = re.compile(rf"{re.escape(own_id)}/[\w-]+=")
    return [RowRecord.of(row) for row in connection.execute(query) if swept.match(row.row_id)]


def is_in(batch: BatchRecord) -> sa.ColumnElement[bool]:
    """Return the condition that a row is the batch's, for a query that has a better index."""
    # `+ 0` keeps the planner off the index by batch, which it would scan whole for a new batch.
    return batch_rows.c.batch_id + 0 == batch.id


def _rows_in(batch: BatchRecord) -> sa.Select[Any]:
    return sa.select(batch_rows).where(is_in(batch))


def _rows_by_id(
    db: Database, connection: sa.Connection, batch: BatchRecord, ids: Collection[str]
) -> dict[str | None, list[RowRecord]]:
    query = _rows_in(batch).where(among(db, batch_rows.c.row_id, ids))
    rows: dict[str | None, list[RowRecord]] = defaultdict(list)
    for row in connection.execute(query.order_by(batch_rows.c.number)):
        rows[row.row_id].append(RowRecord.of(row))
    return dict(rows)


def _clips_by_job(
    db: Database, connection: sa.Connection, batch: BatchRecord, ids: Collection[str]
) -> dict[str, Selected]:
    """Find clips by the id of their job, or by their own, which is that of an earlier job."""
    found: dict[str, Selected] = {}
    if not ids:
        return found
    for row in connection.execute(_rows_in(batch).where(among(db, batch_rows.c.job_id, ids))):
        found[row.job_id] = Selected(RowRecord.of(row), row.job_id)
    for column in clips.c.job_id, clips.c.id:
        query = (
            _rows_in(batch)
            .add_columns(column.label("given"), clips.c.job_id.label("latest"))
            .join(clips, clips.c.identity == batch_rows.c.identity)
            .where(among(db, column, set(ids) - found.keys()))
        )
        for row in connection.execute(query):
            found[row.given] = Selected(RowRecord.of(row), row.latest)
    return found


def _describe(clip: Clip) -> str:
    if clip.job_id or clip.output_index is None:
        return brief(clip.job_id or clip.id)
    return f"{brief(clip.id)} with output_index {clip.output_index}"
