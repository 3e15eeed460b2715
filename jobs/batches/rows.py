"""Lists a batch's rows with their jobs and reviews, and counts those jobs' warnings."""

import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import sqlalchemy as sa

from ...spec.batch import (
    DEFAULT_SCORE,
    Attachment,
    BatchRow,
    JobWarnings,
    RowFilter,
    RowPage,
    Verdict,
    WarningCounter,
    require_score,
)
from ...spec.errors import InvalidRequest
from ...spec.job import Failure, Job
from ...spec.jsontext import brief
from ...spec.upload import inputs_of
from ..db.database import Database, Row
from ..db.pages import JOB_BYTES, fitting
from ..db.tables import (
    WITH_JOBS,
    BatchRecord,
    JobRecord,
    RowRecord,
    batch_rows,
    clips,
    jobs,
    scores,
)
from ..queue.batch_summary import REASONS, score_names
from ..storage import uploads
from . import attachments
from .review import scores_of
from .selection import is_in

_ROWS_A_COUNT = 50_000
_NUMBER, _RANK = "([0-9]{1,9})", r"(inf|-?[0-9]+(?:\.[0-9]+)?(?:e-?[0-9]{1,3})?)"
# These two tell sets apart even if a group has the name of some row's id.
_SET = [sa.func.coalesce(batch_rows.c.group_name, batch_rows.c.row_id), batch_rows.c.group_name]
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
    """Return a page of the rows that match. `link_to` signs a stored file's key."""
    with db.connect() as connection:
        if only.score:
            require_score(batch.name, only.score, score_names(connection, batch))
        all_rows, matches = _all_rows(batch, only), _matches(db, only)
        query = _places_query(all_rows, matches, only, limit + 1, cursor)
        places = connection.execute(query).all()
        if not places:
            _require_columns(db, connection, batch, only.where)
        counting = all_rows.with_only_columns(sa.func.count()).where(matches)
        count = connection.scalar(counting) if only.count else None
        shown = _fitting_a_page(connection, batch, places, limit)
        # This is one statement, so that a row and its job are seen at the same moment.
        columns = batch_rows, jobs, clips.c.id.label("first_job_id"), *clips.c["decision", "reason"]
        found = {row.number: row for row in connection.execute(_with_jobs(batch, shown, *columns))}
        rows = [found[place.number] for place in shown if place.number in found]
        verdicts = scores_of(db, connection, [row.first_job_id for row in rows if row.first_job_id])
    row_jobs = [show_job(JobRecord.of(row)) if row.id else None for row in rows]
    inputs = {upload for job in row_jobs if job for upload in inputs_of(job.request).values()}
    urls = {upload: link_to(key) for upload, key in uploads.keys_of(db, inputs).items()}
    files = attachments.show(db, [RowRecord.of(row) for row in rows], link_to)
    data = [
        _show(
            batch, row, job, urls, verdicts.get(row.first_job_id, {}), files.get(row.identity, {})
        )
        for row, job in zip(rows, row_jobs, strict=True)
    ]
    next_cursor = _cursor_of(shown[-1], only) if len(shown) < len(places) else None
    return RowPage(data=data, next_cursor=next_cursor, count=count)


def _places_query(
    all_rows: sa.Select[Any],
    matches: sa.ColumnElement[bool],
    only: RowFilter,
    limit: int,
    cursor: str | None,
) -> sa.Select[Any]:
    """Return a query for the `number` of each matching row, and the `first` and `rank` of its set.

    A set is what `grouped` lists together, and otherwise a single row. `first` is its lowest
    number. `rank` is there only with `sort`, and comes from the set's score that sorts first.
    Both count the rows that do not match too, so that a review does not move a set between pages.
    """
    keys: dict[str, sa.ColumnElement[Any]] = {"first": batch_rows.c.number}
    if only.sort:
        signed = scores.c.score if only.sort == "score" else -scores.c.score
        keys["rank"] = sa.func.coalesce(signed, math.inf)
    if only.grouped:
        keys = {name: sa.func.min(key).over(partition_by=_SET) for name, key in keys.items()}
    keys["matches"] = matches
    places = all_rows.add_columns(*(key.label(name) for name, key in keys.items())).subquery()
    order = [places.c[name] for name in _order_of(only)]
    query = sa.select(places).where(places.c.matches).order_by(*order).limit(limit)
    if cursor is not None:
        query = query.where(sa.tuple_(*order) > sa.tuple_(*_positions(cursor, only)))
    return query


