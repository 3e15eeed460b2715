"""Runs a replica's jobs on its ranks, and closes each one that is decoded or meets a fault."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .billing import Billing
from .faults import FaultHandler, LostBesideOthers, Stopping
from .ranks.group import RankGroup
from .ranks.processes import NeighbourLost, OutOfMemory, RanksLost
from .recovery import Recovery
from .revocable import Revoked
from .running_job import RunningJob
from .shutdown import Shutdown
from .stages.finish import Finisher
from .stages.generate import Stepper, step_together
from .stages.prepare import LEAD_SECONDS, Preparer
from .stages.saves import Saves, SaveTarget

log = logging.getLogger(__name__)


class JobRunner:
    """The jobs that are open on the ranks. Only the replica's loop calls these methods."""

    def __init__(
        self,
        group: RankGroup,
        preparer: Preparer,
        save_target: SaveTarget,
        finisher: Finisher,
        faults: FaultHandler,
        billing: Billing,
        recovery: Recovery,
        shutdown: Shutdown,
    ) -> None:
        self.steppers: dict[str, Stepper] = {}
        """The stepper of each open job by its key, in the order in which they began."""
        self._group, self._preparer, self._finisher = group, preparer, finisher
        self._save_target = save_target
        self._faults, self._billing = faults, billing
        self._recovery, self._shutdown = recovery, shutdown

    @property
    def active(self) -> list[Stepper]:
        """The steppers of the jobs that have the same priority as the one that began last."""
        steppers = list(self.steppers.values())
        return [stepper for stepper in steppers if stepper.priority == steppers[-1].priority]

    @property
    def paused(self) -> list[Stepper]:
        active = self.active
        return [stepper for stepper in self.steppers.values() if stepper not in active]

    def begin(self, job: RunningJob) -> None:
        """Prepare a job that was just claimed, and begin its first chunk."""
        with self._working_on(job):
            reader = self._preparer.prepare(job)
            try:
                saves = Saves(self._save_target, self._group, job, reader.recipe)
            except BaseException:
                reader.close()
                raise
            stepper = Stepper(job, reader, self._group, saves)
            self.steppers[job.key] = stepper
            self._group.gather(job.key)
            with self._assigning_blame(stepper):
                stepper.begin_chunk()

    def step(self) -> None:
        """Take one step of the active jobs, and have inputs read ahead as each nears its end.

        A fault ends the first job. The others end with it if it has killed the ranks.
        """
        active = self.active
        with self._working_on(active[0].job), self._assigning_blame(active[0]):
            step_together(self._group, active)
            for stepper in active:
                if not stepper.has_asked_to_read_ahead and stepper.seconds_left <= LEAD_SECONDS:
                    stepper.has_asked_to_read_ahead = True
                    self._preparer.expect_claim_after(stepper.job.claim)

    def decode(self, key: str) -> None:
        """Decode a job's chunk. After the last one, the job is left to the finisher."""
        stepper, was_last = self.steppers[key], False
        with self._working_on(stepper.job), self._assigning_blame(stepper):
            was_last = stepper.finish_chunk(self._finisher)
        if was_last:
            self._close_job(stepper.job, decoded=True)

    def abandon(self, key: str) -> None:
        """Close a job that was revoked."""
        job = self.steppers[key].job
        with self._working_on(job):
            job.raise_if_revoked()

    def hand_back(self, key: str) -> None:
        """Store a job's state, and queue the job again."""
        stepper = self.steppers[key]
        with self._working_on(stepper.job), self._assigning_blame(stepper):
            stepper.save_now()
            raise Stopping("It would not finish before this worker stops")

    def save_all(self) -> bool:
        """Begin to save every open job. Return False if that ended the first active one."""
        first = self.active[0]
        with self._working_on(first.job), self._assigning_blame(first):
            for stepper in self.steppers.values():
                stepper.save_soon()
        return first.job.key in self.steppers

    def wait_while_lent(self, seconds: float) -> None:
        """Wait for at most that long for the rank to come back, and credit the paused jobs."""
        started = time.monotonic()
        self._group.seat.wait(seconds)
        for stepper in self.steppers.values():
            self._billing.credit_pause(stepper.job, time.monotonic() - started)

    def close(self) -> None:
        """Release the threads and files of the jobs that are still open."""
        for stepper in self.steppers.values():
            stepper.close()

    @contextmanager
    def _working_on(self, job: RunningJob) -> Iterator[None]:
        """Charge the block's time to the job, and close the job if the block fails."""
        for stepper in self.steppers.values():
            stepper.job.waits_for = job
        has_failed, fault = True, None
        with job.holding_replica():
            try:
                yield
                has_failed = False
            except Revoked:
                log.info("%s: stopped after step %d, being no longer ours", job.id, job.step)
            except Exception as error:
                fault = error
                self._faults.handle(job, error)
            finally:
                for stepper in self.steppers.values():
                    stepper.job.waits_for = None
        if has_failed:
            self._close_job(job, decoded=False, fault=fault)

    @contextmanager
    def _assigning_blame(self, stepper: Stepper) -> Iterator[None]:
        """Turn a fault of the ranks into the fault that the job is held responsible for."""
        try:
            yield
        except (RanksLost, OutOfMemory) as error:
            shared = len(self.active) > 1
            raise self._faults.blame(stepper.job, stepper.recipe, error, shared=shared) from None

    def _close_job(self, job: RunningJob, *, decoded: bool, fault: Exception | None = None) -> None:
        """Free the ranks of a job, settle its charge, and credit the jobs that it paused."""
        if stepper := self.steppers.pop(job.key, None):
            stepper.close()
        with job.holding_replica():
            with suppress(RanksLost, OutOfMemory):
                self._group.drop(job.key)
            if isinstance(fault, NeighbourLost):
                self._give_up_open_jobs(fault)
            elif not (decoded or self._group.alive or self._shutdown.has_begun):
                self._give_up_open_jobs(LostBesideOthers("Its ranks were lost under another job"))
                # The job that the ranks died under pays for their restart.
                self._recovery.restart_ranks()
        charge = job.gpu_seconds if decoded else self._billing.charge_rest(job)
        self._billing.settle(job, charge)
        for other in self.steppers.values():
            if other.priority != job.record.priority:
                self._billing.credit_pause(other.job, job.busy_seconds)

    def _give_up_open_jobs(self, fault: Exception) -> None:
        while self.steppers:
            _, stepper = self.steppers.popitem()
            stepper.close()
            job = stepper.job
            self._faults.handle(job, fault)
            self._billing.settle(job, job.gpu_seconds)
