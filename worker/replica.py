"""A replica's loop. Each turn takes a snapshot, asks `schedule.py` for an action, and executes it.

The `JobRunner` does the work on the ranks, and the `Finisher` then stores each clip in a thread.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import assert_never

from ..jobs.db.database import Database
from ..jobs.errors import Broken
from ..jobs.fleet.replicas import POLL_SECONDS, ReplicaInfo
from ..jobs.queue.sharing import Vacancy
from ..jobs.settings import Settings
from ..jobs.storage.store import Store
from ..spec.job import Provenance
from . import schedule
from .billing import Billing
from .faults import FaultHandler
from .health import ReplicaHealth
from .heartbeat import Heartbeat
from .leases import Leases
from .ranks.group import RankGroup
from .ranks.processes import RanksStuck
from .recovery import Recovery
from .runner import JobRunner
from .running_job import RunningJob
from .schedule import Action, Snapshot, next_action
from .shutdown import Shutdown
from .stages.finish import Finisher
from .stages.prepare import Preparer
from .stages.saves import SaveTarget

log = logging.getLogger(__name__)

JOIN_POLL_SECONDS = 0.1
"""The wait after a `Join` that found no job, since each such query delays a step."""
_LAST_SAVE_SECONDS = 1
_LAST_CLIP_SECONDS = 2
_AV_VERSION = version("av")


class ReplicaLoop:
    """The thread that owns one group of ranks, with all the parts that work for it.

    `on_fatal` gets the error after which the worker should exit.
    """

    def __init__(
        self,
        settings: Settings,
        db: Database,
        store: Store,
        group: RankGroup,
        info: ReplicaInfo,
        scratch: Path,
        preparer: Preparer,
        on_fatal: Callable[[Exception], None],
    ) -> None:
        self.info = info
        self.ready = threading.Event()
        self._group, self._seat, self._on_fatal = group, group.seat, on_fatal
        self._shutdown = shutdown = Shutdown()
        self.leases = leases = Leases(settings, db, info)
        self.health = health = ReplicaHealth(settings, scratch)
        billing = Billing(db, settings.bulk_share)
        faults = FaultHandler(leases, health, shutdown, self._exit)
        self.heartbeat = Heartbeat(db, info, leases, faults)
        self._recovery = Recovery(db, store, group, info, scratch, health, self.heartbeat, shutdown)
        self.finisher = Finisher(
            settings, db, store, leases, billing, health, faults, scratch, group.plan.max_batch
        )
        self.runner = JobRunner(
            group,
            preparer,
            SaveTarget(settings, db, store, scratch),
            self.finisher,
            faults,
            billing,
            self._recovery,
            shutdown,
        )
        self._join_due_at = 0.0
        self._thread = threading.Thread(target=self._run, name=info.id, daemon=True)

    @property
    def holds_jobs(self) -> bool:
        return bool(self.leases.held) or not self.finisher.is_empty()

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def start(self) -> None:
        self.heartbeat.start()
        self._thread.start()

    def wake(self) -> None:
        """End an idle loop's wait, so that it tries to claim now."""
        self._seat.wake()

    def drain(self, deadline: float) -> None:
        """Claim no more, and hand back any job that would not finish by that monotonic time."""
        self._shutdown.begin(deadline)
        if self.runner.steppers:
            self.heartbeat.announce_stop()
        self.wake()

    def close(self) -> None:
        """Kill the ranks and hand back every job, except a clip that is almost stored.

        A job whose step is about to end is saved first.
        """
        self.drain(time.monotonic())
        deadline = time.monotonic() + _LAST_CLIP_SECONDS
        if self.runner.steppers and self._thread.is_alive():
            self._thread.join(_LAST_SAVE_SECONDS)
        while self._thread.is_alive() and time.monotonic() < deadline:
            self._group.kill()  # This repeats, since the ranks may be starting just now.
            self._thread.join(0.05)
        self.finisher.is_empty(within=deadline - time.monotonic())
        self.heartbeat.stop()
        self.leases.hand_back_all()
        self.finisher.is_empty(within=1)

    def take_turn(self) -> None:
        """Choose one action and execute it. With nothing to do, this waits for at most a poll."""
        if not self.runner.steppers and self._recovery.prove_store():
            self.health.check_disk()
        self._execute(next_action(self._snapshot()))

    def _run(self) -> None:
        try:
            self._group.start()
            self.heartbeat.report("idle" if self._recovery.prove_store() else "starting")
            self.ready.set()
            while self.runner.steppers or self._seat.loan or not self._shutdown.has_begun:
                self.take_turn()
            self.heartbeat.report("stopping")
        except Exception as error:
            if not self._shutdown.has_begun:
                self._exit(error)
        finally:
            self.runner.close()
            with suppress(RanksStuck):
                self._group.close()

    def _snapshot(self) -> Snapshot:
        return Snapshot(
            pools=self.info.pools,
            max_batch=self._group.plan.max_batch,
            capacity=self.info.capacity,
            active=tuple(stepper.snapshot() for stepper in self.runner.active),
            paused=tuple(stepper.snapshot() for stepper in self.runner.paused),
            pools_to_preempt=self.heartbeat.pools_to_preempt,
            loan=self._seat.loan,
            join_is_due=time.monotonic() >= self._join_due_at,
            store_is_proven=self._recovery.store_is_proven,
            trouble=self.health.trouble,
            ranks_are_alive=self._group.alive,
            finisher_has_room=self.finisher.has_room(),
            is_stopping=self._shutdown.has_begun,
            seconds_until_stop=self._shutdown.seconds_left,
        )

    def _execute(self, action: Action) -> None:
        match action:
            case schedule.ClaimNext():
                self._claim_next()
            case schedule.Preempt(pools, otherwise):
                # Another replica may have claimed the job, and booked this one's rank for it.
                if not (self._preempt(pools) or self._seat.loan):
                    self._execute(otherwise)
            case schedule.Join(vacancy, otherwise):
                if not self._join(vacancy):
                    self._execute(otherwise)
            case schedule.LendRank():
                self._seat.lend()
                self.heartbeat.report("stopping" if self._shutdown.has_begun else "busy")
            case schedule.WaitWhileLent():
                self.runner.wait_while_lent(POLL_SECONDS / 4)
            case schedule.StepActive():
                self.runner.step()
            case schedule.DecodeChunk(key):
                self.runner.decode(key)
            case schedule.Abandon(key):
                self.runner.abandon(key)
            case schedule.HandBack(key):
                self.runner.hand_back(key)
            case schedule.SaveAll(then):
                if self.runner.save_all():
                    self._execute(then)
            case schedule.WaitForStore():
                self._recovery.wait_for_store()
            case schedule.WaitForFinisher():
                if not self.finisher.has_room(within=POLL_SECONDS / 4):
                    self.heartbeat.report("busy")
            case schedule.SelfTest(trouble):
                self._recovery.self_test(trouble)
            case schedule.RestartRanks():
                self._recovery.restart_ranks()
            case _:
                assert_never(action)

    def _claim_next(self) -> None:
        job = self._claim()
        if job is None:
            self.heartbeat.report("idle")
            job = self._claim()  # A job that came before that report has woken nobody.
        if job:
            self.heartbeat.report("busy")
            self._begin(job)
        else:
            self._seat.wait(POLL_SECONDS)

    def _preempt(self, pools: Sequence[str]) -> bool:
        """Pause the active jobs for an interactive one, and return whether there was one."""
        urgent = self._claim(preempting_in=pools) if self.health.check_disk() else None
        if urgent is None:
            return False
        for stepper in self.runner.active:
            log.info("%s: paused after step %d for %s", stepper.job.id, stepper.job.step, urgent.id)
        self._begin(urgent)
        return True

    def _join(self, vacancy: Vacancy) -> bool:
        """Begin a job beside the active ones, and return whether there was one."""
        job = self._claim(vacancy=vacancy) if self.health.check_disk() else None
        if job is None:
            self._join_due_at = time.monotonic() + JOIN_POLL_SECONDS
            return False
        self._begin(job)
        return True

    def _claim(
        self, preempting_in: Sequence[str] | None = None, vacancy: Vacancy | None = None
    ) -> RunningJob | None:
        if self._shutdown.has_begun:
            return None
        try:
            with self._seat.turn_to_claim() as may_claim:
                if not may_claim:
                    return None
                job = self.leases.claim(initial_provenance(self._group), preempting_in, vacancy)
                if job and job.claim.team:
                    job.booking = self._seat.book(job.key, job.claim.team)
        except Broken as error:
            self.health.mark_unhealthy(error.message)
            return None
        if job:
            self._join_due_at = 0
            self.heartbeat.wake()
        return job

    def _begin(self, job: RunningJob) -> None:
        log.info("%s: attempt %d on replica %s", job.id, job.record.attempts_used, self.info.id)
        self.runner.begin(job)

    def _exit(self, error: Exception) -> None:
        self.drain(time.monotonic())
        self._on_fatal(error)


def initial_provenance(group: RankGroup) -> Provenance:
    """Return the provenance with which every job on these ranks starts.

    `request` and `approximations` stay empty. The API fills them in from the stored recipe.
    """
    plan = group.plan
    return Provenance(
        request={},
        approximations=[],
        model=plan.card.name,
        revision=plan.card.revision,
        base_model=plan.card.base,
        quantization="fp8" if plan.card.architecture.fp8 else None,
        layout=plan.layout.label,
        gpus=plan.layout.gpus,
        device=group.ready.device_name,
        dtype=plan.dtype,
        checks=[],
        versions=group.ready.versions | {"av": _AV_VERSION},
    )
