"""Accepts a job: finds its pool, checks the request and the tenant's limits, and stores it."""

import hashlib
import secrets
import threading
import time
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import sqlalchemy as sa

from ...spec.admission import size_of_job
from ...spec.card import ModelCard
from ...spec.cost import flops
from ...spec.job import PRIORITIES, Tenant
from ...spec.jsontext import brief
from ...spec.prompts import needs_upsampling
from ...spec.request import JobRequest
from ...spec.resolve import check_without_card, resolve
from ...spec.upload import INPUT_NAMES, Sources
from ..auth import tokens
from ..db.database import Database, Row, greatest, now
from ..db.lanes import SET_ASIDE, last_place
from ..db.tables import JobRecord, has_status, jobs, lanes
from ..db.texts import Texts, to_json
from ..errors import Forbidden, IdempotencyConflict, QueueFull
from ..fleet.routing import Router
from ..stats.budgets import require_budget
from ..storage import uploads
from .scheduling import open_lane

_RETRY_AFTER_SECONDS = 5
# A queue up to this length is counted at every submission. The count of a longer one is reused
# for a while, with the jobs added since. That can only err towards refusing.
_ALWAYS_COUNTED = 1000
_COUNT_SECONDS = 1.0

_OF_TENANT = sa.select(jobs.c.created_at).where(
    jobs.c.tenant == sa.bindparam("tenant"), has_status("queued")
)
_QUEUED = sa.select(sa.func.count(), now()).select_from(
    _OF_TENANT.limit(sa.bindparam("most", type_=sa.Integer)).subquery()
)
_QUEUED_SINCE = sa.select(sa.func.count()).select_from(
    _OF_TENANT.where(jobs.c.created_at >= sa.bindparam("since")).subquery()
)


class _Count(NamedTuple):
    jobs: int
    taken_at: datetime
    good_until: float


_COUNTS = WeakKeyDictionary[Database, dict[Tenant, _Count]]()


class TokenCharge(NamedTuple):
    """What a job takes from the token that it is submitted with."""

    token_id: str
    gpu_seconds: float


class _LaneName(NamedTuple):
    pool: str
    priority: str
    tenant: str


def new_job_id() -> str:
    """A new id. Ids sort by age, which breaks ties and keeps inserts at one end of the index."""
    return f"job_{time.time_ns() // 1000:014x}{secrets.token_hex(7)}"


def forecast(request: JobRequest, card: ModelCard | None, sources: Sources) -> dict[str, Any]:
    """The job's columns that follow from its request. Refuses a request that cannot run."""
    given = dict.fromkeys(INPUT_NAMES) | request.inputs | {"release": request.release}
    if card is None:
        check_without_card(request, sources)
        unknown = dict.fromkeys(("work", "need_tokens", "need_pixels", "warnings"))
        chained = request.action_mode or request.controls or request.num_video_frames_per_chunk
        return {**given, "steps": None if chained else request.num_inference_steps, **unknown}
    recipe = resolve(request, card, sources)
    size = size_of_job(card.architecture, recipe)
    return {
        **given,
        "steps": recipe.steps,
        "work": flops(recipe, card),
        "need_tokens": size.tokens,
        "need_pixels": size.pixels,
        "warnings": list(recipe.warnings) or None,
    }


def room(db: Database, connection: sa.Connection, tenant: Tenant) -> int | None:
    """How many more jobs the tenant may queue in this transaction; None if it has no limit."""
    if tenant.max_queued is None:
        return None
    db.lock(connection, f"tenant {tenant.name}")
    counts, started = _COUNTS.setdefault(db, {}), time.monotonic()
    if (earlier := counts.get(tenant)) and started < earlier.good_until:
        since = {"tenant": tenant.name, "since": earlier.taken_at}
        newer: int = connection.execute(_QUEUED_SINCE, since).scalar_one()
        return max(tenant.max_queued - earlier.jobs - newer, 0)
    queued: int
    queued, moment = connection.execute(
        _QUEUED, {"tenant": tenant.name, "most": tenant.max_queued}
    ).one()
    if queued > _ALWAYS_COUNTED:
        # Counting never takes more than a twentieth of the time.
        good_for = max(_COUNT_SECONDS, 20 * (time.monotonic() - started))
        counts[tenant] = _Count(queued, moment, time.monotonic() + good_for)
    return tenant.max_queued - queued


