"""One group of ranks and the loop that owns it: keep them fit, claim, generate."""

import logging
import threading
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ..jobs.db.database import Database
from ..jobs.errors import Unavailable
from ..jobs.fleet.replicas import POLL_SECONDS, ReplicaInfo
from ..jobs.settings import Settings
from ..jobs.storage import marker
from ..jobs.storage.store import Store
from ..spec.errors import CannotServe, ReelqError
from ..spec.plan import GroupPlan
from ..spec.request import JobRequest
from ..spec.resolve import resolve
from .attempt import Attempt
from .health import Health, failure_of
from .leases import Leases
from .ranks.group import RankGroup
from .ranks.messages import Ready
from .stages import clips
from .stages.finish import Finisher
from .stages.generate import Generator

log = logging.getLogger(__name__)

_SELF_TEST = JobRequest(prompt="A self-test", size="64x64", num_frames=5, num_inference_steps=2)
_LEAST_STALL_SECONDS = 15
_LAST_CLIP_SECONDS = 2


class Replica:
    """`on_fatal` is told why, if the ranks never start or the store turns out to be another."""

    def __init__(
        self,
        settings: Settings,
        db: Database,
        store: Store,
        plan: GroupPlan,
        info: ReplicaInfo,
        scratch: Path,
        on_fatal: Callable[[Exception], None],
    ) -> None:
        self.info = info
        self.ready = threading.Event()
        self._db, self._store, self._scratch, self._on_fatal = db, store, scratch, on_fatal
        self._group = RankGroup(plan, max(2 * settings.lease_seconds, _LEAST_STALL_SECONDS))
        self._leases = Leases(settings, db, info)
        self._health = Health(settings, scratch)
        self._finisher = Finisher(store, self._leases, self._health, scratch)
        self._generator = Generator(
            settings, db, store, self._group, self._leases, self._finisher, self._health
        )
        self._store_proven = False
        self._woken, self._stopping = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name=info.id, daemon=True)

    @property
    def holds_jobs(self) -> bool:
        return bool(self._leases.attempts) or not self._finisher.is_empty()

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def start(self) -> None:
        self._leases.start()
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def drain(self, deadline: float) -> None:
        """Claim no more, and hand back a job that would not finish by that monotonic time."""
        self._generator.deadline = deadline
        self._stopping.set()
        self.wake()

    def close(self) -> None:
        """Kill the ranks and hand back every job, but for a clip that is all but stored."""
        self.drain(time.monotonic())
        deadline = time.monotonic() + _LAST_CLIP_SECONDS
        while self._thread.is_alive() and time.monotonic() < deadline:
            self._group.kill()  # Again and again, since they may be starting just now.
            self._thread.join(0.05)
        self._finisher.is_empty(within=deadline - time.monotonic())
        self._leases.close()
        self._finisher.is_empty(within=1)

    def _run(self) -> None:
        try:
            self._start_ranks()
            self._prove_store()
            self._leases.report("idle" if self._store_proven else "starting")
            self.ready.set()
            while not self._stopping.is_set():
                self._take_turn()
            self._leases.report("stopping")
        except Exception as error:
            if not self._stopping.is_set():
                self._on_fatal(error)
        finally:
            self._group.close()

    def _take_turn(self) -> None:
        if not self._prove_store():
            self._leases.report("starting", "It has yet to find the API's mark in the store")
            self._stopping.wait(POLL_SECONDS / 4)
        elif trouble := self._health.trouble():
            self._recover(trouble)
        elif not self._group.alive:
            self._restart_ranks()
        elif not self._finisher.has_room(within=POLL_SECONDS / 4):
            self._leases.report("busy")
        elif attempt := self._claim():
            self._leases.report("busy")
            self._generator.run(attempt)
        else:
            self._woken.wait(POLL_SECONDS)
            self._woken.clear()

    def _claim(self) -> Attempt | None:
        if self._stopping.is_set():
            return None
        if attempt := self._leases.claim(self._generator.provenance):
            return attempt
        self._leases.report("idle")
        # A job that came before that report has woken nobody.
        return self._leases.claim(self._generator.provenance)

    def _prove_store(self) -> bool:
        if not self._store_proven:
            try:
                self._store_proven = marker.shares_store(self._db, self._store)
            except Unavailable:
                return False
        return self._store_proven

    def _start_ranks(self) -> None:
        self._generator.provenance = _provenance(self._group.plan, self._group.start())

    def _restart_ranks(self) -> None:
        log.warning("Replica %s has lost a rank, and restarts them all", self.info.id)
        self._leases.report("starting")
        try:
            self._start_ranks()
        except CannotServe as error:
            self._health.doubt(error.message)

    def _recover(self, trouble: str) -> None:
        log.warning(
            "Replica %s claims nothing until it passes a self-test. %s", self.info.id, trouble
        )
        self._leases.report("unwell", trouble)
        if self._stopping.wait(self._health.rest_seconds()) or self._health.disk_shortage():
            return
        try:
            self._self_test()
        except Exception as error:
            cause = (
                str(error)
                if isinstance(error, ReelqError | OSError)
                else failure_of(error, "Self-test").message
            )
            self._health.doubt(f"Its self-test failed: {cause}")
        else:
            log.info("Replica %s has passed its self-test", self.info.id)
            self._health.passed_self_test()

    def _self_test(self) -> None:
        """A small clip through the ranks, the encoder and the gate, and a write to the store."""
        marker.prove_writable(self._db, self._store)
        if not self._group.alive:
            self._start_ranks()
        recipe, key = resolve(_SELF_TEST, self._group.plan.card), "self-test"
        path = self._scratch / f"{self.info.id}.mp4"
        try:
            self._group.begin(key, recipe)
            while (stepped := self._group.step(key)).step < stepped.steps:
                pass
            clips.write(recipe, path, list(self._group.decode(key)))
            clips.check(recipe, path)
        finally:
            path.unlink(missing_ok=True)


def _provenance(plan: GroupPlan, ranks: Ready) -> dict[str, Any]:
    return {
        "model": plan.card.name,
        "revision": plan.card.revision,
        "layout": plan.layout.label,
        "gpus": plan.layout.gpus,
        "device": ranks.device_name,
        "dtype": plan.dtype,
        "checks": [],
        "versions": ranks.versions | {"av": version("av")},
    }
