"""The operations behind the batch routes. Each finds its batch by tenant and name."""

from collections.abc import Collection
from functools import partial

from ...spec.batch import (
    Batch,
    BatchPage,
    Estimate,
    EstimateRequest,
    Flags,
    NewBatch,
    NewRows,
    Outcome,
    Retried,
    RowPage,
    RowsTaken,
)
from ...spec.card import ModelCard
from ...spec.job import Tenant
from ...spec.jsontext import brief
from ..db.tables import BatchRecord
from ..errors import Conflict, NotFound
from ..fleet.routing import Router
from ..service import JobService
from . import control, intake, views
from .estimate import estimate

# More replicas than any pool has, so that every idle one is woken.
_WAKE_ALL = 1024


class BatchService:
    def __init__(self, jobs: JobService) -> None:
        self._jobs, self._db = jobs, jobs.db

    def open(self, tenant: str, new: NewBatch) -> tuple[Batch, bool]:
        """Find or create the batch, ready for rows. Also returns whether it was created."""
        try:
            batch, made = views.find(self._db, tenant, new.name), False
        except NotFound:
            made = control.create(self._db, tenant, new, self._route(new.model, new.pool)[0])
            batch = views.find(self._db, tenant, new.name)
        for field in ("pool", "model"):
            if (asked := getattr(new, field)) and asked != getattr(batch, field):
                raise Conflict(
                    f"{field}: batch {batch.name} has {brief(getattr(batch, field))}, not "
                    f"{brief(asked)}; leave {field} out, or use another name"
                )
        control.refuse_cancelled(batch)
        control.pinned_card(self._db, batch)
        if new.webhook_url not in (None, batch.webhook_url):
            control.set_webhook(self._db, batch.id, new.webhook_url)
        if new.flags:
            control.set_flags(self._db, batch.id, new.flags)
        return self.get(tenant, new.name), made

    def add_rows(self, tenant: Tenant, name: str, new: NewRows) -> RowsTaken:
        batch = views.find(self._db, tenant.name, name)
        if new.dry_run:
            return intake.preview_rows(self._db, self._jobs.texts, batch, new)
        try:
            return intake.add_rows(self._db, self._jobs.texts, tenant, batch, new)
        finally:  # Some rows may have been queued even if the call fails.
            self._changed(batch)

    def retry(self, tenant: Tenant, name: str, reseed: bool) -> Retried:
        batch = views.find(self._db, tenant.name, name)
        retried = intake.retry(self._db, self._jobs.texts, tenant, batch, reseed)
        self._changed(batch)
        return retried

    def close(self, tenant: str, name: str) -> Batch:
        control.close(self._db, views.find(self._db, tenant, name).id)
        return self.get(tenant, name)

    def set_paused(self, tenant: str, name: str, paused: bool) -> Batch:
        batch = views.find(self._db, tenant, name)
        control.set_paused(self._db, batch.id, paused)
        self._changed(batch)
        return self.get(tenant, name)

    def cancel(self, tenant: str, name: str) -> Batch:
        batch = views.find(self._db, tenant, name)
        control.cancel(self._db, batch.id)
        self._jobs.etas.forget(batch.pool)
        return self.get(tenant, name)

    def hold(self, tenant: str, name: str, seconds: float) -> None:
        control.hold(self._db, views.find(self._db, tenant, name).id, seconds)

    def flags(self, tenant: str, name: str) -> Flags | None:
        return views.flags_of(self._db, views.find(self._db, tenant, name))

    def get(self, tenant: str, name: str) -> Batch:
        return views.find_and_show(self._db, tenant, name)

    def list(self, tenant: str | None, limit: int, cursor: str | None) -> BatchPage:
        return views.page(self._db, tenant, limit, cursor)

    def rows(
        self,
        tenant: str,
        name: str,
        outcomes: Collection[Outcome],
        limit: int,
        cursor: str | None,
        base_url: str,
    ) -> RowPage:
        batch = views.find(self._db, tenant, name)
        show_job = partial(self._jobs.show, base_url=base_url)
        return views.row_page(self._db, batch, outcomes, limit, cursor, show_job)

    def estimate(self, tenant: str, asked: EstimateRequest) -> Estimate:
        return estimate(self._db, tenant, *self._route(asked.model, asked.pool), asked.requests)

    def _route(self, model: str | None, pool: str | None) -> tuple[str, ModelCard | None]:
        return Router(self._db).route(model, pool)

    def _changed(self, batch: BatchRecord) -> None:
        self._jobs.etas.forget(batch.pool)
        self._jobs.announcer.announce(batch.pool, _WAKE_ALL)