class Intake:
    def __init__(self, db: Database, texts: Texts) -> None:
        self._db, self._texts = db, texts
        self.router = Router(db)
        self._places: dict[_LaneName, int] = {}
        self._places_lock = threading.Lock()
        # The insert looks up its own lane. After a restore, a remembered id could be another's.
        own = lanes.alias()
        lane_id = (
            sa.select(own.c.id)
            .where(*(own.c[name] == sa.bindparam(f"lane_{name}") for name in _LaneName._fields))
            .where(own.c.batch == sa.literal_column("''"))
            .scalar_subquery()
        )
        least, aside = (sa.bindparam(name, type_=sa.BigInteger) for name in ("least", "aside"))
        place = greatest(last_place(lane_id) + 1, least) - aside
        insert = db.insert(jobs).values(
            status="queued", created_at=now(), lane_id=lane_id, place=place
        )
        self._insert = insert.on_conflict_do_nothing().returning(jobs)

    def accept(
        self,
        request: JobRequest,
        tenant: Tenant,
        key: str | None = None,
        warnings: Sequence[str] = (),
        awaited_seconds: float | None = None,
        observed: bool = False,
        charge: TokenCharge | None = None,
    ) -> JobRecord:
        """Commit a new job, or find the one that this idempotency key has made."""
        digest = None
        if key is not None:
            if charge:  # A token must not be able to replay, and so read, another caller's job.
                key = f"{key}\n{charge.token_id}"
            body = to_json(request.model_dump(mode="json", exclude_defaults=True))
            digest = hashlib.sha256(body.encode()).hexdigest()
            if earlier := self._replay(tenant, key, digest, request):
                return JobRecord.of(earlier)
        values = self._values(request.with_seed(), tenant, observed)
        if tenant.max_gpu_hours is not None:
            with self._db.connect() as connection:
                require_budget(connection, tenant)
        values |= {"idempotency_key": key, "request_digest": digest}
        values["token_id"] = charge.token_id if charge else None
        values["warnings"] = [*warnings, *(values["warnings"] or ())] or None
        values["intake_warnings"] = list(warnings) or None
        insert = self._insert
        if awaited_seconds is not None:
            insert = insert.values(awaited_until=now(awaited_seconds))
        if request.expires_after is not None:
            insert = insert.values(start_by=now(request.expires_after))
        if job := self._insert_in_lane(insert, values, tenant, charge):
            return JobRecord.of(job)
        if key is not None and (earlier := self._replay(tenant, key, digest, request)):
            return JobRecord.of(earlier)
        raise QueueFull(
            f"Tenant {tenant.name} has {tenant.max_queued} jobs queued, which is its limit; "
            "submit again when some have started",
            _RETRY_AFTER_SECONDS,
        )

    def _values(self, request: JobRequest, tenant: Tenant, observed: bool) -> dict[str, Any]:
        if PRIORITIES.index(request.priority) < PRIORITIES.index(tenant.max_priority):
            raise Forbidden(
                f"priority: {brief(request.priority)} is above the limit of tenant {tenant.name}; "
                f"use {brief(tenant.max_priority)}"
            )
        pool, card = self.router.route(request.model, request.pool)
        known = forecast(request, card, uploads.sources_for(self._db, tenant.name, request))
        if not observed:
            uploads.require(self._db, tenant.name, set(request.inputs.values()))
        document, negative = self._texts.pack(request.model_dump(mode="json", exclude_unset=True))
        return known | {
            "id": (job_id := new_job_id()),
            "upsampling": job_id if needs_upsampling(request) else None,
            "aside": SET_ASIDE if needs_upsampling(request) else 0,
            "pool": pool,
            "priority": request.priority,
            "tenant": tenant.name,
            "request": document,
            "request_negative": negative,
            "webhook_url": request.webhook_url,
        }

    def _insert_in_lane(
        self, insert: sa.Insert, values: dict[str, Any], tenant: Tenant, charge: TokenCharge | None
    ) -> Row | None:
        lane = _LaneName(*(values[name] for name in _LaneName._fields))
        if lane not in self._places:
            open_lane(self._db, *lane)
        values = values | {f"lane_{name}": value for name, value in lane._asdict().items()}
        store = partial(self._insert_within_limits, insert, values, tenant, charge, lane)
        try:
            job = store()
        except sa.exc.IntegrityError:  # A backup from before the lane was made has been restored.
            open_lane(self._db, *lane)
            job = store()
        if job is not None:
            with self._places_lock:
                self._places[lane] = max(self._places[lane], job.place)
        return job

    def _insert_within_limits(
        self,
        insert: sa.Insert,
        values: dict[str, Any],
        tenant: Tenant,
        charge: TokenCharge | None,
        lane: _LaneName,
    ) -> Row | None:
        opening = (
            self._db.connect if tenant.max_queued is None and not charge else self._db.transaction
        )
        with opening() as connection:
            if room(self._db, connection, tenant) == 0:
                return None
            job = connection.execute(insert, values | {"least": self._next_place(lane)}).first()
            if job and charge:
                tokens.spend_on_job(connection, *charge)
            return job

    def _replay(
        self, tenant: Tenant, key: str, digest: str | None, request: JobRequest
    ) -> Row | None:
        query = sa.select(jobs).where(jobs.c.tenant == tenant.name, jobs.c.idempotency_key == key)
        with self._db.connect() as connection:
            job = connection.execute(query).first()
        if job is not None and (job.request_digest != digest or self._names_differ(job, request)):
            sent = key.partition("\n")[0]
            raise IdempotencyConflict(
                f"Idempotency-Key {brief(sent)} made {job.id} from another request; "
                "use a new key for a new request"
            )
        return job

    def _names_differ(self, job: Row, request: JobRequest) -> bool:
        """Whether only one of the two requests names some field.

        A digest leaves out defaults. But `speedup: none`, for one, overrides its pool's choice.
        """
        stored = self._texts.unpack(job.request, job.request_negative)
        named = {name for name, value in stored.items() if value is not None}
        asked = request.model_dump(exclude_unset=True, exclude_none=True)
        return named - {"seed"} != asked.keys() - {"seed"}

    def _next_place(self, lane: _LaneName) -> int:
        """Concurrent inserts cannot see each other's places, so this process numbers its own."""
        with self._places_lock:
            place = self._places[lane] = self._places.get(lane, 0) + 1
        return place
