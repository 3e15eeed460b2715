"""A worker process: one Celery worker for its wake-ups, and a loop for each of its replicas."""

import logging
import re
import secrets
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..jobs.db.database import Database
from ..jobs.errors import DatabaseAway, DatabaseBroken
from ..jobs.fleet import pools, replicas, wakeups
from ..jobs.fleet.replicas import POLL_SECONDS, ReplicaInfo
from ..jobs.outages import every
from ..jobs.settings import Settings
from ..jobs.stats.ledger import UPTIME_SECONDS, Meter
from ..jobs.storage.store import Store
from ..spec.binding import binding_of, describe_binding
from ..spec.errors import CannotServe
from .placement import Placement
from .ranks.group import RankGroup
from .replica import Replica
from .stages.limits import patience_seconds

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.02
_BROKER_PATIENCE_SECONDS = 2
# A database that hangs must not keep a stopped worker alive. Its leases expire by themselves.
_CLOSE_SECONDS = 4.5


def new_worker_name() -> str:
    host = re.sub(r"[^\w.-]", "-", socket.gethostname())
    return f"{host}-{secrets.token_hex(3)}"


class Worker:
    """If the worker cannot go on, its waiting methods raise the cause."""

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
        self._replicas = []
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
            )
            group = RankGroup(plan, patience_seconds(settings))
            self._replicas.append(Replica(settings, db, store, group, info, scratch, self._die))
        self._meter = Meter(db, [replica.info for replica in self._replicas])

    @property
    def running(self) -> bool:
        """Still true after `close` if a loop is stuck in a download or a hung database."""
        return any(replica.running for replica in self._replicas)

    def join(self, *, rebind: bool = False) -> None:
        """Join the pools. This comes first, so that a refusal comes before any download."""
        infos = [replica.info for replica in self._replicas]
        pools.join(self._db, self._card, infos, rebind=rebind)

    def start(self) -> None:
        for replica in self._replicas:
            replica.start()
        self._consuming = wakeups.listen(self._settings, self.name, self._wake)
        every(POLL_SECONDS, self._check_pools, self._ended)
        every(UPTIME_SECONDS, self._meter.record_uptime, self._ended)

    def wait_until_ready(self) -> None:
        for replica in self._replicas:
            while not replica.ready.wait(_TICK_SECONDS):
                self._raise_if_dead()
        if not self._consuming.wait(_BROKER_PATIENCE_SECONDS):
            log.warning("Redis does not answer yet, so jobs may wait a second for the next poll")

    def wait(self, seconds: float) -> None:
        self._ended.wait(seconds)
        self._raise_if_dead()

    def drain(self) -> None:
        """Claim no more, and wait out the grace period for the jobs that can finish in it."""
        deadline = time.monotonic() + self._settings.grace_seconds
        for replica in self._replicas:
            replica.drain(deadline)
        while time.monotonic() < deadline and any(each.holds_jobs for each in self._replicas):
            time.sleep(_TICK_SECONDS)

    def close(self) -> None:
        self._ended.set()
        leaving = threading.Thread(target=self._leave, daemon=True)
        leaving.start()
        leaving.join(_CLOSE_SECONDS)

    def _leave(self) -> None:
        closing = [threading.Thread(target=each.close, daemon=True) for each in self._replicas]
        for thread in closing:
            thread.start()
        for thread in closing:
            thread.join()
        with suppress(DatabaseAway, DatabaseBroken):
            replicas.remove(self._db, self.name)
            # A worker that was refused has no uptime in any pool.
            if self._replicas[0].ready.is_set():
                self._meter.record_uptime()

    def _wake(self) -> None:
        for replica in self._replicas:
            replica.wake()

    def _check_pools(self) -> None:
        info = self._replicas[0].info
        bindings = pools.bindings(self._db, info.pools)
        if len(bindings) < len(info.pools) and set(bindings.values()) <= {info.binding}:
            self.join()  # The database was restored from before one of the pools existed.
        elif info.binding not in bindings.values():
            model = describe_binding(info.binding, self._card.name)
            self._die(CannotServe(f"Pool {', '.join(info.pools)} is no longer bound to {model}"))

    def _die(self, error: Exception) -> None:
        self._fatal = self._fatal or error
        self._ended.set()

    def _raise_if_dead(self) -> None:
        if self._fatal:
            raise self._fatal
