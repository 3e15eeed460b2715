"""Finds the rows and jobs that a call names, by a row's id or by a job's."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from ...spec.errors import InvalidRequest
from ...spec.jsontext import brief
from ...spec.review import Clip
from ..db.bulk import among
from ..db.database import Database
from ..db.tables import BatchRecord, RowRecord, batch_rows, identity_of, reviews, superseded_jobs

_UNKNOWN_SHOWN = 5
_MOST_SELECTED = 10_000


@dataclass(frozen=True, slots=True)
class Selected:
    row: RowRecord
    job_id: str
    """The row's current job, or one that it had before."""

    @property
    def is_current(self) -> bool:
        return self.job_id == self.row.job_id

    @property
    def has_clip(self) -> bool:
        """A deleted job counts, since an export may still hold its clip."""
        return not self.is_current or self.row.outcome in ("succeeded", "flagged", "deleted")


def select_clips(
    db: Database, connection: sa.Connection, batch: BatchRecord, clips: Sequence[Clip]
) -> list[list[Selected]]:
    """What each of `clips` names. Refuses all of them if one names nothing."""
    by_id = _rows_by_id(db, connection, batch, [clip for clip in clips if not clip.job_id])
    as_jobs = {str(clip.job_id or clip.id) for clip in clips if clip.job_id or clip.id not in by_id}
    by_job = _rows_by_job(db, connection, batch, as_jobs)

    def select(clip: Clip) -> list[Selected]:
        if not clip.job_id and clip.id in by_id:
            rows = (row for row in by_id[clip.id] if clip.output_index in (None, row.output_index))
            return [Selected(row, row.job_id) for row in rows]
        job_id = str(clip.job_id or clip.id)
        return [Selected(by_job[job_id], job_id)] if job_id in by_job else []

    found = [select(clip) for clip in clips]
    if unknown := [_name(clip) for clip, some in zip(clips, found, strict=True) if not some]:
        more = len(unknown) - _UNKNOWN_SHOWN
        raise InvalidRequest(
            f"Nothing was changed, as batch {batch.name} has no row or clip "
            f"{', '.join(unknown[:_UNKNOWN_SHOWN])}{f' and {more:,} more' * (more > 0)}; "
            f"`reelq batch rows {batch.name}` lists them"
        )
    if (count := sum(map(len, found))) > _MOST_SELECTED:
        raise InvalidRequest(
            f"These ids have {count:,} outputs, and a call takes {_MOST_SELECTED:,}; name fewer"
        )
    return found


def _rows_by_id(
    db: Database, connection: sa.Connection, batch: BatchRecord, clips: Sequence[Clip]
) -> dict[str | None, list[RowRecord]]:
    exact = [
        identity_of(batch.id, str(clip.id), clip.output_index)
        for clip in clips
        if clip.output_index is not None
    ]
    queries = [sa.select(batch_rows).where(among(db, batch_rows.c.identity, exact))]
    # This reads the whole batch, because an index on the id would slow every submission.
    if whole := [str(clip.id) for clip in clips if clip.output_index is None]:
        ours = sa.select(batch_rows).filter_by(batch_id=batch.id)
        queries.append(ours.where(among(db, batch_rows.c.row_id, whole)))
    rows = defaultdict(list)
    for row in {RowRecord.of(row) for query in queries for row in connection.execute(query)}:
        rows[row.row_id].append(row)
    return {name: sorted(some, key=lambda row: row.number) for name, some in rows.items()}


def _rows_by_job(
    db: Database, connection: sa.Connection, batch: BatchRecord, job_ids: Collection[str]
) -> dict[str, RowRecord]:
    rows: dict[str, RowRecord] = {}
    for table in (batch_rows.alias(), superseded_jobs, reviews) if job_ids else ():
        query = (
            sa.select(batch_rows, table.c.job_id.label("named"))
            .join_from(table, batch_rows, table.c.identity == batch_rows.c.identity)
            .where(among(db, table.c.job_id, job_ids))
        )
        rows |= {row.named: RowRecord.of(row) for row in connection.execute(query)}
    return {job_id: row for job_id, row in rows.items() if row.batch_id == batch.id}


def _name(clip: Clip) -> str:
    if clip.job_id or clip.output_index is None:
        return brief(clip.job_id or clip.id)
    return f"{brief(clip.id)} with output_index {clip.output_index}"
