"""Every change of a job's state after its submission.

Each change is guarded by the state and attempt that its caller expects, and tells the caller
whether it won. A worker may therefore repeat any call whose answer it never got.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any, Literal, TypedDict

import sqlalchemy as sa

from ...spec.admission import Size
from ...spec.job import UNFINISHED, VIDEO, Failure, Status
from ..db.database import Database, Row, now
from ..db.lanes import head_of, limit_values
from ..db.tables import JobRecord, StoredArtifact, attempts, batches, drains, has_status, jobs
from ..fleet.replicas import NAME_IS_TAKEN, ReplicaInfo
from ..settings import Settings
from ..stats import ledger
from ..storage import garbage, states
from ..storage.states import SavedState
from ..storage.store import attempt_prefix, states_prefix
from ..webhooks import outbox
from . import batch_counts

_Outcome = Literal["succeeded", "failed", "cancelled", "handed_back"]

_LONGEST_BACKOFF_SECONDS = 3600
HUNG_UP = "Its caller stopped waiting for it"
_ON_REQUEST = "It was cancelled on request"
_MESSAGE_CHARACTERS = 4000
MOST_DEFERRALS = 5
WORKER_LOST = Failure(code="worker_lost", message="Its worker died or stopped answering")


@dataclass(frozen=True)
class Ticket:
    """The fencing token of one attempt. It lets a worker write to a job until the next claim."""

    job_id: str
    attempt: int

    @property
    def prefix(self) -> str:
        return attempt_prefix(self.job_id, self.attempt)


@dataclass(frozen=True)
class RetryPolicy:
    """How often a job may fail, and how long it waits before its next attempt."""

    max_attempts: int
    first_wait_seconds: float

    def not_before(self, earlier_waits: int) -> sa.ColumnElement[datetime]:
        """Return the end of the next backoff, which doubles with each earlier one."""
        return now(min(self.first_wait_seconds * 2**earlier_waits, _LONGEST_BACKOFF_SECONDS))


@dataclass(frozen=True)
class Result:
    """What a successful attempt has made."""

    artifacts: dict[str, StoredArtifact]
    output: dict[str, Any] | None
    """Describes the artifact `video`, if there is one."""
    timings: dict[str, float]
    warnings: list[str]
    provenance: dict[str, Any]


class _Changes(TypedDict, total=False):
    """The columns that a transition sets on a job, apart from its status."""

    lease_until: None
    attempt_gpu_seconds: float
    gpu_seconds: float
    attempts_used: int
    deferrals: int
    not_before: sa.ColumnElement[datetime]
    step: int
    output_key: str
    output: dict[str, Any] | None
    artifacts: dict[str, StoredArtifact]
    timings: dict[str, float]
    warnings: list[str]
    provenance: dict[str, Any]
    error_code: str
    error_message: str


def retry_policy(settings: Settings) -> RetryPolicy:
    return RetryPolicy(settings.max_attempts, settings.retry_seconds)


def may_be_paused(job: JobRecord | Row) -> bool:
    """Return whether a job may be preempted.

    One near its limit of deferrals may not, since a crash of the other job would cost it another.
    """
    return job.priority == "bulk" and job.deferrals <= MOST_DEFERRALS // 2


def claim(
    db: Database,
    replica: ReplicaInfo,
    lane_id: int,
    provenance: dict[str, Any],
    limit: Size | None = None,
    job_id: str | None = None,
) -> JobRecord | None:
    """Move a lane's oldest job, or the one with `job_id`, from queued to running.

    It is one statement, so it leaves nothing locked. Returns None if there is no such job to take.
    """
    statement = _claim_statement(limit is not None, job_id is not None)
    values = {
        "lane": lane_id,
        "replica": replica.id,
        "origin": provenance,
        "lease": replica.lease_seconds,
        **replica.identity,
        **limit_values(limit),
    }
    if job_id:
        values["chosen"] = job_id
    with db.connect() as connection:
        row = connection.execute(statement, values).first()
    return JobRecord.of(row) if row else None


@cache
def _claim_statement(limited: bool, chosen: bool) -> sa.Update:
    head = head_of(sa.bindparam("lane"), limited=limited).with_for_update(skip_locked=True)
    if chosen:
        head = head.where(head.selected_columns.id == sa.bindparam("chosen"))
    drained = sa.exists().where(drains.c.worker == sa.bindparam("worker"))
    return (
        jobs.update()
        .where(jobs.c.id == head.scalar_subquery(), ~drained, ~NAME_IS_TAKEN)
        .values(
            status="running",
            attempt_number=jobs.c.attempt_number + 1,
            attempts_used=jobs.c.attempts_used + 1,
            replica_id=sa.bindparam("replica"),
            provenance=sa.bindparam("origin"),
            not_before=None,
            start_by=None,
            claimed_at=now(),
            busy_until=now(),
            started_at=sa.func.coalesce(jobs.c.started_at, now()),
            lease_until=now(sa.bindparam("lease", type_=sa.Double)),
        )
        .returning(jobs)
    )


def record(db: Database, ticket: Ticket, **columns: Any) -> bool:
    """Set columns of a running job, such as its recipe."""
    with db.connect() as connection:
        return bool(connection.execute(jobs.update().where(_held(ticket)).values(columns)).rowcount)


def heartbeat(db: Database, ticket: Ticket, lease: float, step: int, gpu_seconds: float) -> bool:
    """Renew a lease and record progress. A locked row is left for the next heartbeat."""
    unlocked = sa.select(jobs.c.id).where(_held(ticket)).with_for_update(skip_locked=True)
    update = jobs.update().where(jobs.c.id == unlocked.scalar_subquery())
    busy_until = sa.case((jobs.c.attempt_gpu_seconds < gpu_seconds, now()), else_=jobs.c.busy_until)
    progress = {"step": step, "attempt_gpu_seconds": gpu_seconds, "busy_until": busy_until}
    with db.connect() as connection:
        return bool(connection.execute(update.values(lease_until=now(lease), **progress)).rowcount)


def begin_save(db: Database, ticket: Ticket) -> bool:
    """Mark the job as having states in the store. Call it before uploading one.

    The file is then deleted with the job even if `save` is never called.
    """
    return record(db, ticket, furthest_step=sa.func.coalesce(jobs.c.furthest_step, 0))


def save(db: Database, state: SavedState) -> bool:
    """Record a state that has been uploaded. If its attempt is over, it is garbage instead."""
    held = _held(Ticket(state.job_id, state.attempt))
    with db.transaction() as connection:
        job = _lock(connection, held)
        if job is None:
            states.disown(connection, state)
            return False
        states.put(connection, state)
        if state.step > (job.furthest_step or 0):
            furthest = {"furthest_step": state.step, "furthest_attempt": state.attempt}
            connection.execute(jobs.update().where(held).values(furthest))
        return True


_HELD_BY = sa.select(jobs.c.id, jobs.c.attempt_number).where(
    has_status("running"), jobs.c.replica_id == sa.bindparam("replica"), ~NAME_IS_TAKEN
)


def held_by(db: Database, replica: ReplicaInfo) -> set[Ticket]:
    """Return the tickets of a replica's running jobs.

    There are none if another process has taken the worker's name, since the jobs are then its own.
    """
    values = {"replica": replica.id, **replica.identity}
    with db.connect() as connection:
        return {Ticket(*row) for row in connection.execute(_HELD_BY, values)}


def complete(db: Database, ticket: Ticket, result: Result, gpu_seconds: float) -> bool:
    """Move a job from running to succeeded. Returns True also if this attempt already has."""
    with db.transaction() as connection:
        job = _lock(connection, _held(ticket))
        if job is None:
            return _succeeded(connection, ticket)
        main_file = result.artifacts.get(VIDEO) or next(iter(result.artifacts.values()))
        changes = _end_attempt(connection, job, "succeeded", gpu_seconds)
        changes |= _Changes(
            step=job.steps or 0,
            output_key=main_file["key"],
            output=result.output,
            artifacts=result.artifacts,
            timings=result.timings,
            warnings=result.warnings,
            provenance=result.provenance,
        )
        _finish(connection, job, "succeeded", changes)
        return True


def fail(
    db: Database,
    ticket: Ticket,
    failure: Failure,
    gpu_seconds: float,
    retry: RetryPolicy | None,
    provenance: dict[str, Any] | None = None,
) -> Status | None:
    """Move a job from running to queued if `retry` allows, and otherwise to failed.

    Returns its new status, or None if the ticket no longer holds it.
    """
    with db.transaction() as connection:
        job = _lock(connection, _held(ticket))
        if job is None:
            return None
        if provenance:
            connection.execute(jobs.update().where(_held(ticket)).values(provenance=provenance))
        return _fail(connection, job, failure, gpu_seconds, retry)


def hand_back(db: Database, ticket: Ticket, gpu_seconds: float) -> bool:
    """Move a job from running to queued, at once and using no attempt, as its worker stops."""
    with db.transaction() as connection:
        job = _lock(connection, _held(ticket))
        if job is None:
            return False
        changes = _end_attempt(connection, job, "handed_back", gpu_seconds)
        changes["attempts_used"] = job.attempts_used - 1
        _requeue(connection, job, changes)
        return True


def defer(
    db: Database, ticket: Ticket, cause: Failure, gpu_seconds: float, retry: RetryPolicy
) -> Status | None:
    """Move a job from running to queued with a backoff, using a deferral and no attempt.

    A job with no deferral left fails. An attempt that saved new progress uses none. Returns the
    job's new status, or None if the ticket no longer holds it.
    """
    with db.transaction() as connection:
        job = _lock(connection, _held(ticket))
        if job is None:
            return None
        if job.deferrals >= MOST_DEFERRALS and not job.has_advanced:
            message = f"Gave up after being handed back {job.deferrals} times. {cause.message}"
            failure = Failure(code=cause.code, message=message)
            return _fail(connection, job, failure, gpu_seconds, retry=None)
        changes = _end_attempt(connection, job, "handed_back", gpu_seconds, cause)
        changes["attempts_used"] = job.attempts_used - 1
        changes["not_before"] = retry.not_before(job.deferrals)
        if not job.has_advanced:
            changes["deferrals"] = job.deferrals + 1
        _requeue(connection, job, changes)
        return "queued"


def charge_rest(db: Database, job: JobRecord, gpu_seconds: float, last_reported: float) -> float:
    """Add the time for which an attempt kept its replica after it had ended.

    A cancelled job finishes its step, and one that kills its ranks has them restarted. Returns the
    attempt's final charge, which leaves out the time that a lost worker spent frozen.
    """
    this_attempt = sa.and_(attempts.c.job_id == job.id, attempts.c.attempt == job.attempt_number)
    with db.transaction() as connection:
        current = _lock(connection, jobs.c.id == job.id)
        ended = connection.execute(sa.select(attempts).where(this_attempt)).first()
        if ended and ended.error_code == WORKER_LOST.code:
            return float(ended.gpu_seconds)
        rest = gpu_seconds - (ended.gpu_seconds if ended else last_reported)
        was_deleted = current is None
        if rest > 0 and (ended or was_deleted):
            ledger.record_rest(connection, job, ended.outcome if ended else "cancelled", rest)
            connection.execute(
                attempts.update().where(this_attempt).values(gpu_seconds=gpu_seconds)
            )
            total = jobs.c.gpu_seconds + rest
            connection.execute(jobs.update().filter_by(id=job.id).values(gpu_seconds=total))
            if current and current.finished_at:
                batch = batches.update().filter_by(lane_id=job.lane_id)
                connection.execute(batch.values(gpu_seconds=batches.c.gpu_seconds + rest))
    return gpu_seconds


def disown(db: Database, ticket: Ticket) -> None:
    """Mark as garbage whatever an attempt may have uploaded after it lost its job."""
    with db.transaction() as connection:
        if not _lock(connection, _held(ticket)) and not _succeeded(connection, ticket):
            garbage.add(connection, ticket.prefix)


def expire_leases(
    db: Database, retry: RetryPolicy, *, of_worker: str | None = None
) -> list[JobRecord]:
    """Fail the attempts whose leases have run out, or all those of a worker known to be dead."""
    lapsed = jobs.c.lease_until < now()
    if of_worker:  # A replica's id is its worker's name, a dot and a number.
        lapsed = sa.func.rtrim(jobs.c.replica_id, "0123456789") == f"{of_worker}."
    expired = sa.and_(has_status("running"), lapsed)
    with db.connect() as connection:
        ids: Sequence[str] = connection.scalars(sa.select(jobs.c.id).where(expired)).all()
    found = []
    for job_id in ids:
        with db.transaction() as connection:
            if job := _lock(connection, expired & (jobs.c.id == job_id), skip_locked=True):
                _fail(connection, job, WORKER_LOST, None, retry)
                found.append(job)
    return found


def cancel(db: Database, job_id: str, reason: str = _ON_REQUEST) -> bool:
    """Move a job from queued or running to cancelled. Its worker sees that, and stops."""
    with db.transaction() as connection:
        job = _lock(connection, jobs.c.id == job_id)
        if job is None or job.status not in UNFINISHED:
            return False
        changes: _Changes = {}
        if job.status == "running":
            changes = _end_attempt(connection, job, "cancelled")
        changes["error_message"] = reason
        _finish(connection, job, "cancelled", changes)
        return True


def cancel_queued(
    connection: sa.Connection, which: sa.ColumnElement[bool], reason: str = _ON_REQUEST
) -> Sequence[str]:
    """Move many jobs from queued to cancelled, and return their ids.

    It sends no webhook, so it is only for the jobs of batches.
    """
    update = jobs.update().where(which, has_status("queued"))
    update = update.values(
        status="cancelled",
        error_message=reason,
        finished_at=now(),
        not_before=None,
        awaits_prompt=False,
    )
    rows = connection.execute(update.returning(jobs.c.id, jobs.c.furthest_step)).all()
    for row in rows:
        if row.furthest_step is not None:
            states.discard(connection, row.id)
    cancelled = [row.id for row in rows]
    ledger.record_cancelled(connection, cancelled)
    return cancelled


def fail_queued(connection: sa.Connection, which: sa.ColumnElement[bool], failure: Failure) -> None:
    """Move jobs that can never start from queued to failed. It uses no attempt."""
    query = sa.select(jobs).where(which, has_status("queued")).order_by(jobs.c.id)
    for row in connection.execute(query.with_for_update()).all():
        _finish(connection, JobRecord.of(row), "failed", _error_columns(failure))


def delete(db: Database, job_ids: Collection[str]) -> list[str]:
    """Remove jobs in any state, and return the prefixes that are garbage now."""
    with db.transaction() as connection:
        return delete_within(connection, job_ids)


def delete_within(
    connection: sa.Connection, job_ids: Collection[str], *, keep_clips: bool = True
) -> list[str]:
    """Do what `delete` does, inside the caller's transaction.

    With `keep_clips`, a batch remembers what the jobs of its rows asked for.
    """
    if keep_clips:
        batch_counts.remember_clips(connection, job_ids)
    ledger.record_deletion(connection, job_ids)
    deletion = jobs.delete().where(jobs.c.id.in_(job_ids))
    columns = jobs.c["id", "attempt_number", "status", "furthest_step"]
    rows = connection.execute(deletion.returning(*columns)).all()
    with_files = [row for row in rows if row.status in ("running", "succeeded")]
    prefixes = [attempt_prefix(row.id, row.attempt_number) for row in with_files]
    prefixes += [states_prefix(row.id) for row in rows if row.furthest_step is not None]
    for prefix in prefixes:
        garbage.add(connection, prefix)
    batch_counts.record_deletion(connection, [row.id for row in rows])
    return prefixes


def _held(ticket: Ticket) -> sa.ColumnElement[bool]:
    """Return the condition that the ticket's attempt is still running."""
    return _attempt_is(ticket, "running")


