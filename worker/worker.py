"""A worker process: one Celery worker for its wake-ups, and a loop for each of its replicas."""

import logging
import math
import re
import secrets
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..jobs.db.database import Database
from ..jobs.errors import DatabaseBroken, DatabaseUnavailable
from ..jobs.fleet import pools, replicas, wakeups
from ..jobs.fleet.replicas import NAME_HELD_SECONDS, POLL_SECONDS, NameTaken, ReplicaInfo
from ..jobs.outages import every
from ..jobs.queue import scheduling, transitions
from ..jobs.settings import Settings
from ..jobs.stats.ledger import UPTIME_SECONDS, Meter
from ..jobs.storage.store import Store
from ..media.inputs import SPARE
from ..spec.binding import binding_of, describe_binding
from ..spec.errors import CannotServe
from .placement import Placement
from .ranks.group import RankGroup
from .ranks.node import Node
from .replica import ReplicaLoop
from .stages.limits import base_timeout
from .stages.prepare import Preparer

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.02
_BROKER_TIMEOUT_SECONDS = 2
# A database that hangs must not keep a stopped worker alive. Its leases expire by themselves.
_CLOSE_SECONDS = 4.5


def new_worker_name() -> str:
    """Return the host's name with a random suffix."""
    host = re.sub(r"[^\w.-]", "-", socket.gethostname())
    return f"{host}-{secrets.token_hex(3)}"


