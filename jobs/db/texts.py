"""Stores requests and recipes as JSON text. A long negative prompt is stored once for all jobs."""

import hashlib
import json
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import sqlalchemy as sa

from ...spec.errors import InvalidRequest
from .database import Database, now
from .tables import jobs, texts

_LONG_PROMPT_CHARACTERS = 256
_KEEP_SECONDS = 86400
# A text is kept for a day after its last recorded use, so recording that once an hour is enough.
_RECORD_USE_SECONDS = 3600
_RECENTLY_USED = sa.select(texts.c.digest).where(
    texts.c.digest == sa.bindparam("digest"), texts.c.used_at > now(-_RECORD_USE_SECONDS)
)


def to_json(value: object) -> str:
    """Return compact JSON that keeps the order of keys."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


class Packed(NamedTuple):
    """A request or recipe as it is stored."""

    document: str
    """Its fields as JSON."""
    negative_digest: str | None
    """The key of its negative prompt in `texts`, if that is too long for the document."""


class TextStore:
    """Packs requests and recipes for storage, and unpacks them."""

    def __init__(self, db: Database) -> None:
        self._db = db
        # Saves are not cached, since restoring a backup may remove a text that was stored.
        self._save: Callable[[str], str] = self._insert
        # Loads are cached, since a digest always stands for the same text.
        self._load = lru_cache(64)(self._select)

    def for_one_call(self) -> "TextStore":
        """Return a copy that saves each text only once, for packing the many rows of one call."""
        copy = TextStore(self._db)
        copy._save = cache(self._insert)
        return copy

    def pack(self, fields: dict[str, Any]) -> Packed:
        """Return the fields as JSON. A long negative prompt is first stored in `texts`."""
        negative = to_json(fields.get("negative_prompt"))
        if len(negative) < _LONG_PROMPT_CHARACTERS:
            return Packed(to_json(fields), None)
        return Packed(to_json({**fields, "negative_prompt": None}), self._save(negative))

    def unpack(self, document: str, digest: str | None) -> dict[str, Any]:
        """Return the packed fields. Raises `InvalidRequest` if the negative prompt is lost."""
        fields: dict[str, Any] = json.loads(document)
        if digest:
            fields["negative_prompt"] = json.loads(self._load(digest))
        return fields

    def unpack_to_show(self, document: str, digest: str | None) -> dict[str, Any]:
        """Unpack with null for a lost negative prompt, so one damaged job cannot break a list."""
        try:
            return self.unpack(document, digest)
        except InvalidRequest:
            return self.unpack(document, None)

    def _insert(self, body: str) -> str:
        digest = hashlib.sha256(body.encode()).hexdigest()[:32]
        with self._db.connect() as connection:
            if not connection.scalar(_RECENTLY_USED, {"digest": digest}):
                insert = self._db.insert(texts).values(digest=digest, body=body, used_at=now())
                connection.execute(
                    insert.on_conflict_do_update(index_elements=["digest"], set_={"used_at": now()})
                )
        return digest

    def _select(self, digest: str) -> str:
        with self._db.connect() as connection:
            body = connection.scalar(sa.select(texts.c.body).where(texts.c.digest == digest))
        if body is None:
            raise InvalidRequest(
                "negative_prompt: the database no longer holds this job's; submit the job again"
            )
        return str(body)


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
        is_candidate = texts.c.digest.in_(digests)
        forgotten = connection.execute(texts.delete().where(is_candidate, old, ~used)).rowcount
        # Those that remain are in use, and need no check for another day.
        connection.execute(texts.update().where(is_candidate).values(used_at=now()))
    return forgotten
