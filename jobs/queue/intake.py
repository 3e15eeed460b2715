"""Accepting a job: routing, early refusal, the tenant's limits and idempotency."""

import hashlib
import secrets
import threading
import time
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import sqlalchemy as sa

from ...spec.card import ModelCard
from ...spec.cost import flops
from ...spec.job import PRIORITIES, Tenant
from ...spec.jsontext import brief
from ...spec.request import JobRequest
from ...spec.resolve import check_without_card, resolve
from ..db.database import Database, Row, greatest, now
from ..db.lanes import end_of_lane
from ..db.tables import has_status, jobs
from ..db.texts import Texts, to_json
from ..errors import Forbidden, IdempotencyConflict, QueueFull
from ..fleet.routing import Router
from ..storage import uploads
from .scheduling import open_lane

_RETRY_AFTER_SECONDS = 5


def new_job_id() -> str:
    """Ids sort by age, which orders ties and keeps inserts at one end of the index."""
    return f"job_{time.time_ns() // 1000:014x}{secrets.token_hex(7)}"


def forecast(request: JobRequest, card: ModelCard | None) -> dict[str, Any]:
    """Refuse a request that cannot run, or give the columns that are known before its claim."""
    if card is None:
        check_without_card(request)
        steps = request.num_inference_steps
        return {"input": request.input, "steps": steps, "work": None, "warnings": None}
    recipe = resolve(request, card)
    return {
        "input": request.input,
        "steps": recipe.num_inference_steps,
        "work": flops(recipe, card),
        "warnings": list(recipe.warnings) or None,
    }


def room(db: Database, connection: sa.Connection, tenant: Tenant) -> int | None:
    """How many more jobs the tenant may queue in this transaction; None if it has no limit."""
    if tenant.max_queued is None:
        return None
    db.lock(connection, f"tenant {tenant.name}")
    queued = sa.select(jobs.c.id).where(jobs.c.tenant == tenant.name, has_status("queued"))
    count = sa.select(sa.func.count()).select_from(queued.limit(tenant.max_queued).subquery())
    return tenant.max_queued - connection.execute(count).scalar_one()


class Intake:
    def __init__(self, db: Database, texts: Texts) -> None:
        self._db, self._texts = db, texts
        self.router = Router(db)
        self._lane = lru_cache(4096)(partial(open_lane, db))
        self._places: dict[int, int] = {}
        self._places_lock = threading.Lock()
        last = end_of_lane("place", sa.bindparam("lane", type_=sa.Integer), last=True)
        place = greatest(sa.func.coalesce(last, 0) + 1, sa.bindparam("least", type_=sa.BigInteger))
        insert = db.insert(jobs).values(status="queued", created_at=now(), place=place)
        self._insert = insert.on_conflict_do_nothing().returning(jobs)

    def accept(
        self,
        request: JobRequest,
        tenant: Tenant,
        key: str | None = None,
        warnings: Sequence[str] = (),
        awaited_seconds: float | None = None,
    ) -> Row:
        """Commit a new job, or find the one that this idempotency key has made."""
        digest = None
        if key is not None:
            body = to_json(request.model_dump(mode="json", exclude_defaults=True))
            digest = hashlib.sha256(body.encode()).hexdigest()
            if earlier := self._replay(tenant, key, digest):
                return earlier
        values = self._values(request.with_seed(), tenant)
        values |= {"idempotency_key": key, "request_digest": digest}
        values["warnings"] = [*warnings, *(values["warnings"] or ())] or None
        insert = self._insert
        if awaited_seconds is not None:
            insert = insert.values(awaited_until=now(awaited_seconds))
        job = self._insert_within_limit(insert, values, tenant)
        if job is not None:
            self._note_place(job.lane_id, job.place)
            return job
        if key is not None and (earlier := self._replay(tenant, key, digest)):
            return earlier
        raise QueueFull(
            f"Tenant {tenant.name} has {tenant.max_queued} jobs queued, which is its limit; "
            "submit again when some have started",
            _RETRY_AFTER_SECONDS,
        )

    def _values(self, request: JobRequest, tenant: Tenant) -> dict[str, Any]:
        if PRIORITIES.index(request.priority) < PRIORITIES.index(tenant.max_priority):
            raise Forbidden(
                f"priority: {brief(request.priority)} is above the limit of tenant {tenant.name}; "
                f"use {brief(tenant.max_priority)}"
            )
        pool, card = self.router.route(request.model, request.pool)
        known = forecast(request, card)
        if request.input:
            uploads.require(self._db, tenant.name, [request.input])
        document, negative = self._texts.pack(request.model_dump(mode="json", exclude_unset=True))
        lane = self._lane(pool, request.priority, tenant.name)
        return known | {
            "id": new_job_id(),
            "lane_id": lane,
            "lane": lane,
            "least": self._next_place(lane),
            "pool": pool,
            "priority": request.priority,
            "tenant": tenant.name,
            "request": document,
            "request_negative": negative,
            "webhook_url": request.webhook_url,
        }

    def _insert_within_limit(
        self, insert: sa.Insert, values: dict[str, Any], tenant: Tenant
    ) -> Row | None:
        if tenant.max_queued is None:
            with self._db.connect() as connection:
                return connection.execute(insert, values).first()
        with self._db.transaction() as connection:
            if not room(self._db, connection, tenant):
                return None
            return connection.execute(insert, values).first()

    def _replay(self, tenant: Tenant, key: str, digest: str | None) -> Row | None:
        query = sa.select(jobs).where(jobs.c.tenant == tenant.name, jobs.c.idempotency_key == key)
        with self._db.connect() as connection:
            job = connection.execute(query).first()
        if job is not None and job.request_digest != digest:
            raise IdempotencyConflict(
                f"Idempotency-Key {brief(key)} made {job.id} from another request; "
                "use a new key for a new request"
            )
        return job

    def _next_place(self, lane: int) -> int:
        """Inserts that overlap cannot see each other, so this process counts its own."""
        with self._places_lock:
            place = self._places[lane] = self._places.get(lane, 0) + 1
        return place

    def _note_place(self, lane: int, place: int) -> None:
        with self._places_lock:
            self._places[lane] = max(self._places[lane], place)
