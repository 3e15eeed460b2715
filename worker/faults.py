"""The fault policy: what each fault costs the job that met it, and the replica.

Two faults never reach this table. An outage of the database is waited out. A worker that dies or
freezes cannot report, so upkeep retries its jobs when their leases run out, which costs an attempt.
"""

import errno
import logging
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto

from ..jobs.errors import DatabaseBroken, StoreBroken, StoreUnavailable
from ..media.gate import DamagedClip, InvalidClip
from ..spec.errors import GuardrailBlocked, InvalidRequest, ReelqError
from ..spec.job import Failure
from ..spec.recipe import Recipe
from .health import ReplicaHealth
from .leases import Leases
from .ranks.processes import NeighbourLost, OutOfMemory, RanksLost, RanksStuck
from .running_job import RunningJob
from .shutdown import Shutdown

log = logging.getLogger(__name__)


class JobCost(Enum):
    """What a fault does to the job that met it."""

    HAND_BACK = auto()
    """The job is queued again at once, for free."""
    DEFER = auto()
    """The job is queued again after a backoff, for free. Too many of these fail it."""
    RETRY = auto()
    """The job is queued again after a backoff, and has used one of its attempts."""
    FAIL = auto()
    """The job fails now, since another attempt would end in the same way."""


class ReplicaCost(Enum):
    """What a fault does to the replica on which it happened."""

    NOTHING = auto()
    STRIKE = auto()
    """Strikes from three different jobs in a row lead to a self-test."""
    SELF_TEST = auto()
    """The replica claims nothing until it has passed a self-test."""
    EXIT = auto()
    """The worker hands back its other jobs and exits with an error."""


class Stopping(ReelqError):
    """The worker is shutting down."""


class NeedsLargerReplica(ReelqError):
    """The job does not fit this replica, and the pool has a larger one."""

    code = "out_of_memory"


class LostBesideOthers(RanksLost):
    """The ranks died or ran out of memory, and another of their jobs may be the cause."""


class Overdue(ReelqError):
    """A stage has missed its deadline, as when a write to a lost mount hangs."""

    code = "stage_overdue"


class HostExhausted(ReelqError):
    """The machine has run out of disk space or file descriptors."""

    code = "host_exhausted"


POLICY: dict[type[Exception], tuple[JobCost, ReplicaCost]] = {
    Stopping: (JobCost.HAND_BACK, ReplicaCost.NOTHING),
    NeighbourLost: (JobCost.HAND_BACK, ReplicaCost.NOTHING),
    NeedsLargerReplica: (JobCost.DEFER, ReplicaCost.NOTHING),
    LostBesideOthers: (JobCost.DEFER, ReplicaCost.NOTHING),
    StoreUnavailable: (JobCost.DEFER, ReplicaCost.SELF_TEST),
    HostExhausted: (JobCost.DEFER, ReplicaCost.SELF_TEST),
    Overdue: (JobCost.DEFER, ReplicaCost.SELF_TEST),
    StoreBroken: (JobCost.RETRY, ReplicaCost.SELF_TEST),
    DatabaseBroken: (JobCost.RETRY, ReplicaCost.SELF_TEST),
    RanksStuck: (JobCost.RETRY, ReplicaCost.EXIT),
    DamagedClip: (JobCost.RETRY, ReplicaCost.STRIKE),
    InvalidClip: (JobCost.FAIL, ReplicaCost.STRIKE),
    InvalidRequest: (JobCost.FAIL, ReplicaCost.NOTHING),
    GuardrailBlocked: (JobCost.FAIL, ReplicaCost.NOTHING),
    OutOfMemory: (JobCost.FAIL, ReplicaCost.NOTHING),
    # This covers a rank that dies, raises or hangs, a guardrail with no verdict, and any bug.
    Exception: (JobCost.RETRY, ReplicaCost.STRIKE),
}
"""The costs of each kind of error. An error follows the row of its nearest class."""

_DISK_FULL = "The disk for temporary files is full"
_NO_DESCRIPTORS = "The worker has run out of file descriptors"
_EXHAUSTED = {
    errno.ENOSPC: _DISK_FULL,
    errno.EDQUOT: _DISK_FULL,
    errno.EMFILE: _NO_DESCRIPTORS,
    errno.ENFILE: _NO_DESCRIPTORS,
}


class FaultHandler:
    """Applies the policy. Any thread may call it."""

    def __init__(
        self,
        leases: Leases,
        health: ReplicaHealth,
        shutdown: Shutdown,
        exit: Callable[[Exception], None],
    ) -> None:
        self._leases, self._health = leases, health
        self._shutdown, self._exit = shutdown, exit

    def blame(
        self, job: RunningJob, recipe: Recipe, error: RanksLost | OutOfMemory, *, shared: bool
    ) -> Exception:
        """Return the fault to hold against a job whose ranks died or ran out of memory.

        A job is spared if it may run well alone or on a larger replica, or if the worker is
        stopping and so may have killed the ranks itself. `shared` says that it had other jobs in
        its steps.
        """
        if isinstance(error, NeighbourLost):
            return error
        out_of_memory = isinstance(error, OutOfMemory)
        if out_of_memory and job.booking:  # The jobs that it paused may have taken its room.
            return LostBesideOthers("Its team ran out of memory, so it will run on one rank")
        if out_of_memory and not shared:
            if self._leases.reserve_for_larger_replica(job, recipe):
                return NeedsLargerReplica(error.message)
            return error
        if self._shutdown.has_begun:
            return Stopping("This worker is stopping")
        if shared:
            cause = "ran out of memory" if out_of_memory else "were lost"
            return LostBesideOthers(f"Its ranks {cause} while it shared them")
        return error

    def handle(self, job: RunningJob, error: Exception) -> None:
        """End the job's attempt, and charge the job and the replica as the policy says."""
        if isinstance(error, OSError) and error.errno in _EXHAUSTED:
            error = HostExhausted(_EXHAUSTED[error.errno])
        job_cost, replica_cost = next(POLICY[kind] for kind in type(error).mro() if kind in POLICY)
        failure = failure_of(error, job.id)
        # Health comes first, so that the replica does not claim the job that it has just given up.
        if replica_cost is ReplicaCost.STRIKE:
            self._health.strike(job.id)
        elif replica_cost is ReplicaCost.SELF_TEST:
            self._health.mark_unhealthy(failure.message)
        with suppress(DatabaseBroken):  # The lease then runs out.
            if job_cost is JobCost.HAND_BACK:
                self._leases.hand_back(job, failure.message)
            elif job_cost is JobCost.DEFER:
                self._leases.defer(job, failure)
            else:
                self._leases.fail(job, failure, retry=job_cost is JobCost.RETRY)
        if replica_cost is ReplicaCost.EXIT:
            self._exit(error)


def failure_of(error: Exception, subject: str) -> Failure:
    """Return what a job's owner is told. An unexpected error's details go to the log instead."""
    if isinstance(error, ReelqError):
        return Failure(code=error.code, message=error.message)
    log.error("%s: unexpected error", subject, exc_info=error)
    message = f"The worker met an unexpected {type(error).__name__}; its log has the details"
    return Failure(code="internal_error", message=message)
