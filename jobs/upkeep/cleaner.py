"""Removes expired jobs and tokens, unused uploads and texts, and their files."""

from functools import partial

from ..auth import tokens
from ..batches.control import sweep_cancelled
from ..db import texts
from ..db.database import Database
from ..settings import Settings
from ..storage import garbage, uploads
from ..storage.store import Store
from . import retention


def clean(settings: Settings, db: Database, store: Store) -> int:
    """One pass, which works on a full disk too. Returns how many things were removed."""
    db.reserve.fill()
    return db.reserve.lend_to(partial(_clean, settings, db, store))


def _clean(settings: Settings, db: Database, store: Store) -> int:
    sweep_cancelled(db)
    days = settings.retention_days
    removed = retention.retire(db, days * 86400) if days else 0
    removed += uploads.expire(db, settings.upload_hours * 3600) + tokens.forget_expired(db)
    return removed + texts.forget_unused(db) + garbage.sweep(db, store)
