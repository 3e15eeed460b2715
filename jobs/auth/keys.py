"""Bearer keys, the tenants that they belong to, and those tenants' limits."""

import logging
import re
import secrets
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from ...spec.errors import CannotServe, InvalidRequest, ReelqError
from ...spec.job import Tenant
from ...spec.jsontext import brief
from ...spec.keys import CreatedKey, Key, Limits, NewKey
from ..db.database import Database, Row, now
from ..db.tables import api_keys, tenants
from ..errors import NotFound
from . import tokens
from .tokens import digest_of

log = logging.getLogger(__name__)

# An API caches a key for this long. A function that changes a key sleeps as long before it
# returns, so that the change is then in force on every API.
TRUST_SECONDS = 0.25
_FROM_SETTINGS = "REELQ_ADMIN_KEY"
_TENANT_NAME = r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,62}"
_LATEST_EXPIRY = datetime(9000, 1, 1, tzinfo=UTC)

_LIMITS = tenants.c[tuple(Limits.model_fields)]
_KEYS = sa.select(
    *(column for column in api_keys.c if column.name != "digest"),
    *_LIMITS,
    (api_keys.c.expires_at <= now()).label("expired"),
).join_from(api_keys, tenants)
_BY_DIGEST = _KEYS.where(api_keys.c.digest == sa.bindparam("digest"))
_ANY_KEY = sa.select(api_keys.c.id).limit(1)


class Unauthorized(ReelqError):
    code = "unauthorized"


@dataclass(frozen=True)
class Identity:
    """Who a caller is, and what it may do."""

    tenant: Tenant
    admin: bool
    read_only: bool = False
    key_id: str | None = None
    token: tokens.Grant | None = None
    """Set if the caller has only a token of that key."""

    @property
    def scope(self) -> str | None:
        """The tenant whose jobs this caller may see. None means all tenants."""
        return None if self.admin else self.tenant.name


ANYONE = Identity(Tenant(), admin=True)
"""The caller of a server that has never had a key."""


def issue(db: Database, new: NewKey) -> CreatedKey:
    """Make a key. Its limits apply to the whole tenant."""
    if not re.fullmatch(_TENANT_NAME, new.tenant):
        raise InvalidRequest(
            f"tenant: {brief(new.tenant)} is not a name; use up to 63 letters, digits and _.@-"
        )
    if len(new.label) > 200 or not new.label.isprintable() or new.label == _FROM_SETTINGS:
        raise InvalidRequest(
            f"label: {brief(new.label)} is not usable; give one short line of text"
        )
    if new.expires_at and not db.time() < new.expires_at < _LATEST_EXPIRY:
        raise InvalidRequest(
            f"expires_at: {new.expires_at.isoformat()} should be in the future, and before the "
            f"year {_LATEST_EXPIRY.year}"
        )
    secret = f"rq_{secrets.token_hex(24)}"
    with db.transaction() as connection:
        key = _insert(db, connection, secret, new)
    time.sleep(TRUST_SECONDS)
    return CreatedKey(**key._asdict(), key=secret)


def create(db: Database, tenant: str, **fields: Any) -> tuple[Key, str]:
    """Issue a key from the fields of a `NewKey`. Returns the key and its secret."""
    created = issue(db, NewKey(tenant=tenant, **fields))
    return created, created.key


def adopt_admin_key(db: Database, secret: str) -> None:
    """Store the value of `REELQ_ADMIN_KEY` as an admin key, and revoke its earlier value."""
    secret = secret.strip()
    if not (secret and secret.isascii() and secret.isprintable()):
        raise CannotServe(f"{_FROM_SETTINGS} must be plain ASCII text, to fit in an HTTP header")
    earlier = api_keys.update().where(
        api_keys.c.label == _FROM_SETTINGS, api_keys.c.revoked_at.is_(None)
    )
    with db.transaction() as connection:
        db.lock(connection, "keys")
        known = connection.execute(_BY_DIGEST, {"digest": digest_of(secret)}).first()
        if known is None:
            connection.execute(earlier.values(revoked_at=now()))
            _insert(db, connection, secret, NewKey(admin=True, label=_FROM_SETTINGS))
    if known and known.revoked_at:
        log.warning("%s is key %s, which was revoked; set another", _FROM_SETTINGS, known.id)


def describe(db: Database) -> list[Key]:
    """Return all keys, oldest first, including revoked ones."""
    with db.connect() as connection:
        rows = connection.execute(_KEYS.order_by(api_keys.c.created_at, api_keys.c.id))
        return [Key(**row._asdict()) for row in rows]


def revoke(db: Database, id_or_secret: str) -> Key:
    """Revoke a key. When this returns, no API accepts it any more."""
    # The secret is accepted too, since whoever finds a leaked one does not know its id.
    this_key = api_keys.c.digest == digest_of(id_or_secret)
    if re.fullmatch(r"key_[0-9a-f]+", id_or_secret):
        this_key |= api_keys.c.id == id_or_secret
    with db.connect() as connection:
        first_time = sa.func.coalesce(api_keys.c.revoked_at, now())
        connection.execute(api_keys.update().where(this_key).values(revoked_at=first_time))
        row = connection.execute(_KEYS.where(this_key)).first()
    if row is None:
        raise NotFound("There is no such key; `reelq keys list` shows their ids")
    time.sleep(TRUST_SECONDS)
    return Key(**row._asdict())


