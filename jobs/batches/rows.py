"""Lists a batch's rows with their jobs and reviews, and counts those jobs' warnings."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import sqlalchemy as sa

from ...spec.batch import BatchRow, JobWarnings, RowFilter, RowPage, Verdict, WarningCounter
from ...spec.errors import InvalidRequest
from ...spec.job import Failure, Job
from ...spec.jsontext import brief
from ...spec.upload import inputs_of
from ..db.database import Database, Row
from ..db.pages import JOB_BYTES, fitting
from ..db.tables import WITH_JOBS, BatchRecord, JobRecord, RowRecord, batch_rows, clips, jobs
from ..queue.batch_summary import REASONS
from ..storage import uploads

_ROWS_A_COUNT = 50_000
_REVIEW = clips.c["decision", "reason", "score", "answer", "model", "question"]
_WITH_CLIPS = batch_rows.outerjoin(clips, clips.c.job_id == batch_rows.c.job_id)
_WITH_CLIPS_AND_JOBS = _WITH_CLIPS.outerjoin(jobs, jobs.c.id == batch_rows.c.job_id)
_REQUEST = "coalesce(jobs.request, clips.request)"
# Each gives a key of the request's metadata, or else a field of the request, as text.
_POSTGRES_COLUMN = f"""coalesce(
    CAST({_REQUEST} AS json) -> 'metadata' ->> :name, CAST({_REQUEST} AS json) ->> :name
)"""
_SQLITE_COLUMN = f"""(
    SELECT CASE WHEN type IN ('true', 'false') THEN type ELSE CAST(value AS text) END FROM (
        SELECT key, type, value FROM json_each({_REQUEST}, '$.metadata')
        UNION ALL SELECT key, type, value FROM json_each({_REQUEST})
    ) WHERE key = :name
)"""


def row_page(
    db: Database,
    batch: BatchRecord,
    only: RowFilter,
    limit: int,
    cursor: str | None,
    show_job: Callable[[JobRecord], Job],
    link_to: Callable[[str], str],
) -> RowPage:
    """Return a page of rows in the order of submission. `link_to` signs a stored file's key."""
    with db.connect() as connection:
        places = connection.execute(_places_query(db, batch, only, limit + 1, cursor)).all()
        if not places:
            _require_columns(db, connection, batch, only.where)
        shown = _fitting_a_page(connection, batch, places, limit)
        # This is one statement, so that a row and its job are seen at the same moment.
        columns = batch_rows, jobs, clips.c.id.label("first_job_id"), *_REVIEW
        found = {row.number: row for row in connection.execute(_with_jobs(batch, shown, *columns))}
    rows = [found[place.number] for place in shown if place.number in found]
    row_jobs = [show_job(JobRecord.of(row)) if row.id else None for row in rows]
    inputs = {upload for job in row_jobs if job for upload in inputs_of(job.request).values()}
    urls = {upload: link_to(key) for upload, key in uploads.keys_of(db, inputs).items()}
    next_cursor = None
    if len(shown) < len(places):
        last = shown[-1]
        next_cursor = f"{last.first}-{last.number}" if only.grouped else str(last.number)
    data = [_show(batch, row, job, urls) for row, job in zip(rows, row_jobs, strict=True)]
    return RowPage(data=data, next_cursor=next_cursor)


def _places_query(
    db: Database, batch: BatchRecord, only: RowFilter, limit: int, cursor: str | None
) -> sa.Select[Any]:
    """Return a query for the `number` of each matching row, and the `first` number of its group.

    A group is all outputs of one id if the filter is `grouped`, and otherwise a single row.
    """
    first: sa.ColumnElement[int] = batch_rows.c.number
    if only.grouped:
        first = sa.func.min(first).over(partition_by=batch_rows.c.row_id)
    matching = _matching(db, batch, only).add_columns(first.label("first")).subquery()
    order = [matching.c.first, matching.c.number] if only.grouped else [matching.c.number]
    query = sa.select(matching).order_by(*order).limit(limit)
    if cursor is not None:
        query = query.where(sa.tuple_(*order) > sa.tuple_(*_positions(cursor, len(order))))
    return query


def _fitting_a_page(
    connection: sa.Connection, batch: BatchRecord, places: Sequence[Row], limit: int
) -> Sequence[Row]:
    """Return the first places whose rows fit a page. A group is split only if it fills one."""
    query = _with_jobs(batch, places, batch_rows.c.number, JOB_BYTES.label("bytes"))
    sizes = {row.number: row.bytes for row in connection.execute(query)}
    count = fitting((sizes.get(place.number, 0) for place in places[:limit]), limit)
    if count >= len(places):
        return places
    next_group = places[count].first
    whole_groups = [place for place in places[:count] if place.first != next_group]
    return whole_groups or places[:count]


def count_warnings(db: Database, batch: BatchRecord) -> JobWarnings:
    """Count the warnings of the batch's jobs.

    This reads every row, a part at a time, so it is not among the figures that clients poll.
    """
    text, counter = sa.cast(jobs.c.warnings, sa.Text), WarningCounter()
    query = (
        sa.select(text, sa.func.count(), sa.func.min(batch_rows.c.row_id))
        .select_from(WITH_JOBS)
        .where(batch_rows.c.batch_id == batch.id, text != "[]")
        .group_by(text)
    )
    for start in range(0, batch.total, _ROWS_A_COUNT):
        part = query.where(batch_rows.c.number.between(start, start + _ROWS_A_COUNT - 1))
        with db.connect() as connection:
            for warnings, rows, example in connection.execute(part):
                counter.add(json.loads(warnings), example, rows)
    return JobWarnings(data=counter.counts())


