"""Reads one job or a page of them, and shapes a row as the API shows it."""

import json
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any, NamedTuple, get_args

import sqlalchemy as sa

from ...spec.errors import InvalidRequest
from ...spec.filters import JobFilter
from ...spec.job import POSTER, UNFINISHED, VIDEO, Job, Status, camera_artifact
from ...spec.jsontext import brief
from ...spec.speedups import approximations
from ...spec.views import captions_of
from ..db.database import Database, Moment, now
from ..db.pages import JOB_BYTES, fitting
from ..db.tables import JobRecord, batches, jobs, shares
from ..db.texts import TextStore
from ..errors import NotFound
from ..storage.links import Links
from .eta import Eta, EtaEstimator

_ID = r"job_[0-9a-f]{28}"
_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)
_ONE = sa.select(jobs).where(jobs.c.id == sa.bindparam("id"))
_SHARES = sa.select(*shares.primary_key).subquery()
_BATCHES = sa.select(
    *batches.c["pool", "tenant", "lane_id"],
    sa.literal_column("'bulk'", sa.Text).label("priority"),
    batches.c.name.label("batch"),
    batches.c.created_at.label("since"),
    sa.func.coalesce(batches.c.completed_at, now()).label("until"),
).subquery()


class _PageShape(NamedTuple):
    """All that decides the SQL of a page's query, which is built once for each shape."""

    is_sqlite: bool
    status: Status | None
    filters: tuple[str, ...]
    """The names of the filters that are given. Their values are the query's parameters."""
    continues: bool = False
    """Whether the page starts after the job that the parameters `last_at` and `last_id` name."""
    oldest_first: bool = False


def find(db: Database, job_id: str, tenant: str | None) -> JobRecord:
    """Return one of the tenant's jobs, or anyone's if `tenant` is None. Raises `NotFound`."""
    if re.fullmatch(_ID, job_id):
        with db.connect() as connection:
            job = connection.execute(_ONE, {"id": job_id}).first()
        if job is not None and tenant in (None, job.tenant):
            return JobRecord.of(job)
    raise no_job(job_id)


def no_job(job_id: str) -> NotFound:
    """Return the error for a job that does not exist, or that the caller may not see."""
    return NotFound(f"There is no job {brief(job_id)}; GET /jobs lists yours")


def page(
    db: Database, tenant: str | None, only: JobFilter, limit: int, cursor: str | None
) -> tuple[list[JobRecord], str | None]:
    """Return a page of the jobs that pass the filter, newest first, and the next page's cursor."""
    # The status is no parameter of the query: it selects the ranges of the index to read.
    values = only.model_dump(exclude={"status"}, exclude_none=True)
    status = only.status
    if status is None and only.error_code:
        status = "failed"
    if tenant is not None:
        values["tenant"] = tenant
    shape = _PageShape(db.is_sqlite, status, tuple(values), continues=cursor is not None)
    if cursor is not None:
        match = re.fullmatch(rf"([0-9]{{1,17}})-({_ID})", cursor)
        if not match:
            raise InvalidRequest(f"cursor: {brief(cursor)} is not a next_cursor of this list")
        values |= {"last_at": _EPOCH + int(match[1]) * _MICROSECOND, "last_id": match[2]}
    with db.connect() as connection:
        found, has_more = _read_page(connection, shape, values, limit)
    if not has_more:
        return found, None
    last = found[-1]
    return found, f"{(last.created_at - _EPOCH) // _MICROSECOND}-{last.id}"


