"""Takes back the jobs of silent processes, and forgets workers that have long been lost."""

import logging
import time

from ..db.database import Database
from ..fleet import replicas
from ..queue import hang_ups, transitions
from ..queue.transitions import retry_policy
from ..settings import Settings

log = logging.getLogger(__name__)


class LeaseRescuer:
    def __init__(self, settings: Settings, db: Database) -> None:
        self._settings, self._db = settings, db
        self._in_touch_since = self._last_touch = time.monotonic()

    def rescue(self) -> int:
        """Queue the jobs of silent workers again, and return how many there were.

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
        replicas.forget_long_lost(self._db)
        return len(expired)
