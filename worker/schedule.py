"""Chooses a replica's next action from a snapshot of its state, with no I/O and no clock.

Up to `--max-batch` jobs of one priority are active, and share their steps. Preemption opens jobs
of a higher priority, and the bulk ones are paused until those have ended. On an elastic node,
they also pause while their rank is lent to another replica's wide job.
"""

import math
from dataclasses import dataclass

from ..jobs.db.tables import JobRecord
from ..jobs.queue import transitions
from ..jobs.queue.sharing import Vacancy, vacancy_beside
from ..spec.card import Capacity
from .ranks.bookings import Loan


@dataclass(frozen=True)
class JobSnapshot:
    """The state of a job that is open on the ranks."""

    key: str
    record: JobRecord
    steps_left: int
    step_seconds: float = 0
    """How long its last step took, or 0 before the first."""
    owed_seconds: float = 0
    """How long it may run before it is paused again."""
    chunk_is_denoised: bool = False
    is_revoked: bool = False


@dataclass(frozen=True)
class Snapshot:
    """All that the choice depends on. The defaults describe a healthy replica with no job."""

    pools: tuple[str, ...]
    """The replica's pools, with the preferred one first."""
    max_batch: int = 1
    capacity: Capacity | None = None
    active: tuple[JobSnapshot, ...] = ()
    paused: tuple[JobSnapshot, ...] = ()
    pools_to_preempt: frozenset[str] = frozenset()
    """The pools in which an interactive job waits for a bulk job to pause."""
    loan: Loan | None = None
    """Whether another replica's wide job wants the rank, or has it."""
    join_is_due: bool = True
    """False for a short while after a `Join` that found no job."""
    store_is_proven: bool = True
    """Whether the replica has seen that it uses the same store as the API."""
    trouble: str | None = None
    """Why the replica must pass a self-test before it claims again."""
    ranks_are_alive: bool = True
    finisher_has_room: bool = True
    is_stopping: bool = False
    seconds_until_stop: float = math.inf


@dataclass(frozen=True)
class ClaimNext:
    """Claim the next job and begin it, or wait for one."""


@dataclass(frozen=True)
class Preempt:
    """Claim an interactive job of these pools, and pause the active jobs for it."""

    pools: tuple[str, ...]
    otherwise: "Action"
    """What to do if there is no such job."""


@dataclass(frozen=True)
class Join:
    """Claim a job that fills the vacancy, to share the steps of the active jobs."""

    vacancy: Vacancy
    otherwise: "Action"
    """What to do if there is no such job."""


@dataclass(frozen=True)
class LendRank:
    """Pause any jobs, and let the wide job that wants the rank have it."""


@dataclass(frozen=True)
class WaitWhileLent:
    """Wait until the wide job gives the rank back."""


@dataclass(frozen=True)
class StepActive:
    """Take one step of all the active jobs together."""


@dataclass(frozen=True)
class DecodeChunk:
    """Decode a job's denoised chunk, and then begin its next chunk or let it be finished."""

    key: str


@dataclass(frozen=True)
class Abandon:
    """Free the ranks of a job that was revoked."""

    key: str


@dataclass(frozen=True)
class HandBack:
    """Save a job that would not finish before the worker stops, and queue it again."""

    key: str


@dataclass(frozen=True)
class SaveAll:
    """Begin to save every open job, and go on with another action."""

    then: "Action"


@dataclass(frozen=True)
class WaitForStore:
    """Wait for the API's mark to appear in the store."""


@dataclass(frozen=True)
class WaitForFinisher:
    """Wait until fewer jobs are being encoded and uploaded."""


@dataclass(frozen=True)
class SelfTest:
    """Back off, and then try to make and store a small clip."""

    trouble: str


@dataclass(frozen=True)
class RestartRanks:
    """Start fresh ranks in place of those that have died."""


Action = (
    ClaimNext
    | Preempt
    | Join
    | LendRank
    | WaitWhileLent
    | StepActive
    | DecodeChunk
    | Abandon
    | HandBack
    | SaveAll
    | WaitForStore
    | WaitForFinisher
    | SelfTest
    | RestartRanks
)


def next_action(state: Snapshot) -> Action:
    """Return what the replica should do in its next turn."""
    if state.loan == "wanted" and all(map(_may_be_paused, state.active)):
        return LendRank()
    if state.active:
        return _action_when_busy(state)
    if state.loan:
        return WaitWhileLent()
    if not state.store_is_proven:
        return WaitForStore()
    if state.trouble:
        return SelfTest(state.trouble)
    if not state.ranks_are_alive:
        return RestartRanks()
    if not state.finisher_has_room:
        return WaitForFinisher()
    return ClaimNext()


def _action_when_busy(state: Snapshot) -> Action:
    """Prefer to preempt, then to let a job join, and then to advance the active jobs."""
    action = _advance(state)
    if state.seconds_until_stop < math.inf:
        # Even a job that should finish in time is saved, since that is only an estimate.
        return SaveAll(then=action)
    if state.is_stopping or state.trouble or state.loan or not state.finisher_has_room:
        return action
    if vacancy := _vacancy(state):
        action = Join(vacancy, otherwise=action)
    if pools := _pools_to_preempt(state):
        action = Preempt(pools, otherwise=action)
    return action


def _advance(state: Snapshot) -> Action:
    """Deal with the first active job that cannot take a step, or else step them all."""
    for job in state.active:
        if job.steps_left and job.steps_left * job.step_seconds > state.seconds_until_stop:
            return HandBack(job.key)
        if job.is_revoked:
            return Abandon(job.key)
        if job.chunk_is_denoised and state.loan != "lent":
            return DecodeChunk(job.key)
    return WaitWhileLent() if state.loan == "lent" else StepActive()


def _vacancy(state: Snapshot) -> Vacancy | None:
    """Return what a job must be like to join the active ones, or None if none may join now."""
    if len(state.active) >= state.max_batch or not state.join_is_due:
        return None
    if any(job.chunk_is_denoised for job in state.active):
        return None
    # Paused jobs would starve if others could join for ever, so that ends with the first step.
    if state.paused and any(job.step_seconds for job in state.active):
        return None
    active = [job.record for job in state.active]
    paused = [job.record for job in state.paused]
    return vacancy_beside(active, paused, state.capacity)


def _pools_to_preempt(state: Snapshot) -> tuple[str, ...]:
    """Return the pools whose interactive jobs may pause the active ones.

    With `--pool a --pool b`, a job of b never preempts one of a.
    """
    if not state.pools_to_preempt or not all(map(_may_be_paused, state.active)):
        return ()
    position = state.pools.index(state.active[0].record.pool)
    return tuple(pool for pool in state.pools[: position + 1] if pool in state.pools_to_preempt)


def _may_be_paused(job: JobSnapshot) -> bool:
    if not transitions.may_be_paused(job.record):
        return False
    return job.steps_left > 0 and job.owed_seconds <= job.step_seconds
