"""Settles what a job has cost once it has left the ranks, and what a paused job is owed."""

from contextlib import suppress

from ..jobs.db.database import Database
from ..jobs.errors import DatabaseBroken, DatabaseUnavailable
from ..jobs.queue import scheduling, transitions
from .running_job import RunningJob


class Billing:
    """A replica's corrections to its jobs' charges. One that meets an outage is left out."""

    def __init__(self, db: Database, bulk_share: float) -> None:
        self._db = db
        self._owed_per_paused_second = bulk_share / (1 - bulk_share)

    def charge_rest(self, job: RunningJob) -> float:
        """Record the time that a job has used since its attempt ended, and return its charge."""
        spent = job.gpu_seconds
        with suppress(DatabaseUnavailable, DatabaseBroken):
            return transitions.charge_rest(self._db, job.record, spent, job.reported_gpu_seconds)
        return spent

    def settle(self, job: RunningJob, gpu_seconds: float) -> None:
        """Correct the tenant's fair share, which was charged an estimate at the claim."""
        with suppress(DatabaseUnavailable, DatabaseBroken):
            scheduling.settle(self._db, job.claim, gpu_seconds)

    def credit_pause(self, job: RunningJob, seconds: float) -> None:
        """Record a job's pause, for which it earns time in which it cannot be paused again."""
        job.timings["paused"] += seconds
        job.owed_seconds += seconds * self._owed_per_paused_second