def _attempt_is(ticket: Ticket, status: Status) -> sa.ColumnElement[bool]:
    return sa.and_(
        jobs.c.id == ticket.job_id, jobs.c.attempt_number == ticket.attempt, has_status(status)
    )


def _succeeded(connection: sa.Connection, ticket: Ticket) -> bool:
    return bool(connection.scalar(sa.select(jobs.c.id).where(_attempt_is(ticket, "succeeded"))))


def _lock(
    connection: sa.Connection, guard: sa.ColumnElement[bool], *, skip_locked: bool = False
) -> JobRecord | None:
    """Lock and return the job that matches `guard`, if there is one."""
    query = sa.select(jobs).where(guard).with_for_update(skip_locked=skip_locked)
    row = connection.execute(query).first()
    return JobRecord.of(row) if row else None


def _fail(
    connection: sa.Connection,
    job: JobRecord,
    failure: Failure,
    gpu_seconds: float | None,
    retry: RetryPolicy | None,
) -> Status:
    """Fail the running attempt, and then queue the job again or fail it too."""
    changes = _end_attempt(connection, job, "failed", gpu_seconds, failure)
    if retry and (job.has_advanced or job.attempts_used < retry.max_attempts):
        if job.has_advanced:  # An attempt that saved new progress does not count.
            changes["attempts_used"] = job.attempts_used - 1
        changes["not_before"] = retry.not_before(job.attempts_used - 1)
        _requeue(connection, job, changes)
        return "queued"
    changes |= _error_columns(failure)
    if retry:
        preface = f"Gave up after attempt {job.attempts_used}."
        changes["error_message"] = f"{preface} {changes['error_message']}"
    _finish(connection, job, "failed", changes)
    return "failed"