def find_tenant(db: Database, name: str) -> Tenant:
    if re.fullmatch(_TENANT_NAME, name):
        with db.connect() as connection:
            if row := connection.execute(sa.select(*_LIMITS).filter_by(name=name)).first():
                return Tenant(name, **row._asdict())
    raise NotFound(f"There is no tenant {brief(name)}; create a key for it first")


def set_limits(db: Database, name: str, limits: Limits) -> Tenant:
    """Change the limits that were given, and keep the others."""
    find_tenant(db, name)
    if changes := limits.changes():
        with db.connect() as connection:
            connection.execute(tenants.update().filter_by(name=name).values(changes))
        time.sleep(TRUST_SECONDS)
    return find_tenant(db, name)


class Keyring:
    """Identifies callers by their keys. It is safe to share between threads."""

    def __init__(self, db: Database, admin_secret: str | None = None) -> None:
        """Store `admin_secret`, the key from the settings, if there is one."""
        self._db = db
        self._admin_digest = digest_of(admin_secret.strip()) if admin_secret else None
        if admin_secret:
            adopt_admin_key(db, admin_secret)
        # This never turns false again, so restoring a keyless backup lets nobody in.
        self.known_to_be_required = False
        self._keyless_until = 0.0
        self._recent: dict[str, tuple[Identity, float]] = {}

    def is_required(self) -> bool:
        """Return whether callers need a key, which they do once any key has existed."""
        moment = time.monotonic()
        if not self.known_to_be_required and moment >= self._keyless_until:
            with self._db.connect() as connection:
                if connection.execute(_ANY_KEY).first():
                    self.known_to_be_required = True
                else:
                    self._keyless_until = moment + TRUST_SECONDS
        return self.known_to_be_required

    def recall(self, secret: str) -> Identity | None:
        """Return what `identify` would, if that is known without asking the database."""
        if tokens.is_token(secret):
            return None
        if not self.known_to_be_required:
            return ANYONE if time.monotonic() < self._keyless_until else None
        identity, until = self._recent.get(digest_of(secret), (None, 0.0))
        return identity if time.monotonic() < until else None

    def identify(self, secret: str) -> Identity:
        """Return the caller that has this key or token, or raise `Unauthorized`."""
        if tokens.is_token(secret):
            return self._identify_token(secret)
        if not self.is_required():
            return ANYONE
        if not secret:
            raise Unauthorized(
                "This server needs a key: send `Authorization: Bearer KEY`, or set REELQ_API_KEY. "
                "Its operator makes one with `reelq keys create`"
            )
        digest, moment = digest_of(secret), time.monotonic()
        key = self._find(digest)
        if key is None and digest == self._admin_digest:  # An older backup has been restored.
            adopt_admin_key(self._db, secret)
            key = self._find(digest)
        if key is None:
            raise Unauthorized("This server does not know that key; check that it is whole")
        if key.revoked_at:
            raise Unauthorized(f"Key {key.id} has been revoked; ask the operator for a new one")
        if key.expired:
            raise Unauthorized(
                f"Key {key.id} expired at {key.expires_at:%Y-%m-%d %H:%M} UTC; ask the operator "
                "for a new one"
            )
        identity = Identity(_tenant_of(key), key.admin, key.read_only, key.id)
        self._recent[digest] = identity, moment + TRUST_SECONDS
        return identity

    def _identify_token(self, secret: str) -> Identity:
        token = tokens.find(self._db, secret)
        if token is None:
            raise Unauthorized("This server does not know that token; get a new one")
        if token.expired:
            raise Unauthorized("This token has expired; get a new one")
        with self._db.connect() as connection:
            key = connection.execute(_KEYS.where(api_keys.c.id == token.key_id)).first()
        is_withdrawn = key is not None and (key.revoked_at or key.expired)
        # A token of a server without keys is valid only until the first key is made.
        predates_keys = key is None and self.is_required()
        if is_withdrawn or predates_keys:
            raise Unauthorized("The key that made this token is no longer valid; get a new token")
        # An admin's token may be for another tenant's job. It submits nothing, so needs no limits.
        tenant = _tenant_of(key) if key and not token.job_id else Tenant(token.tenant)
        return Identity(tenant, admin=False, token=tokens.Grant(token.id, token.job_id))

    def _find(self, digest: str) -> Row | None:
        with self._db.connect() as connection:
            return connection.execute(_BY_DIGEST, {"digest": digest}).first()


def _tenant_of(key: Row) -> Tenant:
    return Tenant(key.tenant, key.max_queued, key.max_priority, key.max_gpu_hours)


def _insert(db: Database, connection: sa.Connection, secret: str, new: NewKey) -> Row:
    tenant = {"name": new.tenant, **new.changes()}
    upsert = db.insert(tenants).values(tenant)
    connection.execute(upsert.on_conflict_do_update(index_elements=["name"], set_=tenant))
    digest = digest_of(secret)
    fields = new.model_dump(exclude=set(Limits.model_fields))
    key = api_keys.insert().values(
        id=f"key_{secrets.token_hex(6)}", digest=digest, created_at=now()
    )
    connection.execute(key.values(fields))
    return connection.execute(_BY_DIGEST, {"digest": digest}).one()