def _order_of(only: RowFilter) -> list[str]:
    """Return the columns of `_places_query` that order the list, and that make up a cursor."""
    order = ["first", "number"] if only.grouped else ["number"]
    return ["rank", *order] if only.sort else order


def _cursor_of(place: Row, only: RowFilter) -> str:
    # A plus sign, as in 1e+20, would turn into a space in a URL.
    return "-".join(repr(getattr(place, name)) for name in _order_of(only)).replace("+", "")


def _positions(cursor: str, only: RowFilter) -> list[float]:
    """Return the values that `_cursor_of` has joined."""
    order = _order_of(only)
    found = re.fullmatch("-".join(_RANK if name == "rank" else _NUMBER for name in order), cursor)
    if not found:
        raise InvalidRequest(f"cursor: {brief(cursor)} is not a next_cursor of this list")
    parts = zip(order, found.groups(), strict=True)
    return [float(part) if name == "rank" else int(part) for name, part in parts]


def _fitting_a_page(
    connection: sa.Connection, batch: BatchRecord, places: Sequence[Row], limit: int
) -> Sequence[Row]:
    """Return the first places whose rows fit a page. A set is split only if it fills one."""
    query = _with_jobs(batch, places, batch_rows.c.number, JOB_BYTES.label("bytes"))
    sizes = {row.number: row.bytes for row in connection.execute(query)}
    count = fitting((sizes.get(place.number, 0) for place in places[:limit]), limit)
    if count >= len(places):
        return places
    next_set = places[count].first
    whole_sets = [place for place in places[:count] if place.first != next_set]
    return whole_sets or places[:count]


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


def _all_rows(batch: BatchRecord, only: RowFilter) -> sa.Select[Any]:
    """Return a query for the numbers of all rows, or of one id, joined to what `only` reads."""
    source = _WITH_CLIPS_AND_JOBS if only.where else _WITH_CLIPS
    if only.sort or only.score_at_least is not None or only.score_below is not None:
        is_named = scores.c.name == (only.score or DEFAULT_SCORE)
        source = source.outerjoin(scores, (scores.c.clip_id == clips.c.id) & is_named)
    query = sa.select(batch_rows.c.number).select_from(source)
    if only.id is None:
        return query.where(batch_rows.c.batch_id == batch.id)
    return query.where(is_in(batch), batch_rows.c.row_id == only.id)


def _matches(db: Database, only: RowFilter) -> sa.ColumnElement[bool]:
    """Return the condition that a row of `_all_rows` passes the filter."""
    outcome = batch_rows.c.outcome
    conditions: list[sa.ColumnElement[bool]] = []
    if only.status:
        not_rejected = clips.c.decision.is_distinct_from("rejected")
        has_status = outcome.in_(only.status) & not_rejected
        if "rejected" in only.status:
            has_status |= ~not_rejected
        conditions.append(has_status)
    else:
        conditions.append(outcome.is_distinct_from("pruned"))
    if only.score_at_least is not None:
        conditions.append(scores.c.score >= only.score_at_least)
    if only.score_below is not None:
        conditions.append(scores.c.score < only.score_below)
    for pair in only.where:
        name, _, value = pair.partition("=")
        conditions.append(_equals(_column(db, name), value))
    return sa.and_(*conditions)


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


def _show(
    batch: BatchRecord,
    found: Row,
    job: Job | None,
    urls: dict[str, str],
    verdicts: dict[str, Verdict],
    files: dict[str, Attachment],
) -> BatchRow:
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
        group=row.group_name,
        number=row.number,
        status=status,
        reason=reason,
        job=job,
        job_id=job_id,
        first_job_id=first_job_id,
        decision=found.decision,
        verdict=verdicts.get(DEFAULT_SCORE),
        scores=verdicts,
        attachments=files,
        sources=json.loads(row.sources or "{}"),
        input_urls={name: urls[upload] for name, upload in inputs.items() if upload in urls},
    )
