"""Reading jobs, one or a page, and shaping a row as its owner sees it."""

import json
import operator
import re
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any, get_args

import sqlalchemy as sa

from ...spec.errors import InvalidRequest
from ...spec.job import POSTER, UNFINISHED, VIDEO, Job, Status
from ...spec.jsontext import brief
from ...spec.speedups import approximations
from ..db.database import Database, Moment, now
from ..db.pages import JOB_BYTES, fitting
from ..db.tables import JobRecord, batches, jobs, shares
from ..db.texts import Texts
from ..errors import NotFound
from ..storage.links import Links
from .eta import Eta, EtaEstimator

_ID = r"job_[0-9a-f]{28}"
_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)
_SHOWN_AS_STORED = (
    *("id", "status", "pool", "priority", "tenant", "attempts"),
    *("created_at", "started_at", "finished_at"),
)
_ONE = sa.select(jobs).where(jobs.c.id == sa.bindparam("id"))
_SHARES = sa.select(*shares.primary_key).subquery()
_BATCHES = sa.select(
    *batches.c["pool", "tenant", "lane_id"],
    sa.literal_column("'bulk'", sa.Text).label("priority"),
    batches.c.name.label("batch"),
    batches.c.created_at.label("since"),
    sa.func.coalesce(batches.c.completed_at, now()).label("until"),
).subquery()


def find(db: Database, job_id: str, tenant: str | None) -> JobRecord:
    """Finds one of the tenant's jobs, or anyone's if `tenant` is None."""
    if re.fullmatch(_ID, job_id):
        with db.connect() as connection:
            job = connection.execute(_ONE, {"id": job_id}).first()
        if job is not None and tenant in (None, job.tenant):
            return JobRecord.of(job)
    raise no_job(job_id)


def no_job(job_id: str) -> NotFound:
    return NotFound(f"There is no job {brief(job_id)}; GET /jobs lists yours")


def page(
    db: Database, status: Status | None, limit: int, cursor: str | None, **filters: object
) -> tuple[list[JobRecord], str | None]:
    """Jobs, newest first, that pass the filters which are not None, and the cursor that follows."""
    values: dict[str, Any] = {name: value for name, value in filters.items() if value is not None}
    if any("\0" in str(value) for value in values.values()):
        return [], None
    shape = db.is_sqlite, status, tuple(values), cursor is not None, False
    if cursor is not None:
        if not (match := re.fullmatch(rf"([0-9]{{1,17}})-({_ID})", cursor)):
            raise InvalidRequest(f"cursor: {brief(cursor)} is not a next_cursor of this list")
        values |= {"last_at": _EPOCH + int(match[1]) * _MICROSECOND, "last_id": match[2]}
    with db.connect() as connection:
        rows, more = _read_page(connection, shape, values, limit)
    if not more:
        return rows, None
    last = rows[-1]
    return rows, f"{(last.created_at - _EPOCH) // _MICROSECOND}-{last.id}"


def following(
    db: Database, tenant: str | None, job_id: str | None, limit: int, *, oldest_first: bool
) -> tuple[list[JobRecord], bool]:
    """The jobs after that one, which may since have been deleted, and whether more follow."""
    values: dict[str, Any] = {} if tenant is None else {"tenant": tenant}
    filters, last = tuple(values), None
    with db.connect() as connection:
        if job_id is not None:
            if not re.fullmatch(_ID, job_id):
                raise InvalidRequest(f"after: {brief(job_id)} is not a job's id")
            # Ids sort by age, so the nearest one that was listed earlier can stand in for it.
            listed = jobs.c.id <= job_id if oldest_first else jobs.c.id >= job_id
            nearest = jobs.c.id.desc() if oldest_first else jobs.c.id.asc()
            place = sa.select(jobs.c.created_at, jobs.c.id).where(listed).order_by(nearest)
            if last := connection.execute(place.limit(1)).first():
                values |= {"last_at": last.created_at, "last_id": last.id}
        shape = db.is_sqlite, None, filters, last is not None, oldest_first
        return _read_page(connection, shape, values, limit)


def _read_page(
    connection: sa.Connection, shape: tuple[Any, ...], values: dict[str, Any], limit: int
) -> tuple[list[JobRecord], bool]:
    """Up to `limit` jobs, or fewer if they are large, and whether more follow."""
    sizes = connection.scalars(_page_query(*shape, sizes=True), {**values, "limit": limit})
    limit = fitting(sizes, limit)
    rows = list(connection.execute(_page_query(*shape), {**values, "limit": limit + 1}))
    return [JobRecord.of(row) for row in rows[:limit]], len(rows) > limit


