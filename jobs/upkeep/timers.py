"""The maintenance tasks and their timers. Any number of processes may run them at once."""

import logging
import threading
import time
from functools import partial

import sqlalchemy as sa

from ...spec.job import Failure
from ..auth import tokens
from ..batches.control import sweep_cancelled
from ..db import texts
from ..db.database import Database, now
from ..db.tables import jobs
from ..fleet import replicas
from ..outages import every
from ..queue import hang_ups, transitions
from ..queue.transitions import retry_policy
from ..settings import Settings
from ..stats import budgets, rollups
from ..storage import garbage, uploads
from ..storage.store import Store
from . import retention

log = logging.getLogger(__name__)

_EXPIRED = Failure(code="expired", message="No replica took the job within its expires_after")
_OVERDUE = (
    sa.select(jobs.c.id).where(jobs.c.start_by <= now(), jobs.c.finished_at.is_(None)).limit(1000)
)


def start_upkeep(settings: Settings, db: Database, store: Store, stop: threading.Event) -> None:
    """Start each task in its own thread, so a slow store never holds up a dead worker's jobs."""
    every(min(1.0, settings.lease_seconds / 8), LeaseRescuer(settings, db).rescue, stop)
    every(1.0, lambda: clean(settings, db, store), stop)
    every(1.0, lambda: expire_jobs(db), stop)
    every(rollups.FOLD_SECONDS, lambda: rollups.fold(db), stop)
    every(rollups.FOLD_SECONDS, lambda: budgets.mark_exhausted(db), stop)


class LeaseRescuer:
    """Takes back the jobs of silent processes, and forgets workers that have long been lost."""

    def __init__(self, settings: Settings, db: Database) -> None:
        self._settings, self._db = settings, db
        self._connected_since = self._last_contact = time.monotonic()

    def rescue(self) -> int:
        """Queue the jobs of silent workers again, and return how many there were.

        Nobody can renew a lease while the database is unavailable. So leases count as expired only
        once this process has reached it without a break for a whole lease.
        """
        lease = self._settings.lease_seconds
        self._db.require_writable()
        moment = time.monotonic()
        if moment - self._last_contact > lease / 2:
            self._connected_since = moment
        self._last_contact = moment
        if moment - self._connected_since < lease:
            return 0
        for job_id in hang_ups.cancel_abandoned(self._db):
            log.warning("%s: cancelled, since the API that held its caller went silent", job_id)
        expired = transitions.expire_leases(self._db, retry_policy(self._settings))
        for job in expired:
            log.warning("%s: replica %s went silent, and lost its lease", job.id, job.replica_id)
        replicas.forget_long_lost(self._db)
        return len(expired)


def expire_jobs(db: Database) -> int:
    """Fail the jobs that did not start within their `expires_after`, and return how many."""
    with db.connect() as connection:
        overdue = connection.scalars(_OVERDUE).all()
    for job_id in overdue:
        with db.transaction() as connection:
            # A claim that began just in time may have started the job since.
            unstarted = (jobs.c.id == job_id) & jobs.c.start_by.is_not(None)
            transitions.fail_queued(connection, unstarted, _EXPIRED)
    return len(overdue)


def clean(settings: Settings, db: Database, store: Store) -> int:
    """Remove expired jobs and tokens, unused uploads and texts, and their files.

    It works on a full disk too. Returns how many things were removed.
    """
    db.reserve.fill()
    return db.reserve.lend_to(partial(_clean, settings, db, store))


def _clean(settings: Settings, db: Database, store: Store) -> int:
    sweep_cancelled(db)
    removed = 0
    if settings.retention_days:
        removed += retention.retire(db, settings.retention_days * 86400)
    removed += uploads.expire(db, settings.upload_hours * 3600)
    removed += tokens.forget_expired(db)
    removed += texts.forget_unused(db)
    removed += garbage.sweep(db, store)
    return removed
