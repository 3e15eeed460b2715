"""The outbox: each webhook is a row, written in the same transaction as what it announces."""

import hashlib
import json
import random
import re
import secrets
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import sqlalchemy as sa

from ...spec.errors import InvalidRequest
from ...spec.job import Status
from ...spec.jsontext import brief
from ...spec.webhook import Delivery, DeliveryAttempt, DeliveryPage
from ..db.database import Database, Row, now
from ..db.pages import bytes_of, fitting
from ..db.tables import deliveries
from ..errors import NotFound

# These are the seconds to wait after each successive failure, as Standard Webhooks suggests.
RETRY_SECONDS = (5, 300, 1800, *(hours * 3600 for hours in (2, 5, 10, 14, 20, 24)))
_JITTER = 0.1
_ATTEMPTS_KEPT = 50
_GONE = 410
_ID = r"msg_[0-9a-f]{28}"


def record_result(
    connection: sa.Connection, *, job_id: str, tenant: str, url: str, status: Status
) -> None:
    """Queue a job's webhook. Call this inside the transaction that ends the job."""
    _record(connection, f"job.{status}", tenant, url, job_id=job_id)


def record_event(
    connection: sa.Connection, *, type: str, tenant: str, url: str, data: Mapping[str, Any]
) -> None:
    """Queue a webhook for any other event. Call this inside the transaction that causes it."""
    _record(connection, type, tenant, url, data=json.dumps(data))


def due(db: Database, but: Mapping[str, Collection[str]], limit: int = 100) -> Sequence[Row]:
    """Return the webhooks that are due, oldest first. `but` maps a column to values to skip."""
    query = sa.select(deliveries.c.id, *(deliveries.c[column] for column in but)).where(
        deliveries.c.due_at <= now(),
        *(deliveries.c[column].not_in(values) for column, values in but.items() if values),
    )
    with db.connect() as connection:
        return connection.execute(query.order_by(deliveries.c.due_at).limit(limit)).all()


def claim(db: Database, ids: Collection[str], seconds: float) -> Sequence[Row]:
    """Reserve these webhooks for `seconds`, and return those that no other sender took first."""
    free = sa.select(deliveries.c.id).where(deliveries.c.id.in_(ids), deliveries.c.due_at <= now())
    update = deliveries.update().where(deliveries.c.id.in_(free.with_for_update(skip_locked=True)))
    with db.connect() as connection:
        return connection.execute(update.values(due_at=now(seconds)).returning(deliveries)).all()


def release(db: Database, claims: Collection[Row]) -> None:
    """Give claimed webhooks back, without counting an attempt."""
    with db.connect() as connection:
        for claimed in claims:
            held = (deliveries.c.id == claimed.id) & (deliveries.c.due_at == claimed.due_at)
            connection.execute(deliveries.update().where(held).values(due_at=now()))


def record_attempt(db: Database, claimed: Row, attempt: DeliveryAttempt) -> None:
    """Log an attempt, and schedule the next unless a replay or another sender has taken over."""
    this_delivery = deliveries.c.id == claimed.id
    with db.transaction() as connection:
        row = connection.execute(
            sa.select(deliveries).where(this_delivery).with_for_update()
        ).first()
        if row is None:
            return
        attempts = [*row.attempts, attempt.model_dump(mode="json")][-_ATTEMPTS_KEPT:]
        changes = _schedule_after(attempt, row.failures) if row.due_at == claimed.due_at else {}
        connection.execute(
            deliveries.update().where(this_delivery).values(attempts=attempts, **changes)
        )


def replay(db: Database, delivery_id: str, tenant: str | None) -> Delivery:
    """Send a webhook again now, with the same id. Its schedule of retries starts over."""
    update = deliveries.update().values(status="pending", failures=0, due_at=now())
    return _one(db, update.returning(deliveries), delivery_id, tenant)


def find(db: Database, delivery_id: str, tenant: str | None) -> Delivery:
    """Return a delivery of this tenant, or of any tenant if `tenant` is None."""
    return _one(db, sa.select(deliveries), delivery_id, tenant)


def page(
    db: Database, limit: int, cursor: str | None, batch: str | None = None, **equal: str | None
) -> DeliveryPage:
    """Return a page of deliveries, newest first, whose columns have the values given."""
    query = sa.select(deliveries).where(
        *(deliveries.c[column] == value for column, value in equal.items() if value is not None)
    )
    if batch is not None:  # A batch's event holds the batch as JSON, which starts with its name.
        start = json.dumps({"name": batch}).removesuffix("}")
        named = sa.func.substr(deliveries.c.data, 1, len(start)) == start
        query = query.where(deliveries.c.job_id.is_(None), named)
    if cursor is not None:
        if not re.fullmatch(_ID, cursor):
            raise InvalidRequest(f"cursor: {brief(cursor)} is not a next_cursor of this list")
        query = query.where(deliveries.c.id < cursor)
    query = query.order_by(deliveries.c.id.desc())
    size = bytes_of(deliveries.c.url, deliveries.c.attempts, deliveries.c.data)
    with db.connect() as connection:
        limit = fitting(connection.scalars(query.with_only_columns(size).limit(limit)), limit)
        rows = connection.execute(query.limit(limit + 1)).all()
    next_cursor = rows[limit - 1].id if len(rows) > limit else None
    return DeliveryPage(data=[_show(row) for row in rows[:limit]], next_cursor=next_cursor)


def _record(connection: sa.Connection, type: str, tenant: str, url: str, **subject: str) -> None:
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2].lower()
    connection.execute(
        deliveries.insert().values(
            id=f"msg_{time.time_ns() // 1000:014x}{secrets.token_hex(7)}",
            type=type,
            tenant=tenant,
            url=url,
            receiver=_short_digest(host + parts.path),
            host=_short_digest(host),
            status="pending",
            attempts=[],
            due_at=now(),
            created_at=now(),
            **subject,
        )
    )


def _short_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _schedule_after(attempt: DeliveryAttempt, failures: int) -> dict[str, Any]:
    """Return the columns that say what follows an attempt: success, failure or another try."""
    if attempt.error is None:
        return {"status": "delivered", "due_at": None}
    if attempt.status_code == _GONE or failures == len(RETRY_SECONDS):
        return {"status": "failed", "due_at": None}
    wait = RETRY_SECONDS[failures] * random.uniform(1, 1 + _JITTER)
    return {"failures": failures + 1, "due_at": now(wait)}


def _one(
    db: Database, statement: sa.Select[Any] | sa.Update, delivery_id: str, tenant: str | None
) -> Delivery:
    """Run a statement on one delivery that the tenant may see, and return the delivery."""
    if re.fullmatch(_ID, delivery_id):
        visible = sa.true() if tenant is None else deliveries.c.tenant == tenant
        with db.connect() as connection:
            statement = statement.where(deliveries.c.id == delivery_id, visible)
            row = connection.execute(statement).first()
        if row:
            return _show(row)
    raise NotFound(
        f"There is no delivery {brief(delivery_id)}; GET /webhooks/deliveries lists yours"
    )


def _show(row: Row) -> Delivery:
    return Delivery.model_validate({**row._asdict(), "next_attempt_at": row.due_at})
