"""Jobs that wait for their prompt to be upsampled. They are queued, but no replica sees them.

The jobs that share a key get one answer together. While a process asks for it, their `not_before`
is its lease, and after an outage of the endpoint it is their backoff. No attempt is used.
"""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from ...spec.errors import InvalidRequest
from ...spec.job import Failure
from ...spec.prompts import needs_upsampling
from ...spec.request import JobRequest, parse_fields
from ..db.database import Database, Row, now
from ..db.lanes import SET_ASIDE, awaits_prompt
from ..db.tables import NOT_COMPLETED, JobRecord, batches, jobs, lanes
from ..db.texts import to_json
from ..settings import Settings
from . import transitions

_LOCK = "upsampling"
_LONGEST_BACKOFF_SECONDS = 30
# A change to any other field, such as the size or the steps, keeps a row's upsampled prompt.
_SHOWN_TO_THE_MODEL = {"prompt", "input", "condition_video_keep", "num_frames", "fps"}


def key_of(batch_id: int, row_id: str, request: JobRequest) -> str | None:
    """The key that a row's outputs, retries and reseedings share. A single job's is its id."""
    if not needs_upsampling(request):
        return None
    question = to_json([batch_id, row_id, request.model_dump(include=_SHOWN_TO_THE_MODEL)])
    return hashlib.sha256(question.encode()).hexdigest()[:32]


def require_endpoint(settings: Settings, requests: Iterable[Mapping[str, Any]]) -> None:
    if settings.llm_url:
        return
    for fields in requests:
        asked = fields.get("upsample_prompt")
        if asked and parse_fields({"upsample_prompt": asked}).upsample_prompt:
            raise InvalidRequest(
                "upsample_prompt: this server has no language model. Leave the field out, or start "
                "the API with REELQ_LLM_URL and REELQ_LLM_MODEL"
            )


def waiting_lanes(db: Database) -> Sequence[Row]:
    """The `id`, `tenant` and `priority` of each lane with a prompt to ask for, paused ones too."""
    with db.connect() as connection:
        return connection.execute(_WAITING_LANES).all()


def take(db: Database, lane_id: int, lease: float) -> JobRecord | None:
    """The lane's next job. Its `upsampled_prompt` is set if another job with its key has one."""
    with db.transaction() as connection:
        db.lock(connection, _LOCK)
        query = sa.select(jobs).where(jobs.c.id == _next_job(sa.literal(lane_id)))
        if not (row := connection.execute(query).first()):
            return None
        job = JobRecord.of(row)
        if not connection.execute(_update([job.upsampling]).values(not_before=now(lease))).rowcount:
            return None
        if earlier := _answer_for(connection, job):
            job.upsampled_prompt, job.upsampled_by = earlier
        return job


def renew(db: Database, keys: Collection[str | None], lease: float) -> None:
    with db.connect() as connection:
        connection.execute(_update(keys).values(not_before=now(lease)))


def complete(db: Database, job: JobRecord, prompt: str, model: str | None) -> None:
    """Let the jobs run. If two processes have asked, the first answer is the one that counts."""
    with db.transaction() as connection:
        db.lock(connection, _LOCK)
        prompt, model = _answer_for(connection, job) or (prompt, model)
        place = jobs.c.place + sa.literal(SET_ASIDE, sa.BigInteger)
        ready = {"place": place, "not_before": None, "deferrals": 0, "error_message": None}
        answer = {"upsampled_prompt": prompt, "upsampled_by": model}
        connection.execute(_update([job.upsampling]).values(**ready, **answer))


def postpone(db: Database, job: JobRecord, cause: str, first_wait: float) -> None:
    """Ask again later, however often. The jobs show `cause` as a warning meanwhile."""
    wait = min(first_wait * 2 ** min(job.deferrals, 16), _LONGEST_BACKOFF_SECONDS)
    values = {"not_before": now(wait), "deferrals": job.deferrals + 1, "error_message": cause}
    with db.connect() as connection:
        connection.execute(_update([job.upsampling]).values(values))


def fail(db: Database, job: JobRecord, failure: Failure) -> None:
    with db.transaction() as connection:
        transitions.fail_queued(connection, _waiting([job.upsampling]), failure)


def _waiting(keys: Collection[str | None]) -> sa.ColumnElement[bool]:
    return jobs.c.upsampling.in_(keys) & awaits_prompt()


def _update(keys: Collection[str | None]) -> sa.Update:
    """Locked rows are skipped, which rules out deadlocks. They get their answer in a later turn."""
    free = sa.select(jobs.c.id).where(_waiting(keys)).with_for_update(skip_locked=True)
    return jobs.update().where(jobs.c.id.in_(free.correlate(None)))


def _answer_for(connection: sa.Connection, job: JobRecord) -> tuple[str, str | None] | None:
    query = sa.select(jobs.c.upsampled_prompt, jobs.c.upsampled_by).where(
        jobs.c.upsampling == job.upsampling, jobs.c.upsampled_prompt.is_not(None)
    )
    found = connection.execute(query.limit(1)).first()
    return (found.upsampled_prompt, found.upsampled_by) if found else None


def _next_job(lane_id: sa.ColumnElement[int]) -> sa.ScalarSelect[str]:
    job, other = jobs.alias(), jobs.alias()
    taken = sa.select(other.c.id).where(
        other.c.upsampling == job.c.upsampling, other.c.not_before > now(), awaits_prompt(other)
    )
    untaken = taken.limit(1).correlate(job).scalar_subquery().is_(None)
    query = sa.select(job.c.id).where(job.c.lane_id == lane_id, awaits_prompt(job), untaken)
    return query.order_by(job.c.place, job.c.id).limit(1).correlate_except(job).scalar_subquery()


_LANES = sa.union_all(
    sa.select(*lanes.c["id", "tenant", "priority"]).where(lanes.c.batch == sa.literal_column("''")),
    sa.select(batches.c.lane_id, batches.c.tenant, sa.literal_column("'bulk'")).where(
        NOT_COMPLETED, batches.c.state != "cancelled"
    ),
).subquery()
_WAITING_LANES = sa.select(_LANES).where(_next_job(_LANES.c.id).is_not(None))
