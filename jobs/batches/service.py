"""The operations behind the batch routes. Each finds its batch by tenant and name."""

from contextlib import suppress
from functools import partial

from ...spec.batch import (
    Batch,
    BatchCost,
    BatchPage,
    Estimate,
    EstimateRequest,
    Flags,
    JobWarnings,
    NewBatch,
    NewRows,
    Retried,
    RowFilter,
    RowPage,
    RowsTaken,
)
from ...spec.card import ModelCard
from ...spec.job import Tenant
from ...spec.jsontext import brief
from ...spec.review import Clips, RejectionPage, Reviewed, Scores, Verb
from ..db.tables import BatchRecord
from ..errors import Conflict, NotFound, StoreBroken, StoreUnavailable
from ..fleet.routing import Router
from ..fleet.wakeups import ALL_REPLICAS
from ..queue import upsampling
from ..service import JobService
from ..storage import garbage
from . import control, intake, removal, review, rows, views
from .estimate import cost_of, estimate
from .selection import select_all


class BatchService:
    def __init__(self, jobs: JobService) -> None:
        self._jobs, self._db = jobs, jobs.db

    def open(self, tenant: str, new: NewBatch) -> tuple[Batch, bool]:
        """Find or create the batch, ready for rows. Also returns whether it was created."""
        created = False
        try:
            batch = views.find(self._db, tenant, new.name)
        except NotFound:
            pool, _ = self._route(new.model, new.pool)
            created = control.create(self._db, tenant, new, pool)
            batch = views.find(self._db, tenant, new.name)
        card = control.pinned_card(self._db, batch)
        for field in ("pool", "model"):
            asked = getattr(new, field)
            if asked and not batch.has(field, asked, card):
                raise Conflict(
                    f"{field}: batch {batch.name} has {brief(getattr(batch, field))}, not "
                    f"{brief(asked)}; leave {field} out, or use another name"
                )
        control.refuse_cancelled(batch)
        if new.webhook_url not in (None, batch.webhook_url):
            control.set_webhook(self._db, batch.id, new.webhook_url)
        if new.flags:
            control.begin_submission(self._db, batch.id, new.flags)
        return self.get(tenant, new.name), created

    def add_rows(self, tenant: Tenant, name: str, new: NewRows) -> RowsTaken:
        batch = views.find(self._db, tenant.name, name)
        upsampling.require_endpoint(self._jobs.settings, (new.defaults | row for row in new.rows))
        if new.dry_run:
            return intake.preview_rows(self._db, self._jobs.texts, batch, new)
        try:
            return intake.add_rows(self._db, self._jobs.texts, tenant, batch, new)
        finally:  # Some rows may have been queued even if the call fails.
            self._announce_change(batch)

    def retry(self, tenant: Tenant, name: str, reseed: bool) -> Retried:
        batch = views.find(self._db, tenant.name, name)
        retried = intake.retry(self._db, self._jobs.texts, tenant, batch, reseed)
        self._announce_change(batch)
        return retried

    def review(self, tenant: Tenant, name: str, verb: Verb, named: Clips) -> Reviewed:
        """Reject, accept, reseed or prune the named clips. A dry run only finds their jobs."""
        db, batch = self._db, views.find(self._db, tenant.name, name)
        if named.dry_run:
            with db.connect() as connection:
                found = select_all(db, connection, batch, named)
            return Reviewed(job_ids=[clip.job_id for clip in found])
        if verb == "reject":
            return review.reject(db, batch, named)
        if verb == "accept":
            done, earlier = review.accept(db, batch, named)
            if earlier:
                intake.undo_reseeding(db, self._jobs.texts, batch, earlier)
            return done
        try:
            if verb == "prune":
                return removal.prune(db, batch, named)
            return intake.reseed(db, self._jobs.texts, tenant, batch, named)
        finally:
            self._announce_change(batch)

    def score(self, tenant: str, name: str, scores: Scores) -> Reviewed:
        return review.score(self._db, views.find(self._db, tenant, name), scores)

    def rejections(self, tenant: str, name: str, limit: int, cursor: str | None) -> RejectionPage:
        return review.rejections(self._db, views.find(self._db, tenant, name), limit, cursor)

    def warnings(self, tenant: str, name: str) -> JobWarnings:
        return rows.count_warnings(self._db, views.find(self._db, tenant, name))

    def cost(self, tenant: str, name: str) -> BatchCost:
        return cost_of(self._db, views.find(self._db, tenant, name))

    def delete(self, tenant: str, name: str) -> None:
        batch = views.find(self._db, tenant, name)
        removal.delete(self._db, batch)
        self._jobs.etas.forget(batch.pool)
        with suppress(StoreUnavailable, StoreBroken):  # Upkeep deletes the files that this leaves.
            self._db.reserve.lend_to(partial(garbage.sweep, self._db, self._jobs.store))

    def close(self, tenant: str, name: str) -> Batch:
        control.close(self._db, views.find(self._db, tenant, name).id)
        return self.get(tenant, name)

    def set_paused(self, tenant: str, name: str, paused: bool) -> Batch:
        batch = views.find(self._db, tenant, name)
        control.set_paused(self._db, batch.id, paused)
        self._announce_change(batch)
        return self.get(tenant, name)

    def cancel(self, tenant: str, name: str) -> Batch:
        batch = views.find(self._db, tenant, name)
        control.cancel(self._db, batch.id)
        self._jobs.etas.forget(batch.pool)
        return self.get(tenant, name)

    def hold(self, tenant: str, name: str, holder: str, seconds: float) -> None:
        control.hold(self._db, views.find(self._db, tenant, name).id, holder, seconds)

    def flags(self, tenant: str, name: str, finished: bool = False) -> Flags | None:
        return views.flags_of(self._db, views.find(self._db, tenant, name), finished)

    def get(self, tenant: str, name: str) -> Batch:
        return views.find_and_show(self._db, tenant, name)

    def list(self, tenant: str | None, limit: int, cursor: str | None) -> BatchPage:
        return views.page(self._db, tenant, limit, cursor)

    def rows(
        self,
        tenant: str,
        name: str,
        only: RowFilter,
        limit: int,
        cursor: str | None,
        base_url: str,
    ) -> RowPage:
        batch = views.find(self._db, tenant, name)
        show_job = partial(self._jobs.show, base_url=base_url)

        def link_to(key: str) -> str:
            return self._jobs.links.sign(key, base_url).url

        return rows.row_page(self._db, batch, only, limit, cursor, show_job, link_to)

    def estimate(self, tenant: str, asked: EstimateRequest) -> Estimate:
        pool, card = self._route(asked.model, asked.pool)
        return estimate(self._db, tenant, pool, card, asked)

    def _route(self, model: str | None, pool: str | None) -> tuple[str, ModelCard | None]:
        return Router(self._db).route(model, pool)

    def _announce_change(self, batch: BatchRecord) -> None:
        """Refresh the pool's estimates, and wake its idle replicas."""
        self._jobs.etas.forget(batch.pool)
        self._jobs.announcer.announce(batch.pool, ALL_REPLICAS)
