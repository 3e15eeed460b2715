"""Jobs that wait for their prompt to be upsampled. They are queued, but no replica claims them.

The jobs that share an `upsampling_key` get one answer together. Upsampling uses no attempt.
"""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from ...spec.errors import InvalidRequest
from ...spec.job import Failure
from ...spec.prompts import needs_upsampling
from ...spec.request import JobRequest, fields_with, parse_fields
from ...spec.traits import Trait
from ..db.database import Database, Row, now
from ..db.lanes import awaits_prompt
from ..db.tables import NOT_COMPLETED, JobRecord, batches, jobs, lanes
from ..db.texts import to_json
from ..settings import Settings
from . import transitions

_LOCK = "upsampling"
_LONGEST_BACKOFF_SECONDS = 30
# A change to any other field, such as the size or the steps, keeps a row's upsampled prompt.
_SHOWN_TO_THE_MODEL = set(fields_with(Trait.SHOWN_TO_UPSAMPLER))


class Upsampled(NamedTuple):
    """A prompt that a language model wrote, as JSON, and that model's name."""

    prompt: str
    model: str | None


def key_of(batch_id: int, row_id: str, request: JobRequest) -> str | None:
    """Return the `upsampling_key` that a row's outputs, retries and reseedings share.

    It is None if the prompt is not to be upsampled. A single job's key is its id.
    """
    if not needs_upsampling(request):
        return None
    question = to_json([batch_id, row_id, request.model_dump(include=_SHOWN_TO_THE_MODEL)])
    return hashlib.sha256(question.encode()).hexdigest()[:32]


def require_endpoint(settings: Settings, requests: Iterable[Mapping[str, Any]]) -> None:
    """Refuse requests that ask for upsampling, unless the server has a language model."""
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
    """Return the `id`, `tenant` and `priority` of each lane with a prompt due, paused ones too."""
    with db.connect() as connection:
        return connection.execute(_WAITING_LANES).all()


def take(db: Database, lane_id: int, lease: float) -> JobRecord | None:
    """Lease the lane's next job that awaits its prompt, with all others that share its key.

    The job's `upsampled_prompt` is set if another job with that key already has the answer.
    """
    with db.transaction() as connection:
        db.lock(connection, _LOCK)
        query = sa.select(jobs).where(jobs.c.id == _next_job(sa.literal(lane_id)))
        row = connection.execute(query).first()
        if row is None:
            return None
        job = JobRecord.of(row)
        leasing = _update([job.upsampling_key]).values(upsampling_due_at=now(lease))
        if not connection.execute(leasing).rowcount:
            return None
        if earlier := _stored_answer(connection, job):
            job.upsampled_prompt, job.upsampled_by = earlier
        return job


def renew(db: Database, keys: Collection[str | None], lease: float) -> None:
    """Extend the leases that `take` gave on the jobs with these keys."""
    with db.connect() as connection:
        connection.execute(_update(keys).values(upsampling_due_at=now(lease)))


def complete(db: Database, job: JobRecord, answer: Upsampled) -> None:
    """Store the answer on all jobs with this one's key, which makes them ready to claim.

    If two processes have asked, the first answer is the one that counts.
    """
    with db.transaction() as connection:
        db.lock(connection, _LOCK)
        answer = _stored_answer(connection, job) or answer
        update = _update([job.upsampling_key]).values(
            awaits_prompt=False,
            upsampled_prompt=answer.prompt,
            upsampled_by=answer.model,
            upsampling_due_at=None,
            upsampling_warning=None,
        )
        connection.execute(update)


def postpone(db: Database, job: JobRecord, warning: str, first_wait: float) -> None:
    """Have the prompt asked for again after a backoff. There is no limit to how often."""
    wait = min(first_wait * 2 ** min(job.upsampling_failures, 16), _LONGEST_BACKOFF_SECONDS)
    update = _update([job.upsampling_key]).values(
        upsampling_due_at=now(wait),
        upsampling_failures=job.upsampling_failures + 1,
        upsampling_warning=warning,
    )
    with db.connect() as connection:
        connection.execute(update)


def fail(db: Database, job: JobRecord, failure: Failure) -> None:
    """Fail all jobs that await this one's prompt."""
    with db.transaction() as connection:
        transitions.fail_queued(connection, _waiting([job.upsampling_key]), failure)


def _waiting(keys: Collection[str | None]) -> sa.ColumnElement[bool]:
    return jobs.c.upsampling_key.in_(keys) & awaits_prompt()


def _update(keys: Collection[str | None]) -> sa.Update:
    """Return an update of the waiting jobs with these keys.

    It skips locked rows, which rules out deadlocks. Those get their answer in a later turn.
    """
    unlocked = sa.select(jobs.c.id).where(_waiting(keys)).with_for_update(skip_locked=True)
    return jobs.update().where(jobs.c.id.in_(unlocked.correlate(None)))


def _stored_answer(connection: sa.Connection, job: JobRecord) -> Upsampled | None:
    query = sa.select(jobs.c.upsampled_prompt, jobs.c.upsampled_by).where(
        jobs.c.upsampling_key == job.upsampling_key, jobs.c.upsampled_prompt.is_not(None)
    )
    found = connection.execute(query.limit(1)).first()
    return Upsampled(found.upsampled_prompt, found.upsampled_by) if found else None


def _next_job(lane_id: sa.ColumnElement[int]) -> sa.ScalarSelect[str]:
    """Return the id of the lane's first waiting job whose key is neither leased nor in backoff."""
    job, other = jobs.alias(), jobs.alias()
    not_due = sa.select(other.c.id).where(
        other.c.upsampling_key == job.c.upsampling_key,
        other.c.upsampling_due_at > now(),
        awaits_prompt(other),
    )
    is_due = not_due.limit(1).correlate(job).scalar_subquery().is_(None)
    query = sa.select(job.c.id).where(job.c.lane_id == lane_id, awaits_prompt(job), is_due)
    return query.order_by(job.c.place, job.c.id).limit(1).correlate_except(job).scalar_subquery()


# These are the lanes of single jobs, and those of the batches that are under way.
_LANES = sa.union_all(
    sa.select(*lanes.c["id", "tenant", "priority"]).where(lanes.c.batch == sa.literal_column("''")),
    sa.select(batches.c.lane_id, batches.c.tenant, sa.literal_column("'bulk'")).where(
        NOT_COMPLETED, batches.c.state != "cancelled"
    ),
).subquery()
_WAITING_LANES = sa.select(_LANES).where(_next_job(_LANES.c.id).is_not(None))
