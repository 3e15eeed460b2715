"""The fault policy: what each fault costs the job that met it, and the replica.

Two faults never reach this table. An outage of the database is waited out. A worker that dies or
freezes cannot report, so upkeep retries its jobs when their leases run out, which costs an attempt.
"""

import errno
import logging
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from typing import Any

from ..jobs.errors import DatabaseBroken, StoreAway, StoreBroken
from ..media.gate import DamagedClip, InvalidClip
from ..spec.errors import GuardrailBlocked, InvalidRequest, ReelqError
from ..spec.job import Failure
from .health import Health
from .leases import Leases
from .ranks.group import OutOfMemory, RanksLost, RanksStuck
from .running_job import Lease

log = logging.getLogger(__name__)


class JobCost(Enum):
    HAND_BACK = auto()
    """The job is queued again at once, for free."""
    DEFER = auto()
    """The job is queued again after a backoff, for free. Too many of these fail it."""
    RETRY = auto()
    """The job is queued again after a backoff, and has used one of its attempts."""
    FAIL = auto()
    """The job fails now, since another attempt would end in the same way."""


class ReplicaCost(Enum):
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
    NeedsLargerReplica: (JobCost.DEFER, ReplicaCost.NOTHING),
    LostBesideOthers: (JobCost.DEFER, ReplicaCost.NOTHING),
    StoreAway: (JobCost.DEFER, ReplicaCost.SELF_TEST),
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
"""An error follows the row of its nearest class."""

_EXHAUSTED = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "The disk for temporary files is full"),
    **dict.fromkeys((errno.EMFILE, errno.ENFILE), "The worker has run out of file descriptors"),
}


class FaultHandler:
    """Applies the policy. Any thread may call it."""

    def __init__(self, leases: Leases, health: Health, exit: Callable[[Exception], None]) -> None:
        self._leases, self._health, self._exit = leases, health, exit

    def handle(
        self, lease: Lease, error: Exception, provenance: dict[str, Any] | None = None
    ) -> None:
        if isinstance(error, OSError) and error.errno in _EXHAUSTED:
            error = HostExhausted(_EXHAUSTED[error.errno])
        job_cost, replica_cost = next(POLICY[kind] for kind in type(error).mro() if kind in POLICY)
        failure = failure_of(error, lease.job.id)
        # Health comes first, so that the replica does not claim the job that it has just given up.
        if replica_cost is ReplicaCost.STRIKE:
            self._health.strike(lease.job.id)
        elif replica_cost is ReplicaCost.SELF_TEST:
            self._health.doubt(failure.message)
        with suppress(DatabaseBroken):  # The lease then runs out.
            if job_cost is JobCost.HAND_BACK:
                self._leases.hand_back(lease, failure.message)
            elif job_cost is JobCost.DEFER:
                self._leases.defer(lease, failure)
            else:
                self._leases.fail(lease, failure, provenance, retry=job_cost is JobCost.RETRY)
        if replica_cost is ReplicaCost.EXIT:
            self._exit(error)


def failure_of(error: Exception, subject: str) -> Failure:
    """What a job's owner is told. The details of an unexpected error go to the operator's log."""
    if isinstance(error, ReelqError):
        return Failure(code=error.code, message=error.message)
    log.error("%s: unexpected error", subject, exc_info=error)
    message = f"The worker met an unexpected {type(error).__name__}; its log has the details"
    return Failure(code="internal_error", message=message)