def _matching(db: Database, batch: BatchRecord, only: RowFilter) -> sa.Select[Any]:
    """Return a query for the numbers of the rows that pass the filter."""
    outcome = batch_rows.c.outcome
    conditions = [batch_rows.c.batch_id == batch.id]
    if only.status:
        not_rejected = clips.c.decision.is_distinct_from("rejected")
        has_status = outcome.in_(only.status) & not_rejected
        if "rejected" in only.status:
            has_status |= ~not_rejected
        conditions.append(has_status)
    else:
        conditions.append(outcome.is_distinct_from("pruned"))
    if only.id is not None:
        conditions.append(batch_rows.c.row_id == only.id)
    if only.score_at_least is not None:
        conditions.append(clips.c.score >= only.score_at_least)
    if only.score_below is not None:
        conditions.append(clips.c.score < only.score_below)
    for pair in only.where:
        name, _, value = pair.partition("=")
        conditions.append(_equals(_column(db, name), value))
    source = _WITH_CLIPS_AND_JOBS if only.where else _WITH_CLIPS
    return sa.select(batch_rows.c.number).select_from(source).where(*conditions)


def _column(db: Database, name: str) -> sa.ColumnElement[str]:
    """Return, as text, a key of a request's metadata or else a field of the request."""
    text = sa.text(_SQLITE_COLUMN if db.is_sqlite else _POSTGRES_COLUMN)
    return sa.type_coerce(text.bindparams(sa.bindparam("name", name, unique=True)), sa.Text)


def _equals(cell: sa.ColumnElement[str], value: str) -> sa.ColumnElement[bool]:
    """Compare as a person would, for whom 1 is 1.0 and TRUE is true."""
    if value.lower() in ("true", "false"):
        return sa.func.lower(cell) == value.lower()
    if number := re.fullmatch(r"(-?[0-9]+)(?:\.([0-9]*?)0*)?", value):
        whole, decimals = number[1], number[2] or ""
        # Zeros may be cut from the end only of a cell that has a point.
        shortest = f"{whole}.{decimals}" if decimals else whole
        return (cell == shortest) | (sa.func.rtrim(cell, "0") == f"{whole}.{decimals}")
    return cell == value


def _require_columns(
    db: Database, connection: sa.Connection, batch: BatchRecord, where: Sequence[str]
) -> None:
    """Refuse a filter on a column that no row has, since that is a mistake and not an answer."""
    request = sa.func.coalesce(jobs.c.request, clips.c.request)
    requests = sa.select(request).select_from(_WITH_CLIPS_AND_JOBS).limit(1)
    requests = requests.where(batch_rows.c.batch_id == batch.id, request.is_not(None))
    for pair in where:
        name, _, _ = pair.partition("=")
        if connection.scalar(requests.where(_column(db, name).is_not(None))):
            continue
        if example := connection.scalar(requests):
            fields = json.loads(example)
            metadata = fields.pop("metadata", None) or {}
            names = [*metadata, *fields]
            raise InvalidRequest(
                f"where: no row has a column {brief(name)}; the first has {brief(names, 400)}"
            )


def _with_jobs(batch: BatchRecord, places: Sequence[Row], *columns: Any) -> sa.Select[Any]:
    """Return a query for these columns of the rows at `places`, and of their clips and jobs."""
    wanted = batch_rows.c.number.in_([place.number for place in places])
    query = sa.select(*columns).select_from(_WITH_CLIPS_AND_JOBS)
    return query.where(batch_rows.c.batch_id == batch.id, wanted)


def _show(batch: BatchRecord, found: Row, job: Job | None, urls: dict[str, str]) -> BatchRow:
    row = RowRecord.of(found)
    status: str
    if row.outcome:
        status = row.outcome
    elif job and batch.state != "cancelled":
        status = job.status
    else:  # Upkeep may not have cancelled its job yet.
        status = "cancelled"
    code = row.cause or status
    reason = job.error if job else None
    if found.decision == "rejected":
        reason = Failure(code="rejected", message=found.reason)
    elif code in REASONS:
        reason = Failure(code=code, message=REASONS[code])
    inputs = inputs_of(job.request) if job else {}
    job_id = first_job_id = None
    if status != "pruned":
        job_id = row.job_id
        first_job_id = found.first_job_id or row.job_id
    return BatchRow(
        id=row.row_id,
        output_index=row.output_index,
        number=row.number,
        status=status,
        reason=reason,
        job=job,
        job_id=job_id,
        first_job_id=first_job_id,
        decision=found.decision,
        verdict=None if found.score is None else Verdict.model_validate(found._asdict()),
        sources=json.loads(row.sources or "{}"),
        input_urls={name: urls[upload] for name, upload in inputs.items() if upload in urls},
    )


def _positions(cursor: str, count: int) -> list[int]:
    """Return the `count` row numbers that a cursor consists of."""
    if not re.fullmatch("-".join(["[0-9]{1,9}"] * count), cursor):
        raise InvalidRequest(f"cursor: {brief(cursor)} is not a next_cursor of this list")
    return [int(part) for part in cursor.split("-")]
