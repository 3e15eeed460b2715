"""Stores jobs' inputs and rows' attachments. Each is kept while any job or row names it."""

import hashlib
import re
import secrets
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, BinaryIO, Self

import sqlalchemy as sa

from ...spec.errors import InvalidRequest
from ...spec.request import UPLOAD_PATTERN, JobRequest
from ...spec.upload import (
    INPUT_NAMES,
    OBSERVATION,
    Source,
    Sources,
    Upload,
    UploadedFile,
    content_hash,
)
from ..db.database import Database, now
from ..db.tables import attached, batch_rows, jobs, uploads, view_inputs
from . import garbage
from .store import Store

_SHOWN = [uploads.c[name] for name in Upload.model_fields]
_SOURCE = [uploads.c[name] for name in Source._fields]
# A file that no row owns is deleted after this long, which is longer than any write takes.
_ORPHAN_SECONDS = 86400
_IS_IN_VIEW = sa.exists().where(view_inputs.c.upload_id == uploads.c.id)
_IS_ATTACHED = sa.exists().where(
    attached.c.upload_id == uploads.c.id,
    sa.exists().where(batch_rows.c.job_id == attached.c.job_id)
    | sa.exists().where(jobs.c.id == attached.c.job_id),
)


@dataclass(frozen=True)
class Content:
    """A tenant's file. The same bytes get the same id, also after they have expired."""

    tenant: str
    file: BinaryIO
    digest: str
    bytes: int

    @classmethod
    def of(cls, tenant: str, file: BinaryIO) -> Self:
        return cls(tenant, file, content_hash(tenant, file), file.tell())


def is_id(text: str) -> bool:
    return bool(re.fullmatch(UPLOAD_PATTERN, text))


def find(db: Database, store: Store, content: Content) -> Upload | None:
    """Return the stored upload with the same content, if there is one, and put off its expiry."""
    same_content = uploads.c.id.in_([f"{kind}_{content.digest}" for kind in ("image", "video")])
    # A video that an earlier release measured only in part is stored and measured anew.
    measured = uploads.c.pixels.is_not(None) | uploads.c.id.startswith("image")
    renew = uploads.update().where(same_content, measured).values(used_at=now())
    with db.connect() as connection:
        row = connection.execute(renew.returning(uploads.c.key, *_SHOWN)).first()
    if row is None or not store.exists(row.key):
        return None
    return Upload.model_validate(row._asdict())


def add(db: Database, store: Store, content: Content, kind: str, source: Source) -> Upload:
    """Store a file as an upload of this `kind`, `image` or `video`. It replaces one of its id."""
    upload = Upload(id=f"{kind}_{content.digest}", bytes=content.bytes, **source._asdict())
    _put(db, store, content, upload.id, source._asdict())
    return upload


def add_attachment(db: Database, store: Store, content: Content) -> UploadedFile:
    """Store a file of any kind, unless the tenant has it already, and put off its expiry."""
    file_id = f"file_{content.digest}"
    renew = uploads.update().filter_by(id=file_id).values(used_at=now())
    with db.connect() as connection:
        known = connection.execute(renew.returning(uploads.c.key, uploads.c.sha256)).first()
    if known and store.exists(known.key):
        return UploadedFile(id=file_id, bytes=content.bytes, sha256=known.sha256)
    content.file.seek(0)
    sha256 = hashlib.file_digest(content.file, "sha256").hexdigest()  # type: ignore[call-overload]
    _put(db, store, content, file_id, {"width": 0, "height": 0, "sha256": sha256})
    return UploadedFile(id=file_id, bytes=content.bytes, sha256=sha256)


def _put(
    db: Database, store: Store, content: Content, upload_id: str, columns: dict[str, Any]
) -> None:
    key = f"uploads/{content.digest[-2:]}/{upload_id}-{secrets.token_hex(4)}"
    with db.connect() as connection:  # If we die before a row owns the file, upkeep deletes it.
        garbage.add(connection, key, after_seconds=_ORPHAN_SECONDS)
    content.file.seek(0)
    store.put(key, content.file, "application/octet-stream")
    with db.transaction() as connection:
        db.lock(connection, upload_id)
        locked = sa.select(uploads.c.key).filter_by(id=upload_id).with_for_update()
        if replaced := connection.scalar(locked):  # A worker may still be reading the old file.
            garbage.add(connection, replaced, after_seconds=_ORPHAN_SECONDS)
        row = columns | {"key": key, "bytes": content.bytes, "used_at": now()}
        insert = db.insert(uploads).values(id=upload_id, tenant=content.tenant, **row)
        connection.execute(insert.on_conflict_do_update(index_elements=["id"], set_=row))
        garbage.spare(connection, key)


