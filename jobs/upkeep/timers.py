"""Starts the maintenance tasks. Any number of processes may run them at the same time."""

import threading

from ..db.database import Database
from ..outages import every
from ..settings import Settings
from ..stats import budgets, rollups
from ..storage.store import Store
from .cleaner import clean
from .expiry import expire_jobs
from .lease_rescuer import LeaseRescuer


def start_upkeep(settings: Settings, db: Database, store: Store, stop: threading.Event) -> None:
    """Each task has its own thread, so that a slow store never holds up a dead worker's jobs."""
    every(min(1.0, settings.lease_seconds / 8), LeaseRescuer(settings, db).rescue, stop)
    every(1.0, lambda: clean(settings, db, store), stop)
    every(1.0, lambda: expire_jobs(db), stop)
    every(rollups.FOLD_SECONDS, lambda: rollups.fold(db), stop)
    every(rollups.FOLD_SECONDS, lambda: budgets.mark_exhausted(db), stop)