def _error_columns(failure: Failure) -> _Changes:
    """Return a failure's code, and its message as text that any database can store."""
    message = failure.message.replace("\0", "").encode(errors="replace").decode()
    return _Changes(error_code=failure.code, error_message=message[:_MESSAGE_CHARACTERS])


def _end_attempt(
    connection: sa.Connection,
    job: JobRecord,
    outcome: _Outcome,
    gpu_seconds: float | None = None,
    cause: Failure | None = None,
) -> _Changes:
    """Record the end of the running attempt, and return what that changes on the job.

    Without `gpu_seconds`, the attempt is charged what its last heartbeat reported.
    """
    if gpu_seconds is None:
        gpu_seconds = job.attempt_gpu_seconds
    insert = attempts.insert().values(
        job_id=job.id,
        attempt=job.attempt_number,
        replica_id=job.replica_id,
        layout=job.layout,
        outcome=outcome,
        gpu_seconds=gpu_seconds,
        started_at=job.claimed_at,
        ended_at=now(),
    )
    if cause:
        insert = insert.values(**_error_columns(cause))
    connection.execute(insert)
    error_code = cause.code if cause and outcome == "failed" else None
    ledger.record_attempt(connection, job.id, outcome, gpu_seconds, error_code)
    if outcome != "succeeded":
        garbage.add(connection, attempt_prefix(job.id, job.attempt_number))
    total = job.gpu_seconds + gpu_seconds
    return _Changes(lease_until=None, attempt_gpu_seconds=0, gpu_seconds=total)


