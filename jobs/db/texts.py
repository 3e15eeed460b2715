"""Requests and recipes as text, with a long negative prompt stored once for all that share it."""

import hashlib
import json
import time
from functools import lru_cache
from typing import Any

import sqlalchemy as sa

from .database import Database, now
from .tables import jobs, texts

_LONG = 256
# A text is only forgotten a day after its last use was noted, so noting it hourly is enough.
_NOTE_USE_SECONDS = 3600
_KEEP_SECONDS = 86400


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


class Texts:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._save = lru_cache(64)(self._insert)
        self._load = lru_cache(64)(self._select)

    def pack(self, fields: dict[str, Any]) -> tuple[str, str | None]:
        """JSON, and the digest of the negative prompt if that was taken out of it."""
        negative = to_json(fields.get("negative_prompt"))
        if len(negative) < _LONG:
            return to_json(fields), None
        digest = self._save(negative, time.time() // _NOTE_USE_SECONDS)
        return to_json({**fields, "negative_prompt": None}), digest

    def unpack(self, document: str, digest: str | None) -> dict[str, Any]:
        fields: dict[str, Any] = json.loads(document)
        if digest:
            fields["negative_prompt"] = json.loads(self._load(digest))
        return fields

    def _insert(self, body: str, hour: float) -> str:
        digest = hashlib.sha256(body.encode()).hexdigest()[:32]
        insert = self._db.insert(texts).values(digest=digest, body=body, used_at=now())
        with self._db.connect() as connection:
            connection.execute(
                insert.on_conflict_do_update(index_elements=["digest"], set_={"used_at": now()})
            )
        return digest

    def _select(self, digest: str) -> str:
        with self._db.connect() as connection:
            query = sa.select(texts.c.body).where(texts.c.digest == digest)
            body: str = connection.execute(query).scalar_one()
        return body


def forget_unused(db: Database, unused_seconds: float = _KEEP_SECONDS) -> int:
    """Delete old texts that no job refers to, and return how many."""
    old = texts.c.used_at < now(-unused_seconds)
    used = sa.or_(
        sa.exists().where(jobs.c.request_negative == texts.c.digest),
        sa.exists().where(jobs.c.recipe_negative == texts.c.digest),
    )
    with db.connect() as connection:
        oldest = sa.select(texts.c.digest).where(old).order_by(texts.c.used_at).limit(500)
        digests = connection.scalars(oldest).all()
        if not digests:
            return 0
        these = texts.c.digest.in_(digests)
        forgotten = connection.execute(texts.delete().where(these, old, ~used)).rowcount
        connection.execute(texts.update().where(these).values(used_at=now()))
    return forgotten
