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
    """A page of rows in the order of submission. `link_to` signs the key of a stored file."""
    number = batch_rows.c.number
    # A row's `first` is the number under which it is sorted.
    first = sa.func.min(number).over(partition_by=batch_rows.c.row_id) if only.grouped else number
    matching = _matching(db, batch, only).add_columns(first.label("first")).subquery()
    order = [matching.c.first, matching.c.number][not only.grouped :]
    query = sa.select(matching).order_by(*order).limit(limit + 1)
    if cursor is not None:
        query = query.where(sa.tuple_(*order) > sa.tuple_(*_positions(cursor, len(order))))
    with db.connect() as connection:
        places = connection.execute(query).all()
        if not places:
            _require_columns(db, connection, batch, only.where)
        measured = connection.execute(_with_jobs(batch, places, number, JOB_BYTES.label("bytes")))
        sizes = {row.number: row.bytes for row in measured}
        shown = places[: fitting((sizes.get(place.number, 0) for place in places[:limit]), limit)]
        if more := len(shown) < len(places):  # A page ends with a whole group, if it has one.
            shown = [each for each in shown if each.first != places[len(shown)].first] or shown
        # One statement, so that a row and its job are seen at the same moment.
        columns = batch_rows, jobs, clips.c.id.label("first_job_id"), *_REVIEW
        found = {row.number: row for row in connection.execute(_with_jobs(batch, shown, *columns))}
    rows = [found[place.number] for place in shown if place.number in found]
    row_jobs = [row.id and show_job(JobRecord.of(row)) for row in rows]
    inputs = {upload for job in row_jobs if job for upload in inputs_of(job.request).values()}
    urls = {upload: link_to(key) for upload, key in uploads.keys_of(db, inputs).items()}
    last = (shown[-1].first, shown[-1].number)[not only.grouped :] if more else ()
    return RowPage(
        data=[_show(batch, *both, urls) for both in zip(rows, row_jobs, strict=True)],
        next_cursor="-".join(map(str, last)) or None,
    )


def count_warnings(db: Database, batch: BatchRecord) -> JobWarnings:
    """It reads every row, a part at a time, so it is not among the figures that clients poll."""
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
    outcome = batch_rows.c.outcome
    conditions = [batch_rows.c.batch_id == batch.id]
    if only.status:
        kept = clips.c.decision.is_distinct_from("rejected")
        either = outcome.in_(only.status) & kept
        conditions.append(either | ~kept if "rejected" in only.status else either)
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
    for name in (pair.partition("=")[0] for pair in where):
        if connection.scalar(requests.where(_column(db, name).is_not(None))):
            continue
        if example := connection.scalar(requests):
            fields = json.loads(example)
            names = [*(fields.pop("metadata", None) or ()), *fields]
            raise InvalidRequest(
                f"where: no row has a column {brief(name)}; the first has {brief(names, 400)}"
            )


def _with_jobs(batch: BatchRecord, places: Sequence[Row], *columns: Any) -> sa.Select[Any]:
    these = batch_rows.c.number.in_([place.number for place in places])
    query = sa.select(*columns).select_from(_WITH_CLIPS_AND_JOBS)
    return query.where(batch_rows.c.batch_id == batch.id, these)


def _show(batch: BatchRecord, found: Row, job: Job | None, urls: dict[str, str]) -> BatchRow:
    row = RowRecord.of(found)
    status = row.outcome or (job.status if job and batch.state != "cancelled" else "cancelled")
    reason = job.error if job else None
    if found.decision == "rejected":
        reason = Failure(code="rejected", message=found.reason)
    elif (code := row.cause or status) in REASONS:
        reason = Failure(code=code, message=REASONS[code])
    inputs = inputs_of(job.request) if job else {}
    return BatchRow(
        id=row.row_id,
        output_index=row.output_index,
        number=row.number,
        status=status,
        reason=reason,
        job=job,
        job_id=None if status == "pruned" else row.job_id,
        first_job_id=None if status == "pruned" else found.first_job_id or row.job_id,
        decision=found.decision,
        verdict=None if found.score is None else Verdict.model_validate(found._asdict()),
        sources=json.loads(row.sources or "{}"),
        input_urls={name: urls[upload] for name, upload in inputs.items() if upload in urls},
    )


def _positions(cursor: str, count: int) -> list[int]:
    if not re.fullmatch("-".join(["[0-9]{1,9}"] * count), cursor):
        raise InvalidRequest(f"cursor: {brief(cursor)} is not a next_cursor of this list")
    return [int(part) for part in cursor.split("-")]