class WorkerProcess:
    """The replicas of one process. If it cannot go on, its waiting methods raise the cause."""

    def __init__(
        self,
        settings: Settings,
        db: Database,
        store: Store,
        placement: Placement,
        pool_names: Sequence[str],
        name: str,
        scratch: Path,
    ) -> None:
        self.name = name
        self._settings, self._db, self._card = settings, db, placement.card
        self._fatal: Exception | None = None
        self._ended = threading.Event()
        self._consuming = threading.Event()
        self._process = secrets.token_hex(8)
        self._held_jobs_at, self._is_stopping = 0.0, False
        self._preparer = Preparer(settings, db, store, scratch, placement.replicas[0].max_batch)
        if placement.card.architecture.causal:  # Its whole job takes only a few seconds.
            SPARE.keep_ready()
        self._replicas = []
        elastic_node = Node(placement.replicas[0], len(placement.replicas))
        for index, plan in enumerate(placement.replicas):
            info = ReplicaInfo(
                id=f"{name}.{index}",
                worker=name,
                pools=tuple(dict.fromkeys(pool_names)),
                binding=binding_of(plan.card),
                layout=plan.layout.label,
                gpus=plan.layout.gpus,
                lease_seconds=settings.lease_seconds,
                capacity=plan.capacity,
                process=self._process,
                elastic_ranks=plan.elastic_ranks,
            )
            if plan.elastic_ranks:
                group = RankGroup(plan, base_timeout(settings), elastic_node, index)
            else:
                group = RankGroup(plan, base_timeout(settings))
            self._replicas.append(
                ReplicaLoop(settings, db, store, group, info, scratch, self._preparer, self._die)
            )
        self._meter = Meter(db, [replica.info for replica in self._replicas])

    @property
    def running(self) -> bool:
        """Whether any loop runs. One that is stuck in a download or a hung database outlasts
        `close`."""
        return any(replica.running for replica in self._replicas)

    @property
    def readiness(self) -> str:
        """The answer to a probe: `ready` if a replica could run a job, even if drained; else a
        state."""
        if self._is_stopping:
            return "stopping"
        states = [replica.heartbeat.state for replica in self._replicas]
        if "idle" in states or "busy" in states:
            return "ready"
        return states[0]

    def join(self, *, rebind: bool = False) -> None:
        """Join the pools. This comes first, so that a refusal comes before any download.

        A worker that has just died under this name holds it for a few seconds more.
        """
        deadline = time.monotonic() + NAME_HELD_SECONDS + POLL_SECONDS
        while True:
            try:
                self._join_pools(rebind)
                break
            except NameTaken:
                if time.monotonic() > deadline:
                    raise
                time.sleep(POLL_SECONDS / 4)
        retry = transitions.retry_policy(self._settings)
        for job in transitions.expire_leases(self._db, retry, of_worker=self.name):
            log.warning("%s: taken back from the worker that had this name before", job.id)
        if replicas.is_drained(self._db, self.name):
            log.warning("This worker is drained; `reelq workers resume %s` lifts that", self.name)

    def start(self) -> None:
        """Start the replicas and the background threads, without waiting for them."""
        self._preparer.start()
        for replica in self._replicas:
            replica.start()
        self._consuming = wakeups.listen(self._settings, self.name, self._wake)
        every(POLL_SECONDS, self._check_name_and_pools, self._ended)
        every(UPTIME_SECONDS, self._meter.record_uptime, self._ended)

    def wait_until_ready(self) -> None:
        for replica in self._replicas:
            while not replica.ready.wait(_TICK_SECONDS):
                self._raise_if_dead()
        if not self._consuming.wait(_BROKER_TIMEOUT_SECONDS):
            log.warning("Redis does not answer yet, so jobs may wait a second for the next poll")

    def wait(self, seconds: float) -> None:
        """Wait for that long, or until the worker has ended."""
        self._ended.wait(seconds)
        self._raise_if_dead()

    def has_idled_for(self, seconds: float) -> bool:
        """Return whether the worker has held no job for that long, and none waits for it.

        Call this often, since it sees only the jobs that are held at each call. It returns False
        while the database is unavailable.
        """
        now = time.monotonic()
        if self._holds_jobs:
            self._held_jobs_at = now
            return False
        heartbeats = [replica.heartbeat for replica in self._replicas]
        changed_at = max(heartbeat.changed_at for heartbeat in heartbeats)
        if now - max(self._held_jobs_at, changed_at) < seconds:
            return False
        if any(heartbeat.state in ("starting", "busy") for heartbeat in heartbeats):
            return False
        with suppress(DatabaseUnavailable, DatabaseBroken):
            return not any(
                scheduling.has_work(self._db, replica.info) for replica in self._replicas
            )
        return False

    def drain(self) -> None:
        """Claim no more, and wait out the grace period for the jobs that can finish in it."""
        deadline = time.monotonic() + self._settings.grace_seconds
        self._stop_claiming(deadline)
        while time.monotonic() < deadline and self._holds_jobs:
            time.sleep(_TICK_SECONDS)

    def finish(self) -> None:
        """Claim no more, and finish every job, including one that is being claimed just now."""
        self._stop_claiming(math.inf)
        while self.running or self._holds_jobs:
            self.wait(_TICK_SECONDS)

    def close(self) -> None:
        """Stop the replicas, hand back their jobs and leave the pools, within a few seconds."""
        self._ended.set()
        leaving = threading.Thread(target=self._leave, daemon=True)
        leaving.start()
        leaving.join(_CLOSE_SECONDS)

    def _leave(self) -> None:
        self._preparer.close()
        closing = [
            threading.Thread(target=replica.close, daemon=True) for replica in self._replicas
        ]
        for thread in closing:
            thread.start()
        for thread in closing:
            thread.join()
        with suppress(DatabaseUnavailable, DatabaseBroken):
            has_served = self._replicas[0].ready.is_set()
            if self._fatal and has_served:
                replicas.mark_lost(self._db, self.name, str(self._fatal), process=self._process)
            else:
                replicas.remove(self._db, self.name, process=self._process)
            if has_served:  # A worker that was refused has no uptime in any pool.
                self._meter.record_uptime()

    @property
    def _holds_jobs(self) -> bool:
        return any(replica.holds_jobs for replica in self._replicas)

    def _stop_claiming(self, deadline: float) -> None:
        self._is_stopping = True
        for replica in self._replicas:
            replica.drain(deadline)

    def _join_pools(self, rebind: bool = False) -> None:
        infos = [replica.info for replica in self._replicas]
        pools.join(self._db, self._card, infos, rebind=rebind)

    def _wake(self) -> None:
        for replica in self._replicas:
            replica.wake()

    def _check_name_and_pools(self) -> None:
        """Exit if another process has taken this worker's name, or another model its pools."""
        info = self._replicas[0].info
        try:
            with self._db.connect() as connection:
                replicas.require_name(connection, info)
        except NameTaken as error:
            self._die(error)
            return
        bindings = pools.bindings(self._db, info.pools)
        if len(bindings) < len(info.pools) and set(bindings.values()) <= {info.binding}:
            self._join_pools()  # The database was restored from before one of the pools existed.
        elif info.binding not in bindings.values():
            model = describe_binding(info.binding, self._card.name)
            self._die(CannotServe(f"Pool {', '.join(info.pools)} is no longer bound to {model}"))

    def _die(self, error: Exception) -> None:
        self._fatal = self._fatal or error
        self._ended.set()

    def _raise_if_dead(self) -> None:
        if self._fatal:
            raise self._fatal