@cache
def _page_query(
    is_sqlite: bool,
    status: Status | None,
    filters: tuple[str, ...],
    after: bool,
    oldest_first: bool,
    sizes: bool = False,
) -> sa.Select[Any]:
    """Merges the first few jobs of several ranges of an index, so no job is read in vain."""
    order, beyond = (sa.asc, operator.gt) if oldest_first else (sa.desc, operator.lt)
    limit, each = sa.bindparam("limit", type_=sa.Integer), jobs.alias()
    # Without filters, each status is one range. With them, there is a range for each status of each
    # matching combination of tenant, pool and priority, which the `shares` table lists.
    ranges = sa.union_all(
        *(
            sa.select(sa.literal_column(f"'{name}'", sa.Text).label("status"))
            for name in ([status] if status else get_args(Status))
        )
    ).subquery()
    age = order(each.c.created_at)
    of_job = {
        "error_code": each.c.error_code == sa.bindparam("error_code"),
        "created_after": each.c.created_at >= sa.bindparam("created_after", type_=Moment),
        "created_before": each.c.created_at < sa.bindparam("created_before", type_=Moment),
    }
    if of_group := [name for name in filters if name not in of_job]:
        groups = _BATCHES if "batch" in filters else _SHARES
        matching = (groups.c[name] == sa.bindparam(name) for name in of_group)
        both = sa.select(groups, ranges).join_from(groups, ranges, sa.true())
        ranges = both.where(*matching).subquery()
        # Only the index by tenant has this order, so the planner cannot choose another.
        age = age.nulls_first() if oldest_first else age.nulls_last()
    equal = (each.c[column.name] == column for column in ranges.c if column.name in each.c)
    first = sa.select(each).where(*equal, *(of_job[name] for name in filters if name in of_job))
    if "batch" in filters:  # No index leads to a batch's jobs, but its lifetime narrows the range.
        first = first.where(each.c.created_at.between(ranges.c.since, ranges.c.until))
    if after:
        last = sa.bindparam("last_at", type_=Moment), sa.bindparam("last_id", type_=sa.Text)
        first = first.where(beyond(sa.tuple_(each.c.created_at, each.c.id), sa.tuple_(*last)))
    first = first.order_by(age, order(each.c.id)).limit(limit).correlate(ranges)
    # SQLite has no LATERAL, but treats a correlated IN in the same way.
    found = jobs if is_sqlite else first.lateral()
    joined = jobs.c.id.in_(first.with_only_columns(each.c.id)) if is_sqlite else sa.true()
    merged = sa.select(found).join_from(ranges, found, joined)
    merged = merged.order_by(order(found.c.created_at), order(found.c.id)).limit(limit)
    if not sizes:
        return merged
    page = merged.with_only_columns(found.c.created_at, found.c.id).subquery()
    size = sa.select(JOB_BYTES).where(jobs.c.id == page.c.id).scalar_subquery()
    return sa.select(size).select_from(page).order_by(order(page.c.created_at), order(page.c.id))


def show(
    job: JobRecord, texts: Texts, etas: EtaEstimator, links: Links, base_url: str | None
) -> Job:
    request = texts.unpack_to_show(job.request, job.request_negative)
    eta = etas.of(job) if job.status in UNFINISHED else Eta()
    timings = dict(job.timings or {})
    for name, moment in (("queued", job.started_at), ("total", job.finished_at)):
        if moment:
            timings[name] = (moment - job.created_at).total_seconds()
    artifacts, output, files = {}, None, dict(job.files)
    poster = files.pop(POSTER, None)
    for name, file in files.items():
        url, expires_at = links.sign(file["key"], base_url)
        artifacts[name] = {**file, "url": url}
        if name == VIDEO and job.output:
            output = {**job.output, "url": url, "url_expires_at": expires_at}
            output["poster_url"] = poster and links.sign(poster["key"], base_url)[0]
    fields = {name: getattr(job, name) for name in _SHOWN_AS_STORED} | {
        "request": request,
        "upsampled_prompt": job.upsampled_prompt and json.loads(job.upsampled_prompt),
        "metadata": request.get("metadata"),
        "progress": {"step": job.step, "steps": job.steps},
        "queue_position": eta.position,
        "eta_seconds": eta.seconds,
        "paused": eta.paused,
        "warnings": [*(job.warnings or ()), *filter(None, [eta.warning])],
        "output": output,
        "artifacts": artifacts,
        "timings": timings,
        "gpu_seconds": round(job.gpu_seconds + job.attempt_gpu_seconds, 6),
        "error": job.error_code and {"code": job.error_code, "message": job.error_message},
        "provenance": _provenance(job, texts),
    }
    return Job.model_validate(fields)


def _provenance(job: JobRecord, texts: Texts) -> dict[str, Any] | None:
    if not (job.recipe and job.provenance):
        return None
    recipe = texts.unpack_to_show(job.recipe, job.recipe_negative)
    quantization = job.provenance.get("quantization") or "none"
    used = sorted(approximations(recipe["speedup"]) | approximations(quantization))
    made = {"request": recipe, "approximations": used, "upsampled_by": job.upsampled_by}
    return job.provenance | made
