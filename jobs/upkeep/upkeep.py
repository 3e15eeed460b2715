"""Housekeeping that every API and worker process does, safely beside the others."""

import logging
import threading
import time

from ..batches.control import sweep_cancelled
from ..db import texts
from ..db.database import Database
from ..fleet import replicas
from ..outages import every
from ..queue import hang_ups, transitions
from ..queue.transitions import retry_policy
from ..settings import Settings
from ..stats import rollups
from ..storage import garbage, uploads
from ..storage.store import Store
from . import retention

log = logging.getLogger(__name__)


class Upkeep:
    def __init__(self, settings: Settings, db: Database, store: Store) -> None:
        self._settings, self._db, self._store = settings, db, store
        self._tick = min(1.0, settings.lease_seconds / 8)
        self._in_touch_since = self._last_touch = time.monotonic()

    def start(self, stop: threading.Event) -> None:
        # Apart, so that a slow store never holds up a dead worker's jobs.
        every(self._tick, self.reap_once, stop)
        every(1.0, self.tidy_once, stop)
        every(rollups.FOLD_SECONDS, self.fold_once, stop)

    def reap_once(self) -> int:
        """Take back the jobs of silent workers, and return how many.

        Nobody could renew a lease while the database was away. So leases only count as expired
        once this process has been in unbroken touch with it for a whole lease.
        """
        lease = self._settings.lease_seconds
        self._db.require_writable()
        moment = time.monotonic()
        if moment - self._last_touch > lease / 2:
            self._in_touch_since = moment
        self._last_touch = moment
        if moment - self._in_touch_since < lease:
            return 0
        for job_id in hang_ups.cancel_abandoned(self._db):
            log.warning("%s: cancelled, since the API that held its caller went silent", job_id)
        expired = transitions.expire_leases(self._db, retry_policy(self._settings))
        for job in expired:
            log.warning("%s: replica %s went silent, and lost its lease", job.id, job.replica_id)
        replicas.remove_dead(self._db)
        return len(expired)

    def fold_once(self) -> int:
        return rollups.fold(self._db)

    def tidy_once(self) -> int:
        """Cancel, retire and delete what is due. Returns how many things were removed."""
        self._db.reserve.fill()
        return self._db.reserve.lend_to(self._tidy)

    def _tidy(self) -> int:
        sweep_cancelled(self._db)
        days = self._settings.retention_days
        retired = retention.retire(self._db, days * 86400) if days else 0
        retired += uploads.expire(self._db, self._settings.upload_hours * 3600)
        return retired + texts.forget_unused(self._db) + garbage.sweep(self._db, self._store)
