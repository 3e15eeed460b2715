"""The jobs that a replica holds: claiming them, and recording how each attempt ends."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from ..jobs.db.database import Database
from ..jobs.db.tables import StoredArtifact
from ..jobs.errors import DatabaseBroken, DatabaseUnavailable
from ..jobs.fleet.pace import Pace, record_pace
from ..jobs.fleet.replicas import ReplicaInfo
from ..jobs.outages import retrying
from ..jobs.queue import scheduling, transitions
from ..jobs.queue.sharing import Vacancy
from ..jobs.queue.transitions import Result, Ticket, retry_policy
from ..jobs.settings import Settings
from ..spec.admission import raised_above, size_of_job
from ..spec.job import Failure, Provenance
from ..spec.recipe import Recipe
from .revocable import Revoked
from .running_job import RunningJob

log = logging.getLogger(__name__)

T = TypeVar("T")

# Upkeep sweeps an attempt's files again a day later, so a lost `disown` only delays their removal.
_DISOWN_SECONDS = 600
_UNCONFIRMED = Failure(code=DatabaseUnavailable.code, message="The answer to its claim was lost")


class Leases:
    """The jobs on which a replica has a lease, and the changes of state that it makes to them."""

    def __init__(self, settings: Settings, db: Database, replica: ReplicaInfo) -> None:
        self._db, self._replica = db, replica
        self._bulk_share, self._retry = settings.bulk_share, retry_policy(settings)
        self._held: dict[Ticket, RunningJob] = {}
        self._claim_in_doubt = False

    @property
    def held(self) -> list[RunningJob]:
        return list(self._held.values())

    def claim(
        self,
        provenance: Provenance,
        preempting_in: Sequence[str] | None = None,
        vacancy: Vacancy | None = None,
    ) -> RunningJob | None:
        """Take the next job, or return None if there is none or the database is unavailable."""
        db, replica = self._db, self._replica
        try:
            if self._claim_in_doubt:
                # The last claim got no answer, but it may have been committed.
                for ticket in transitions.held_by(db, replica) - set(self._held):
                    transitions.defer(db, ticket, _UNCONFIRMED, 0, self._retry)
            self._claim_in_doubt = True
            claim = scheduling.claim(
                db, replica, _as_stored(provenance), self._bulk_share, preempting_in, vacancy
            )
            self._claim_in_doubt = False
        except DatabaseUnavailable:
            return None
        if claim is None:
            return None
        if claim.team:
            provenance = provenance.model_copy(update=claim.team.provenance)
        job = RunningJob(claim, provenance, replica.gpus)
        self._held[job.ticket] = job
        return job

    def complete(
        self,
        job: RunningJob,
        artifacts: dict[str, StoredArtifact],
        output: dict[str, Any] | None,
        pace: Pace,
    ) -> bool:
        """Record the job's result, and return whether this attempt still held the job."""
        timings = {stage: round(seconds, 6) for stage, seconds in job.timings.items()}
        result = Result(artifacts, output, timings, job.warnings, _as_stored(job.provenance))
        transition = partial(transitions.complete, self._db, job.ticket, result, job.gpu_seconds)
        if not self._end(job, transition):
            return False
        # A resumed job did only part of its work here, so its time says nothing of the pace.
        if not job.provenance.resumed_at_step:
            with suppress(DatabaseUnavailable):
                self._record_pace(job, pace)
        return True

    def fail(self, job: RunningJob, failure: Failure, *, retry: bool) -> None:
        """End the attempt as failed. With `retry`, the job is queued if it has attempts left."""
        transition = partial(
            transitions.fail,
            self._db,
            job.ticket,
            failure,
            job.gpu_seconds,
            self._retry if retry else None,
            _as_stored(job.provenance),
        )
        if status := self._end(job, transition):
            outcome = "will be retried" if status == "queued" else "failed"
            log.warning("%s: %s: %s", job.id, outcome, failure.message)

    def defer(self, job: RunningJob, cause: Failure) -> None:
        """Queue the job again after a backoff, at no cost in attempts."""
        transition = partial(
            transitions.defer, self._db, job.ticket, cause, job.gpu_seconds, self._retry
        )
        if status := self._end(job, transition):
            outcome = "handed back" if status == "queued" else "failed after too many hand-backs"
            log.warning("%s: %s. %s", job.id, outcome, cause.message)

    def hand_back(self, job: RunningJob, reason: str) -> None:
        """Queue the job again at once, at no cost in attempts."""
        if self._end(job, partial(transitions.hand_back, self._db, job.ticket, job.gpu_seconds)):
            log.info("%s: handed back. %s", job.id, reason)

    def hand_back_all(self) -> None:
        """Hand back every job, for a worker that stops. If that fails, their leases run out."""
        spent = {job.ticket: job.gpu_seconds for job in self.held}
        for job in self.held:
            self.release(job)
        with suppress(DatabaseUnavailable, DatabaseBroken):
            for ticket in transitions.held_by(self._db, self._replica):
                transitions.hand_back(self._db, ticket, spent.get(ticket, 0))
                log.info("%s: handed back, since this worker is stopping", ticket.job_id)

    def reserve_for_larger_replica(self, job: RunningJob, recipe: Recipe) -> bool:
        """Keep replicas of this size from claiming the job. Return False if none is larger."""
        limit = job.claim.size_limit
        if limit is None:
            return False
        need = raised_above(size_of_job(job.claim.card.architecture, recipe), limit)
        job.retrying(
            lambda: transitions.record(
                self._db, job.ticket, need_tokens=need.tokens, need_pixels=need.pixels
            )
        )
        return True

    def disown(self, job: RunningJob) -> None:
        """Have upkeep delete what an attempt uploaded in vain."""
        with suppress(DatabaseUnavailable, DatabaseBroken):
            retrying(job.id, partial(transitions.disown, self._db, job.ticket), _DISOWN_SECONDS)

    def release(self, job: RunningJob) -> None:
        """Revoke the job in this process, and stop renewing its lease."""
        job.revoked.set()
        self._held.pop(job.ticket, None)

    def _record_pace(self, job: RunningJob, pace: Pace) -> None:
        team = job.claim.team
        if team:  # A team that once waited long for its ranks or inputs must still be chosen again.
            seconds = sum(job.timings[stage] for stage in ("text", "denoise", "decode"))
            pace = replace(pace, busy_seconds=seconds)
        record_pace(self._db, self._replica, job.record.pool, pace, team)

    def _end(self, job: RunningJob, transition: Callable[[], T]) -> T | None:
        """Make the transition that ends an attempt, and only then stop renewing its lease."""
        try:
            return job.retrying(transition)
        except Revoked:
            return None
        finally:
            self.release(job)


def _as_stored(provenance: Provenance) -> dict[str, Any]:
    """Return the JSON for the job's row: the fields that are set, less those from the recipe."""
    return provenance.model_dump(exclude_unset=True, exclude={"request", "approximations"})