def require(db: Database, tenant: str, ids: Collection[str]) -> list[Upload]:
    """Return these uploads and put off their expiry. Refuses ids that are not the tenant's."""
    if not ids:
        return []
    renew = uploads.update().where(uploads.c.id.in_(_locked(ids)), uploads.c.tenant == tenant)
    with db.connect() as connection:
        rows = connection.execute(renew.values(used_at=now()).returning(*_SHOWN)).all()
    if missing := set(ids) - {row.id for row in rows}:
        raise _missing(min(missing))
    return [Upload.model_validate(row._asdict()) for row in rows]


def sources_for(db: Database, tenant: str, request: JobRequest) -> Sources:
    """Return the shapes of those of the request's inputs that the tenant has."""
    if request.is_observation:
        return {"input": OBSERVATION}
    if not (request.input or request.controls or request.views):
        return {}
    inputs = request.inputs
    query = sa.select(uploads.c.id, *_SOURCE).where(uploads.c.id.in_(inputs.values()))
    with db.connect() as connection:
        rows = connection.execute(query.filter_by(tenant=tenant))
        found = {row.id: Source(*row[1:]) for row in rows}
    return {name: found[upload] for name, upload in inputs.items() if upload in found}


def record_measures(db: Database, upload_id: str, source: Source) -> None:
    """Store all that is measured today for an upload of an earlier release."""
    with db.connect() as connection:
        update = uploads.update().filter_by(id=upload_id)
        connection.execute(update.values(source._asdict()))


def locate(db: Database, upload_id: str) -> tuple[str, int]:
    """Return an upload's key in the store, and its size in bytes."""
    with db.connect() as connection:
        query = sa.select(uploads.c.key, uploads.c.bytes).filter_by(id=upload_id)
        if found := connection.execute(query).first():
            return found.key, found.bytes
    raise _missing(upload_id)


def keys_of(db: Database, ids: Collection[str], tenant: str | None = None) -> dict[str, str]:
    """Return the store's key of each of these uploads that exists, and is `tenant`'s if given."""
    if not ids:
        return {}
    query = sa.select(uploads.c.id, uploads.c.key).where(uploads.c.id.in_(ids))
    if tenant:
        query = query.filter_by(tenant=tenant)
    with db.connect() as connection:
        return dict(connection.execute(query).all())


def fetch(store: Store, upload_id: str, key: str, target: BinaryIO) -> None:
    """Copy an upload into a file. Raises `InvalidRequest` if it is no longer in the store."""
    if not store.get(key, target):
        raise _missing(upload_id)


def expire(db: Database, unused_seconds: float, limit: int = 200) -> int:
    """Delete old uploads that no job or row names, and return how many."""
    old = uploads.c.used_at < now(-unused_seconds)
    oldest = sa.select(uploads.c.id).where(old).order_by(uploads.c.used_at).limit(limit)
    with db.connect() as connection:
        if not connection.scalar(oldest):
            return 0
    with db.transaction() as connection:
        ids = connection.scalars(oldest.with_for_update(skip_locked=True)).all()
        is_candidate = uploads.c.id.in_(ids)
        unnamed = (~sa.exists().where(jobs.c[name] == uploads.c.id) for name in INPUT_NAMES)
        unused = uploads.delete().where(is_candidate, *unnamed, ~_IS_IN_VIEW, ~_IS_ATTACHED)
        keys = connection.scalars(unused.returning(uploads.c.key)).all()
        for key in keys:
            garbage.add(connection, key)
        # Those that remain are in use, and need no check for another period.
        connection.execute(uploads.update().where(is_candidate).values(used_at=now()))
    return len(keys)


def _locked(ids: Collection[str]) -> sa.Select[str]:
    """Lock the rows in a fixed order, so that two batches with the same inputs cannot deadlock."""
    query = sa.select(uploads.c.id).where(uploads.c.id.in_(ids))
    return query.order_by(uploads.c.id).with_for_update()


def _missing(upload_id: str) -> InvalidRequest:
    is_attachment = upload_id.startswith("file_")
    field, route = ("attachments", "/attachments") if is_attachment else ("input", "/uploads")
    return InvalidRequest(
        f"{field}: there is no upload {upload_id}; it may have expired. Send the file to "
        f"POST {route} again"
    )