def following(
    db: Database, tenant: str | None, job_id: str | None, limit: int, *, oldest_first: bool
) -> tuple[list[JobRecord], bool]:
    """Return the jobs after that one, which may have been deleted, and whether more follow."""
    values: dict[str, Any] = {} if tenant is None else {"tenant": tenant}
    shape = _PageShape(db.is_sqlite, None, tuple(values), oldest_first=oldest_first)
    with db.connect() as connection:
        if job_id is not None:
            if not re.fullmatch(_ID, job_id):
                raise InvalidRequest(f"after: {brief(job_id)} is not a job's id")
            # Ids sort by age, so the nearest one that was listed earlier can stand in for it.
            nearest = sa.select(jobs.c.created_at, jobs.c.id).limit(1)
            if oldest_first:
                nearest = nearest.where(jobs.c.id <= job_id).order_by(jobs.c.id.desc())
            else:
                nearest = nearest.where(jobs.c.id >= job_id).order_by(jobs.c.id.asc())
            if last := connection.execute(nearest).first():
                values |= {"last_at": last.created_at, "last_id": last.id}
                shape = shape._replace(continues=True)
        return _read_page(connection, shape, values, limit)


def _read_page(
    connection: sa.Connection, shape: _PageShape, values: dict[str, Any], limit: int
) -> tuple[list[JobRecord], bool]:
    """Return up to `limit` jobs, or fewer if they are large, and whether more follow."""
    sizes = connection.scalars(_sizes_query(shape), {**values, "limit": limit})
    limit = fitting(sizes, limit)
    rows = connection.execute(_page_query(shape), {**values, "limit": limit + 1}).all()
    return [JobRecord.of(row) for row in rows[:limit]], len(rows) > limit


@cache
def _sizes_query(shape: _PageShape) -> sa.Select[Any]:
    """Return a query for the size in bytes of each job of a page."""
    order = sa.asc if shape.oldest_first else sa.desc
    whole = _page_query(shape)
    page = whole.with_only_columns(*whole.selected_columns["created_at", "id"]).subquery()
    size = sa.select(JOB_BYTES).where(jobs.c.id == page.c.id).scalar_subquery()
    return sa.select(size).select_from(page).order_by(order(page.c.created_at), order(page.c.id))


@cache
def _page_query(shape: _PageShape) -> sa.Select[Any]:
    """Return a query for a page of jobs.

    It merges the first few jobs of several ranges of an index, and so reads few that it leaves out.
    """
    order = sa.asc if shape.oldest_first else sa.desc
    limit = sa.bindparam("limit", type_=sa.Integer)
    job = jobs.alias()
    job_filters = {
        "error_code": job.c.error_code == sa.bindparam("error_code"),
        "created_after": job.c.created_at >= sa.bindparam("created_after", type_=Moment),
        "created_before": job.c.created_at < sa.bindparam("created_before", type_=Moment),
    }
    range_filters = [name for name in shape.filters if name not in job_filters]
    ranges = _index_ranges(shape.status, range_filters)

    conditions = [job.c[column.name] == column for column in ranges.c if column.name in job.c]
    conditions += [job_filters[name] for name in shape.filters if name in job_filters]
    if "batch" in shape.filters:
        # No index leads to a batch's jobs, but its lifetime narrows the range.
        conditions.append(job.c.created_at.between(ranges.c.since, ranges.c.until))
    if shape.continues:
        position = sa.tuple_(job.c.created_at, job.c.id)
        last = sa.tuple_(
            sa.bindparam("last_at", type_=Moment), sa.bindparam("last_id", type_=sa.Text)
        )
        conditions.append(position > last if shape.oldest_first else position < last)

    by_age = order(job.c.created_at)
    if range_filters:
        # Only the index by tenant has this order, so the planner cannot choose another.
        by_age = by_age.nulls_first() if shape.oldest_first else by_age.nulls_last()
    first_of_range = sa.select(job).where(*conditions).order_by(by_age, order(job.c.id))
    first_of_range = first_of_range.limit(limit).correlate(ranges)

    found: sa.FromClause
    joined: sa.ColumnElement[bool]
    if shape.is_sqlite:  # SQLite has no LATERAL, but treats a correlated IN in the same way.
        found, joined = jobs, jobs.c.id.in_(first_of_range.with_only_columns(job.c.id))
    else:
        found, joined = first_of_range.lateral(), sa.true()
    merged = sa.select(found).join_from(ranges, found, joined)
    return merged.order_by(order(found.c.created_at), order(found.c.id)).limit(limit)


