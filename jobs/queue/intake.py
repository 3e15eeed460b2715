"""Accepts a job: finds its pool, checks the request and the tenant's limits, and stores it."""

import hashlib
import threading
import time
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple
from weakref import WeakKeyDictionary

import sqlalchemy as sa

from ...spec.job import PRIORITIES, Tenant
from ...spec.jsontext import brief
from ...spec.prompts import needs_upsampling
from ...spec.request import JobRequest
from ..auth import tokens
from ..db.database import Database, greatest, now
from ..db.lanes import last_place
from ..db.tables import JobRecord, has_status, jobs, lanes, view_inputs
from ..db.texts import TextStore, to_json
from ..errors import Forbidden, IdempotencyConflict, QueueFull
from ..fleet.routing import Router
from ..stats.budgets import require_budget
from ..storage import uploads
from .new_jobs import NewJob, forecast
from .scheduling import open_lane

_RETRY_AFTER_SECONDS = 5
# A queue up to this length is counted at every submission. The count of a longer one is reused
# for a while, plus the jobs added since. That count can be too high, but never too low.
ALWAYS_COUNTED = 1000
COUNT_SECONDS = 1.0

_OF_TENANT = sa.select(jobs.c.created_at).where(
    jobs.c.tenant == sa.bindparam("tenant"), has_status("queued")
)
_QUEUED = sa.select(sa.func.count(), now()).select_from(
    _OF_TENANT.limit(sa.bindparam("most", type_=sa.Integer)).subquery()
)
_QUEUED_SINCE = sa.select(sa.func.count()).select_from(
    _OF_TENANT.where(jobs.c.created_at >= sa.bindparam("since")).subquery()
)


class _CachedCount(NamedTuple):
    """The number of a tenant's queued jobs at one moment."""

    jobs: int
    taken_at: datetime
    fresh_until: float


COUNTS = WeakKeyDictionary[Database, dict[Tenant, _CachedCount]]()


class TokenCharge(NamedTuple):
    """What a job takes from the token that it is submitted with."""

    token_id: str
    gpu_seconds: float


class _LaneName(NamedTuple):
    pool: str
    priority: str
    tenant: str


def room(db: Database, connection: sa.Connection, tenant: Tenant) -> int | None:
    """Return how many more jobs the tenant may queue in this transaction, or None for any."""
    if tenant.max_queued is None:
        return None
    db.lock(connection, f"tenant {tenant.name}")
    counts = COUNTS.setdefault(db, {})
    started = time.monotonic()
    cached = counts.get(tenant)
    if cached and started < cached.fresh_until:
        since = {"tenant": tenant.name, "since": cached.taken_at}
        newer: int = connection.execute(_QUEUED_SINCE, since).scalar_one()
        return max(tenant.max_queued - cached.jobs - newer, 0)
    queued: int
    queued, moment = connection.execute(
        _QUEUED, {"tenant": tenant.name, "most": tenant.max_queued}
    ).one()
    if queued > ALWAYS_COUNTED:
        # A slow count is kept longer, so that counting takes at most a twentieth of the time.
        fresh_seconds = max(COUNT_SECONDS, 20 * (time.monotonic() - started))
        counts[tenant] = _CachedCount(queued, moment, time.monotonic() + fresh_seconds)
    return tenant.max_queued - queued


