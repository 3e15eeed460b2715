"""Makes a replica fit to claim jobs: by proving its store, restarting its ranks, or a self-test."""

import logging
from contextlib import suppress
from pathlib import Path

from ..jobs.db.database import Database
from ..jobs.errors import Broken, StoreBroken, Unavailable
from ..jobs.fleet.replicas import POLL_SECONDS, ReplicaInfo
from ..jobs.queue import transitions
from ..jobs.storage import marker
from ..jobs.storage.store import Store, attempt_prefix
from ..spec.errors import CannotServe, ReelqError
from ..spec.job import VIDEO
from ..spec.request import JobRequest
from ..spec.resolve import resolve
from .faults import failure_of
from .health import ReplicaHealth
from .heartbeat import Heartbeat
from .ranks.group import RankGroup
from .ranks.processes import RanksStuck
from .shutdown import Shutdown
from .stages.artifacts import writers_for

log = logging.getLogger(__name__)

_TEST_KEY = "self-test"
_TEST_REQUEST = JobRequest(prompt="A self-test", size="64x64", num_frames=5, num_inference_steps=2)


class Recovery:
    """The actions that a replica takes on itself. Only its loop calls these methods."""

    def __init__(
        self,
        db: Database,
        store: Store,
        group: RankGroup,
        replica: ReplicaInfo,
        scratch: Path,
        health: ReplicaHealth,
        heartbeat: Heartbeat,
        shutdown: Shutdown,
    ) -> None:
        self.store_is_proven = False
        self._db, self._store, self._scratch = db, store, scratch
        self._group, self._replica = group, replica
        self._health, self._heartbeat, self._shutdown = health, heartbeat, shutdown

    def prove_store(self) -> bool:
        """Return whether the store is the API's, looking for its mark until that is found."""
        if not self.store_is_proven:
            with suppress(Unavailable, Broken):
                self.store_is_proven = marker.shares_store(self._db, self._store)
        return self.store_is_proven

    def wait_for_store(self) -> None:
        self._heartbeat.report("starting", "It has yet to find the API's mark in the store")
        self._shutdown.sleep(POLL_SECONDS / 4)

    def restart_ranks(self) -> None:
        """Start fresh ranks. If they do not start, the replica is unhealthy."""
        log.warning("Replica %s has lost a rank, and restarts them all", self._replica.id)
        self._heartbeat.report("starting")
        try:
            self._group.start()
        except CannotServe as error:
            self._health.mark_unhealthy(error.message)

    def self_test(self, trouble: str) -> None:
        """Back off, and then make the replica healthy again if it can make and store a clip."""
        name = self._replica.id
        log.warning("Replica %s claims nothing until it passes a self-test. %s", name, trouble)
        self._heartbeat.report("unwell", trouble)
        self._shutdown.sleep(self._health.next_backoff_seconds())
        if self._shutdown.has_begun or self._health.disk_shortage():
            return
        try:
            if not self._group.alive:
                self._group.start()
            self._make_test_clip()
        except RanksStuck:
            raise
        except Exception as error:
            expected = isinstance(error, ReelqError | OSError)
            cause = str(error) if expected else failure_of(error, "Self-test").message
            self._health.mark_unhealthy(f"Its self-test failed: {cause}")
        else:
            log.info("Replica %s has passed its self-test", name)
            self._health.mark_healthy()

    def _make_test_clip(self) -> None:
        """Use the database, the ranks, the disk and the store, and raise what a job would meet."""
        transitions.held_by(self._db, self._replica)
        marker.shares_store(self._db, self._store)
        card = self._group.plan.card.for_probes()
        recipe = resolve(_TEST_REQUEST, card)
        writer = writers_for(recipe, card, {})[VIDEO]
        path = self._scratch / f"{self._replica.id}.mp4"
        # The clip goes where those of jobs do, since a bucket's policy may differ between prefixes.
        prefix = attempt_prefix(f"{self._replica.id}-{_TEST_KEY}", 0)
        try:
            self._group.begin(_TEST_KEY, recipe, {})
            for _ in range(recipe.num_inference_steps):
                self._group.step(_TEST_KEY)
            writer.write(path, {"video": list(self._group.decode(_TEST_KEY, "video"))})
            writer.check(path)
            with path.open("rb") as file:
                self._store.put(prefix + writer.extension, file, writer.content_type)
            with suppress(StoreBroken):  # A worker that may not delete can still run jobs.
                self._store.delete_prefix(prefix)
        finally:
            path.unlink(missing_ok=True)
            self._group.drop(_TEST_KEY)