def _index_ranges(status: Status | None, filters: Sequence[str]) -> sa.Subquery:
    """Return a table with a row for each range of an index that a page has to read.

    Without filters, each status is one range. With them, there is a range for each status of each
    matching combination of tenant, pool and priority, or of each matching batch.
    """
    names = [status] if status else get_args(Status)
    selects = [sa.select(sa.literal_column(f"'{name}'", sa.Text).label("status")) for name in names]
    statuses = sa.union_all(*selects).subquery()
    if not filters:
        return statuses
    groups = _BATCHES if "batch" in filters else _SHARES
    matching = [groups.c[name] == sa.bindparam(name) for name in filters]
    every_pair = sa.select(groups, statuses).join_from(groups, statuses, sa.true())
    return every_pair.where(*matching).subquery()


def show(
    job: JobRecord, texts: TextStore, etas: EtaEstimator, links: Links, base_url: str | None
) -> Job:
    """Return the job as the API shows it, with newly signed links."""
    request = texts.unpack_to_show(job.request, job.request_negative)
    eta = etas.of(job) if job.status in UNFINISHED else Eta()
    warnings = list(job.warnings or ())
    if eta.warning:
        warnings.append(eta.warning)
    timings = dict(job.timings or {})
    if job.started_at:
        timings["queued"] = (job.started_at - job.created_at).total_seconds()
    if job.finished_at:
        timings["total"] = (job.finished_at - job.created_at).total_seconds()
    error = {"code": job.error_code, "message": job.error_message} if job.error_code else None

    artifacts, output = {}, None
    files = dict(job.files)
    poster = files.pop(POSTER, None)
    for name, file in files.items():
        link = links.sign(file["key"], base_url)
        signed = {"url": link.url, "url_expires_at": link.expires_at}
        artifacts[name] = {**file, **signed}
        if name == VIDEO and job.output:
            output = job.output | signed
            output["poster_url"] = links.sign(poster["key"], base_url).url if poster else None

    fields = {
        "id": job.id,
        "status": job.status,
        "pool": job.pool,
        "priority": job.priority,
        "tenant": job.tenant,
        "request": request,
        "upsampled_prompt": json.loads(job.upsampled_prompt) if job.upsampled_prompt else None,
        "metadata": request.get("metadata"),
        "progress": {"step": job.step, "steps": job.steps},
        "queue_position": eta.position,
        "eta_seconds": eta.seconds,
        "paused": eta.paused,
        "attempts": job.attempts_used,
        "warnings": warnings,
        "output": output,
        "artifacts": artifacts,
        "fidelity": job.output.get("fidelity") if job.output else None,
        "views": _camera_clips(request, job.output, artifacts) if job.output else {},
        "timings": timings,
        "gpu_seconds": round(job.gpu_seconds + job.attempt_gpu_seconds, 6),
        "error": error,
        "provenance": _provenance(job, texts),
        "created_at": job.created_at,
        "started_at": job.started_at,
        "finished_at": job.finished_at,
    }
    return Job.model_validate(fields)


def _camera_clips(
    request: dict[str, Any], output: dict[str, Any], artifacts: dict[str, dict[str, Any]]
) -> dict[str, dict[str, Any]]:
    """Join what the worker found in each camera's clip with its file and its caption."""
    found = output.get("views", {})
    shared = {"num_frames": output["num_frames"], "fps": output["fps"]} if found else {}
    return {
        camera: shared | found[camera] | artifacts[camera_artifact(camera)] | {"prompt": caption}
        for camera, caption in captions_of(request).items()
        if camera in found
    }


def _provenance(job: JobRecord, texts: TextStore) -> dict[str, Any] | None:
    if not (job.recipe and job.provenance):
        return None
    recipe = texts.unpack_to_show(job.recipe, job.recipe_negative)
    quantization = job.provenance.get("quantization") or "none"
    used = sorted(approximations(recipe["speedup"]) | approximations(quantization))
    added = {"request": recipe, "approximations": used, "upsampled_by": job.upsampled_by}
    return job.provenance | added