class Intake:
    """Accepts single jobs. The rows of batches go through batches/intake.py."""

    def __init__(self, db: Database, texts: TextStore) -> None:
        self._db, self._texts = db, texts
        self.router = Router(db)
        self._last_places: dict[_LaneName, int] = {}
        self._places_lock = threading.Lock()
        self._insert = _insert_statement(db)

    def accept(
        self,
        request: JobRequest,
        tenant: Tenant,
        *,
        idempotency_key: str | None = None,
        retry_of: str | None = None,
        warnings: Sequence[str] = (),
        awaited_seconds: float | None = None,
        observed: bool = False,
        charge: TokenCharge | None = None,
    ) -> JobRecord:
        """Commit a new job, or return the one that has this `idempotency_key` or `retry_of`."""
        if idempotency_key is not None and charge:
            # A token must not be able to replay, and so read, another caller's job.
            idempotency_key = f"{idempotency_key}\n{charge.token_id}"
        if earlier := self._find_earlier(request, tenant, idempotency_key, retry_of):
            return earlier

        new = self._prepare(request.with_seed(), tenant, observed)
        new.intake_warnings = tuple(warnings)
        new.retry_of = retry_of
        if idempotency_key is not None:
            new.idempotency_key = idempotency_key
            new.request_digest = _digest_of(request)
        if charge:
            new.token_id = charge.token_id
        if tenant.max_gpu_hours is not None:
            with self._db.connect() as connection:
                require_budget(connection, tenant)

        insert = self._insert
        if awaited_seconds is not None:
            insert = insert.values(awaited_until=now(awaited_seconds))
        if request.expires_after is not None:
            insert = insert.values(start_by=now(request.expires_after))
        if job := self._insert_in_lane(insert, new, tenant, charge):
            return job
        # Either a concurrent call has made the job, or the tenant's queue is full.
        if earlier := self._find_earlier(request, tenant, idempotency_key, retry_of):
            return earlier
        raise QueueFull(
            f"Tenant {tenant.name} has {tenant.max_queued} jobs queued, which is its limit; "
            "submit again when some have started",
            _RETRY_AFTER_SECONDS,
        )

    def _prepare(self, request: JobRequest, tenant: Tenant, observed: bool) -> NewJob:
        """Route and check the request, and return the job that it makes."""
        if PRIORITIES.index(request.priority) < PRIORITIES.index(tenant.max_priority):
            raise Forbidden(
                f"priority: {brief(request.priority)} is above the limit of tenant {tenant.name}; "
                f"use {brief(tenant.max_priority)}"
            )
        pool, card = self.router.route(request.model, request.pool)
        needs = forecast(request, card, uploads.sources_for(self._db, tenant.name, request))
        if not observed:
            uploads.require(self._db, tenant.name, set(needs.inputs.values()))
        new = NewJob(
            pool=pool,
            priority=request.priority,
            tenant=tenant.name,
            request=self._texts.pack(request.model_dump(mode="json", exclude_unset=True)),
            forecast=needs,
            webhook_url=request.webhook_url,
        )
        if needs_upsampling(request):
            new.upsampling_key = new.id
        return new

    def _insert_in_lane(
        self, insert: sa.Insert, new: NewJob, tenant: Tenant, charge: TokenCharge | None
    ) -> JobRecord | None:
        """Insert the job, and make its lane first if there is none."""
        lane = _LaneName(new.pool, new.priority, new.tenant)
        if lane not in self._last_places:
            open_lane(self._db, *lane)
        try:
            job = self._insert_within_limits(insert, new, lane, tenant, charge)
        except sa.exc.IntegrityError:  # A backup from before the lane was made has been restored.
            open_lane(self._db, *lane)
            job = self._insert_within_limits(insert, new, lane, tenant, charge)
        if job is not None:
            with self._places_lock:
                self._last_places[lane] = max(self._last_places[lane], job.place)
        return job

    def _insert_within_limits(
        self,
        insert: sa.Insert,
        new: NewJob,
        lane: _LaneName,
        tenant: Tenant,
        charge: TokenCharge | None,
    ) -> JobRecord | None:
        """Insert the job. Returns None if the queue is full, or another job has its unique key."""
        of_views = new.view_inputs()
        needs_transaction = tenant.max_queued is not None or charge is not None or of_views
        opening = self._db.transaction() if needs_transaction else self._db.connect()
        with opening as connection:
            if room(self._db, connection, tenant) == 0:
                return None
            position = {
                "lane_pool": lane.pool,
                "lane_priority": lane.priority,
                "lane_tenant": lane.tenant,
                "least_place": self._next_place(lane),
            }
            row = connection.execute(insert, new.columns() | position).first()
            if row is None:
                return None
            if of_views:
                connection.execute(view_inputs.insert(), of_views)
            if charge:
                tokens.spend_on_job(connection, charge.token_id, charge.gpu_seconds)
            return JobRecord.of(row)

    def _find_earlier(
        self, request: JobRequest, tenant: Tenant, idempotency_key: str | None, retry_of: str | None
    ) -> JobRecord | None:
        """Return the job that an earlier call has made. Refuses a key used for another request."""
        if retry_of is not None:
            return self._find(tenant, jobs.c.retry_of == retry_of)
        if idempotency_key is None:
            return None
        job = self._find(tenant, jobs.c.idempotency_key == idempotency_key)
        if job and not self._was_made_from(job, request):
            key_as_sent = idempotency_key.partition("\n")[0]
            raise IdempotencyConflict(
                f"Idempotency-Key {brief(key_as_sent)} made {job.id} from another request; "
                "use a new key for a new request"
            )
        return job

    def _find(self, tenant: Tenant, condition: sa.ColumnElement[bool]) -> JobRecord | None:
        query = sa.select(jobs).where(jobs.c.tenant == tenant.name, condition)
        with self._db.connect() as connection:
            row = connection.execute(query).first()
        return JobRecord.of(row) if row else None

    def _was_made_from(self, job: JobRecord, request: JobRequest) -> bool:
        """Return whether the job was submitted with this same request."""
        if job.request_digest != _digest_of(request):
            return False
        # A digest leaves out defaults, yet naming one can matter: `speedup: none` overrides the
        # pool's choice. So both requests must also name the same fields.
        stored = self._texts.unpack(job.request, job.request_negative)
        named_before = {name for name, value in stored.items() if value is not None}
        named_now = set(request.model_dump(exclude_unset=True, exclude_none=True))
        return named_before - {"seed"} == named_now - {"seed"}

    def _next_place(self, lane: _LaneName) -> int:
        """Return a place behind all that this process has given out in the lane.

        The database cannot do this alone, since concurrent inserts do not see each other.
        """
        with self._places_lock:
            place = self._last_places.get(lane, 0) + 1
            self._last_places[lane] = place
        return place


def _insert_statement(db: Database) -> sa.Insert:
    """Return the statement that appends a job to a lane of single jobs."""
    # The statement finds the lane by name. After a restore, a remembered id could be another's.
    lane = lanes.alias()
    lane_id = (
        sa.select(lane.c.id)
        .where(
            lane.c.pool == sa.bindparam("lane_pool"),
            lane.c.priority == sa.bindparam("lane_priority"),
            lane.c.tenant == sa.bindparam("lane_tenant"),
            lane.c.batch == sa.literal_column("''"),
        )
        .scalar_subquery()
    )
    place = greatest(last_place(lane_id) + 1, sa.bindparam("least_place", type_=sa.BigInteger))
    insert = db.insert(jobs).values(created_at=now(), lane_id=lane_id, place=place)
    return insert.on_conflict_do_nothing().returning(jobs)


def _digest_of(request: JobRequest) -> str:
    body = to_json(request.model_dump(mode="json", exclude_defaults=True))
    return hashlib.sha256(body.encode()).hexdigest()