def _requeue(connection: sa.Connection, job: JobRecord, changes: _Changes) -> None:
    """Put a job back at the front of its lane, at the step of its saved state."""
    # The job takes the place of the lane's head, and goes first because its id is older.
    others = jobs.alias()
    place_of_head = sa.select(others.c.place).where(
        others.c.id == head_of(job.lane_id, due=False).scalar_subquery()
    )
    place = sa.func.coalesce(place_of_head.scalar_subquery(), job.place)
    update = jobs.update().where(jobs.c.id == job.id).values(step=states.saved_step(job.id))
    connection.execute(update.values(status="queued", place=place, **changes))


def _finish(connection: sa.Connection, job: JobRecord, status: Status, changes: _Changes) -> None:
    """End a job, and tell the ledger, its webhook and its batch."""
    update = jobs.update().where(jobs.c.id == job.id)
    update = update.values(status=status, finished_at=now(), awaits_prompt=False, **changes)
    connection.execute(update)
    if job.furthest_step is not None:
        states.discard(connection, job.id)
    error_code, output = changes.get("error_code"), changes.get("output")
    ledger.record_end(connection, job, status, error_code, output, changes.get("timings", {}))
    if job.webhook_url:
        outbox.record_result(
            connection, job_id=job.id, tenant=job.tenant, url=job.webhook_url, status=status
        )
    if job.priority == "bulk":
        gpu_seconds = changes.get("gpu_seconds", 0)
        batch_counts.record_end(connection, [job.id], status, error_code, output, gpu_seconds)
