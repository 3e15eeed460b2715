"""Reading jobs, one or a page, and shaping a row as its owner sees it."""

import operator
import re
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any, get_args

import sqlalchemy as sa

from ...spec.errors import InvalidRequest
from ...spec.job import UNFINISHED, Job, Status
from ...spec.jsontext import brief
from ..db.database import Database, Moment, Row
from ..db.pages import JOB_BYTES, fitting
from ..db.tables import has_status, jobs
from ..db.texts import Texts
from ..errors import NotFound
from ..storage.links import Links
from .eta import EtaEstimator

_ID = r"job_[0-9a-f]{28}"
_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)
_ONE = sa.select(jobs).where(jobs.c.id == sa.bindparam("id"))


def find(db: Database, job_id: str, tenant: str | None) -> Row:
    """A tenant's job; anyone's if `tenant` is None."""
    if re.fullmatch(_ID, job_id):
        with db.connect() as connection:
            job = connection.execute(_ONE, {"id": job_id}).first()
        if job is not None and tenant in (None, job.tenant):
            return job
    raise NotFound(f"There is no job {brief(job_id)}; GET /jobs lists yours")


def page(
    db: Database, status: Status | None, limit: int, cursor: str | None, **equal: str | None
) -> tuple[list[Row], str | None]:
    """Jobs, newest first, whose columns have the values given, and the cursor that follows."""
    values: dict[str, Any] = {name: value for name, value in equal.items() if value is not None}
    if any("\0" in value for value in values.values()):
        return [], None
    shape = status, tuple(values), cursor is not None, False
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
) -> tuple[list[Row], bool]:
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
        shape = None, filters, last is not None, oldest_first
        return _read_page(connection, shape, values, limit)


def _read_page(
    connection: sa.Connection, shape: tuple[Any, ...], values: dict[str, Any], limit: int
) -> tuple[list[Row], bool]:
    """Up to `limit` jobs, or fewer if they are large, and whether more follow."""
    sizes = connection.scalars(_page_query(*shape, sizes=True), {**values, "limit": limit})
    limit = fitting(sizes, limit)
    rows = list(connection.execute(_page_query(*shape), {**values, "limit": limit + 1}))
    return rows[:limit], len(rows) > limit


@cache
def _page_query(
    status: Status | None,
    filters: tuple[str, ...],
    after: bool,
    oldest_first: bool,
    sizes: bool = False,
) -> sa.Select[Any]:
    """Each status is a range of an index; the first few of each are merged."""
    order, beyond = (sa.asc, operator.gt) if oldest_first else (sa.desc, operator.lt)
    limit = sa.bindparam("limit", type_=sa.Integer)
    columns = (JOB_BYTES.label("bytes"), jobs.c.created_at, jobs.c.id) if sizes else (jobs,)
    first = sa.select(*columns).where(*(jobs.c[name] == sa.bindparam(name) for name in filters))
    if after:
        last = sa.bindparam("last_at", type_=Moment), sa.bindparam("last_id", type_=sa.Text)
        first = first.where(beyond(sa.tuple_(jobs.c.created_at, jobs.c.id), sa.tuple_(*last)))
    # Only the tenant's index has this order. By the other, a page may lie behind a million rows.
    age = order(jobs.c.created_at)
    if "tenant" in filters:
        age = age.nulls_first() if oldest_first else age.nulls_last()
    first = first.order_by(age, order(jobs.c.id)).limit(limit)
    if status:
        return first.where(has_status(status))
    parts = (sa.select(first.where(has_status(each)).subquery()) for each in get_args(Status))
    merged = sa.union_all(*parts).subquery()
    return sa.select(merged).order_by(order(merged.c.created_at), order(merged.c.id)).limit(limit)


def show(job: Row, texts: Texts, etas: EtaEstimator, links: Links, base_url: str | None) -> Job:
    row = job._asdict()
    request = texts.unpack_to_show(job.request, job.request_negative)
    position, eta = etas.of(job) if job.status in UNFINISHED else (None, None)
    timings = dict(job.timings or {})
    for name, moment in (("queued", job.started_at), ("total", job.finished_at)):
        if moment:
            timings[name] = (moment - job.created_at).total_seconds()
    row |= {
        "request": request,
        "metadata": request.get("metadata"),
        "progress": {"step": job.step, "steps": job.steps},
        "queue_position": position,
        "eta_seconds": eta,
        "warnings": job.warnings or [],
        "timings": timings,
        "gpu_seconds": round(job.gpu_seconds + job.attempt_gpu_seconds, 6),
        "error": job.error_code and {"code": job.error_code, "message": job.error_message},
        "provenance": _provenance(job, texts) if job.recipe else None,
    }
    if job.output_key:
        url, expires_at = links.sign(job.output_key, base_url)
        row["output"] = {**job.output, "url": url, "url_expires_at": expires_at}
    return Job.model_validate(row)


def _provenance(job: Row, texts: Texts) -> dict[str, Any]:
    recipe = texts.unpack_to_show(job.recipe, job.recipe_negative)
    approximations = [] if recipe["speedup"] == "none" else [recipe["speedup"]]
    return {**job.provenance, "request": recipe, "approximations": approximations}
