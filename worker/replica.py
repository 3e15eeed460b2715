"""One group of ranks, and the loop that owns it.

Each turn of the loop does one thing: it advances the running jobs, looks after the ranks, or
claims. Up to `--max-batch` jobs of one priority run together. Preemption opens jobs of a higher
priority after the bulk ones, which wait until those have ended.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..jobs.db.database import Database
from ..jobs.errors import Broken, Unavailable
from ..jobs.fleet.replicas import POLL_SECONDS, ReplicaInfo
from ..jobs.queue.sharing import Vacancy, vacancy_beside
from ..jobs.settings import Settings
from ..jobs.storage import marker
from ..jobs.storage.store import Store
from ..spec.errors import CannotServe, ReelqError
from ..spec.recipe import Recipe
from .faults import FaultHandler, LostBesideOthers, NeedsLargerReplica, Stopping, failure_of
from .health import Health
from .heartbeat import Heartbeat
from .leases import Leases
from .ranks.group import OutOfMemory, RankGroup, RanksLost, RanksStuck
from .recovery import self_test
from .revocable import Revoked
from .running_job import Attempt, Lease
from .stages.finish import Finisher
from .stages.generate import OpenJob, step_together
from .stages.prepare import LEAD_SECONDS, Preparer
from .stages.saves import Saves

log = logging.getLogger(__name__)

_LAST_SAVE_SECONDS = 1
_LAST_CLIP_SECONDS = 2
# Looking for a job to share steps with delays a step, so a vain look is not repeated for this long.
_JOIN_SECONDS = 0.1
_AV_VERSION = version("av")


class Replica:
    """`on_fatal` gets the error after which the worker should exit."""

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
        self._db, self._store, self._group, self._scratch = db, store, group, scratch
        self._on_fatal = on_fatal
        self._leases = Leases(settings, db, info)
        self._health = Health(settings, scratch)
        self._faults = FaultHandler(self._leases, self._health, self._exit)
        self.heartbeat = Heartbeat(db, info, self._leases, self._faults)
        self._preparer = preparer
        self._saves_of = partial(Saves, settings, db, store, group, scratch)
        helpers = self._leases, self._health, self._faults
        self.finisher = Finisher(settings, store, *helpers, scratch, group.plan.max_batch)
        self._owed_for_pause = settings.bulk_share / (1 - settings.bulk_share)
        self._open: list[OpenJob] = []
        self._joinable_at = 0.0
        self._store_proven = False
        self._stop_at = math.inf
        self._woken, self._stopping = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name=info.id, daemon=True)

    @property
    def holds_jobs(self) -> bool:
        return bool(self._leases.held) or not self.finisher.is_empty()

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    @property
    def _batch(self) -> list[OpenJob]:
        """The open jobs that are not paused."""
        return [job for job in self._open if job.priority == self._open[-1].priority]

    def start(self) -> None:
        self.heartbeat.start()
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def drain(self, deadline: float) -> None:
        """Claim no more, and hand back a job that would not finish by that monotonic time."""
        self._stop_at = deadline
        self._stopping.set()
        if self._open:
            self.heartbeat.announce_stop()
        self.wake()

    def close(self) -> None:
        """Kill the ranks and hand back every job, except a clip that is almost stored.

        A job whose step is about to end is saved first.
        """
        self.drain(time.monotonic())
        deadline = time.monotonic() + _LAST_CLIP_SECONDS
        if self._open and self._thread.is_alive():
            self._thread.join(_LAST_SAVE_SECONDS)
        while self._thread.is_alive() and time.monotonic() < deadline:
            self._group.kill()  # This repeats, since the ranks may be starting just now.
            self._thread.join(0.05)
        self.finisher.is_empty(within=deadline - time.monotonic())
        self.heartbeat.stop()
        self._leases.hand_back_all()
        self.finisher.is_empty(within=1)

    def _run(self) -> None:
        try:
            self._group.start()
            self.heartbeat.report("idle" if self._prove_store() else "starting")
            self.ready.set()
            while self._open or not self._stopping.is_set():
                self.take_turn()
            self.heartbeat.report("stopping")
        except Exception as error:
            if not self._stopping.is_set():
                self._exit(error)
        finally:
            for job in self._open:
                job.close()
            with suppress(RanksStuck):
                self._group.close()

    def take_turn(self) -> None:
        """One turn of the loop. It waits for at most a poll if there is nothing to do."""
        if batch := self._batch:
            if lease := self._claim_to_preempt(batch) or self._claim_to_join(batch):
                self._begin(lease)
            elif all(map(self._bring_to_next_step, batch)):
                self._step(batch)
        elif not self._prove_store():
            self.heartbeat.report("starting", "It has yet to find the API's mark in the store")
            self._stopping.wait(POLL_SECONDS / 4)
        elif trouble := self._health.trouble():
            self._recover(trouble)
        elif not self._group.alive:
            self._restart_ranks()
        elif not self.finisher.has_room(within=POLL_SECONDS / 4):
            self.heartbeat.report("busy")
        elif lease := self._claim_or_go_idle():
            self.heartbeat.report("busy")
            self._begin(lease)
        else:
            self._woken.wait(POLL_SECONDS)
            self._woken.clear()

    def _claim_or_go_idle(self) -> Lease | None:
        if lease := self._claim():
            return lease
        self.heartbeat.report("idle")
        return self._claim()  # A job that came before that report has woken nobody.

    def _claim_to_preempt(self, batch: list[OpenJob]) -> Lease | None:
        """A job to pause these for. With `--pool a --pool b`, b never preempts a job of a."""
        wanted, ours = self.heartbeat.pools_to_preempt, self.info.pools
        if not (wanted and all(job.may_be_paused for job in batch)):
            return None
        pools = [pool for pool in ours[: ours.index(batch[0].lease.job.pool) + 1] if pool in wanted]
        if not pools or not self._can_take_more():
            return None
        if urgent := self._claim(pools):
            for lease in (job.lease for job in batch):
                log.info("%s: paused after step %d for %s", lease.job.id, lease.step, urgent.job.id)
        return urgent

    def _claim_to_join(self, batch: list[OpenJob]) -> Lease | None:
        """A job to share steps with. Paused jobs would starve if others could join for ever."""
        paused = [job.lease.job for job in self._open if job not in batch]
        if len(batch) >= self._group.plan.max_batch or time.monotonic() < self._joinable_at:
            return None
        if any(job.chunk_is_denoised or (paused and job.lease.step_seconds) for job in batch):
            return None
        vacancy = vacancy_beside([job.lease.job for job in batch], paused, self.info.capacity)
        lease = self._claim(vacancy=vacancy) if vacancy and self._can_take_more() else None
        if not lease:
            self._joinable_at = time.monotonic() + _JOIN_SECONDS
        return lease

    def _can_take_more(self) -> bool:
        return self.finisher.has_room() and not self._health.trouble()

    def _claim(
        self, preempting_in: list[str] | None = None, vacancy: Vacancy | None = None
    ) -> Lease | None:
        if self._stopping.is_set():
            return None
        try:
            if lease := self._leases.claim(_provenance(self._group), preempting_in, vacancy):
                self._joinable_at = 0
                self.heartbeat.wake()
            return lease
        except Broken as error:
            self._health.doubt(error.message)
            return None

    def _begin(self, lease: Lease) -> None:
        log.info("%s: attempt %d on replica %s", lease.job.id, lease.job.attempts, self.info.id)
        attempt = Attempt(lease)
        with self._working_on(attempt):
            reader = self._preparer.prepare(attempt)
            with self._placing_blame(lease, reader.recipe):
                try:
                    saves = self._saves_of(attempt, reader.recipe)
                except BaseException:
                    reader.close()
                    raise
                self._open.append(job := OpenJob(attempt, reader, self._group, saves))
                job.begin_chunk()

    def _bring_to_next_step(self, job: OpenJob) -> bool:
        """Returns True if the job can step. Otherwise it has ended, or has decoded a chunk."""
        decoded = False
        with self._working_on(job.attempt), self._placing_blame(job.lease, job.recipe):
            if self._stop_at < math.inf:
                self._prepare_to_stop(job)
            job.lease.require_held()
            if not job.chunk_is_denoised:
                return True
            decoded = job.finish_chunk(self.finisher)
        if decoded:
            self._close(job.attempt, decoded=True)
        return False

    def _step(self, batch: list[OpenJob]) -> None:
        """A fault ends the first job here. The others end with it if it has killed the ranks."""
        first = batch[0]
        with self._working_on(first.attempt), self._placing_blame(first.lease, first.recipe):
            step_together(self._group, batch)
            for job in batch:
                if not job.end_is_expected and job.seconds_left <= LEAD_SECONDS:
                    job.end_is_expected = True
                    self._preparer.expect_claim_after(job.lease.claim)

    def _prepare_to_stop(self, job: OpenJob) -> None:
        """Even a job that should finish in time is saved, since that is only an estimate."""
        for each in self._open:
            each.save_soon()
        ends_at = time.monotonic() + job.seconds_left
        if job.steps_left and ends_at > self._stop_at:
            job.save_now()
            raise Stopping("It would not finish before this worker stops")

    @contextmanager
    def _working_on(self, attempt: Attempt) -> Iterator[None]:
        """Charge the block's time to the attempt, and close the attempt if the block fails."""
        lease = attempt.lease
        for job in self._open:
            job.lease.waits_for = lease
        with lease.holding_replica():
            try:
                yield
                return
            except Revoked:
                log.info(
                    "%s: stopped after step %d, being no longer ours", lease.job.id, lease.step
                )
            except Exception as error:
                killed_by_us = self._stopping.is_set() and isinstance(error, RanksLost)
                fault = Stopping("This worker is stopping") if killed_by_us else error
                self._faults.handle(lease, fault, attempt.provenance)
            finally:
                for job in self._open:
                    job.lease.waits_for = None
        self._close(attempt, decoded=False)

    @contextmanager
    def _placing_blame(self, lease: Lease, recipe: Recipe) -> Iterator[None]:
        """Spare a job that may run well if it is alone, or on a larger replica."""
        try:
            yield
        except (RanksLost, OutOfMemory) as error:
            if len(self._batch) > 1:
                cause = "ran out of memory" if isinstance(error, OutOfMemory) else "were lost"
                raise LostBesideOthers(f"Its ranks {cause} while it shared them") from error
            if isinstance(error, OutOfMemory) and self._preparer.reserve_for_larger(lease, recipe):
                raise NeedsLargerReplica(error.message) from None
            raise

    def _close(self, attempt: Attempt, *, decoded: bool) -> None:
        """Free the ranks of an attempt, settle its charge, and credit the jobs that it paused."""
        lease = attempt.lease
        for job in [each for each in self._open if each.lease is lease]:
            self._open.remove(job)
            job.close()
        with lease.holding_replica():
            with suppress(RanksLost, OutOfMemory):
                self._group.drop(attempt.key)
            if not (decoded or self._group.alive or self._stopping.is_set()):
                self._give_up_other_jobs()
                self._restart_ranks()  # The job that the ranks died under pays for their restart.
        self._leases.settle(
            lease, lease.gpu_seconds if decoded else self._leases.charge_rest(lease)
        )
        for paused in (job for job in self._open if job.priority != lease.job.priority):
            paused.attempt.timings["paused"] += lease.busy_seconds
            paused.owed_seconds += lease.busy_seconds * self._owed_for_pause

    def _give_up_other_jobs(self) -> None:
        while self._open:
            job = self._open.pop()
            job.close()
            lease = job.lease
            self._faults.handle(lease, LostBesideOthers("Its ranks were lost under another job"))
            self._leases.settle(lease, lease.gpu_seconds)

    def _prove_store(self) -> bool:
        if not self._store_proven:
            with suppress(Unavailable, Broken):
                self._store_proven = marker.shares_store(self._db, self._store)
        return self._store_proven

    def _restart_ranks(self) -> None:
        log.warning("Replica %s has lost a rank, and restarts them all", self.info.id)
        self.heartbeat.report("starting")
        try:
            self._group.start()
        except CannotServe as error:
            self._health.doubt(error.message)

    def _recover(self, trouble: str) -> None:
        name = self.info.id
        log.warning("Replica %s claims nothing until it passes a self-test. %s", name, trouble)
        self.heartbeat.report("unwell", trouble)
        if self._stopping.wait(self._health.rest_seconds()) or self._health.disk_shortage():
            return
        try:
            if not self._group.alive:
                self._group.start()
            self_test(self._db, self._store, self._group, self.info, self._scratch)
        except RanksStuck:
            raise
        except Exception as error:
            expected = isinstance(error, ReelqError | OSError)
            cause = str(error) if expected else failure_of(error, "Self-test").message
            self._health.doubt(f"Its self-test failed: {cause}")
        else:
            log.info("Replica %s has passed its self-test", name)
            self._health.passed_self_test()

    def _exit(self, error: Exception) -> None:
        self.drain(time.monotonic())
        self._on_fatal(error)


def _provenance(group: RankGroup) -> dict[str, Any]:
    plan, ranks = group.plan, group.ready
    return {
        "model": plan.card.name,
        "revision": plan.card.revision,
        "base_model": plan.card.base,
        "quantization": "fp8" if plan.card.architecture.fp8 else None,
        "layout": plan.layout.label,
        "gpus": plan.layout.gpus,
        "device": ranks.device_name,
        "dtype": plan.dtype,
        "checks": [],
        "versions": ranks.versions | {"av": _AV_VERSION},
    }
