"""The job layer as the routes call it. A `tenant` of None is an admin, who sees all jobs."""

import asyncio
import builtins
import io
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..spec.actions import Actions
from ..spec.errors import CannotServe
from ..spec.filters import JobFilter
from ..spec.job import ACTIONS, UNFINISHED, VIDEO, Job, JobPage, Pool, Tenant
from ..spec.jsontext import brief
from ..spec.models import Models, describe
from ..spec.request import JobRequest
from ..spec.upload import ATTACHMENT_PATTERN
from .db import schema
from .db.database import open_database
from .db.tables import JobRecord, StoredArtifact
from .db.texts import TextStore
from .errors import (
    Conflict,
    DatabaseUnavailable,
    NotFound,
    StoreBroken,
    StoreUnavailable,
    Unavailable,
)
from .fleet import pools, replicas
from .fleet.wakeups import Announcer
from .queue import hang_ups, transitions, upsampling, views
from .queue.eta import EtaEstimator
from .queue.intake import Intake, TokenCharge
from .queue.long_polls import Waiters
from .settings import Settings
from .storage import marker, uploads
from .storage.links import Links
from .storage.store import FolderStore, open_store


class JobService:
    """The operations behind the job routes. It is safe to share between threads.

    `base_url` is the API's address as the caller reached it.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.db = open_database(settings)
        self.store = open_store(settings)
        self.links = Links(settings, self.db, self.store)
        self.waiters = Waiters(self.db)
        self.texts = TextStore(self.db)
        self._intake = Intake(self.db, self.texts)
        self.router = self._intake.router
        self.etas = EtaEstimator(self.db)
        self.announcer = Announcer(settings, self.db)
        self._prepared = False

    def prepare(self) -> None:
        """Check the schema and mark the store as the one that workers must share."""
        if not self._prepared:
            schema.require_current(self.db)
            marker.adopt_store(self.db, self.store, force=not self.settings.database_url)
            self._prepared = True

    def close(self) -> None:
        self.announcer.close()
        self.db.close()

    def submit(
        self,
        request: JobRequest,
        tenant: Tenant,
        *,
        idempotency_key: str | None = None,
        retry_of: str | None = None,
        base_url: str | None = None,
        warnings: Sequence[str] = (),
        while_awaited: bool = False,
        observed: bool = False,
        charge: TokenCharge | None = None,
    ) -> Job:
        """Queue a job, or return the one that already has this `idempotency_key` or `retry_of`.

        With `while_awaited`, the job is cancelled unless `attend` keeps it alive. `observed` says
        that its input is an observation which the caller has stored, and not an upload.
        """
        upsampling.require_endpoint(self.settings, [dict(request)])
        job = self._intake.accept(
            request,
            tenant,
            idempotency_key=idempotency_key,
            retry_of=retry_of,
            warnings=warnings,
            awaited_seconds=self.settings.lease_seconds if while_awaited else None,
            observed=observed,
            charge=charge,
        )
        if job.status == "queued":
            self.announcer.announce(job.pool)
        return self.show(job, base_url)

    def get(self, job_id: str, tenant: str | None, *, base_url: str | None = None) -> Job:
        return self.show(views.find(self.db, job_id, tenant), base_url)

    async def wait(
        self, job_id: str, tenant: str | None, seconds: float, *, base_url: str | None = None
    ) -> Job:
        """Return the job when it ends, or after `seconds`. This holds no thread or connection."""
        job = await asyncio.to_thread(self.get, job_id, tenant, base_url=base_url)
        if job.finished or seconds <= 0:
            return job
        await self.waiters.until_ended(job_id, seconds)
        return await asyncio.to_thread(self.get, job_id, tenant, base_url=base_url)

    async def attend(self, job_ids: Sequence[str], urgent: bool = False) -> None:
        """Keep awaited jobs alive, also through an outage, until all end or the API stops."""
        lease = self.settings.lease_seconds
        while not self.waiters.dismissed:
            # The wait comes first, since a renewal locks the row and a claim skips a locked row.
            await self.waiters.until_ended(job_ids[0], lease / 4, urgent)
            with suppress(DatabaseUnavailable):
                job_ids = await asyncio.to_thread(hang_ups.renew, self.db, job_ids, lease)
                if not job_ids:
                    return

    def list(
        self,
        tenant: str | None,
        *,
        limit: int = 20,
        cursor: str | None = None,
        base_url: str | None = None,
        **filters: object,
    ) -> JobPage:
        """Return a page of jobs, newest first. `filters` are fields of `JobFilter`."""
        only = JobFilter.model_validate(filters)
        rows, next_cursor = views.page(self.db, tenant, only, limit, cursor)
        return JobPage(data=[self.show(row, base_url) for row in rows], next_cursor=next_cursor)

    def cancel(self, job_id: str, tenant: str | None, *, base_url: str | None = None) -> Job:
        """Cancel a job. Raises `Conflict` if it has already succeeded or failed."""
        job = views.find(self.db, job_id, tenant)
        if job.status in UNFINISHED:
            transitions.cancel(self.db, job_id)
            self.etas.forget(job.pool)
            job = views.find(self.db, job_id, tenant)
        if job.status != "cancelled":
            raise Conflict(f"Job {job_id} has already {job.status}; DELETE removes it")
        return self.show(job, base_url)

    def delete(self, job_id: str, tenant: str | None) -> None:
        """Remove a job in any state, with its files."""
        job = views.find(self.db, job_id, tenant)

        def delete_with_files() -> None:
            prefixes = transitions.delete(self.db, [job_id])
            # Upkeep deletes them when the store is back.
            with suppress(StoreUnavailable, StoreBroken):
                for prefix in prefixes:
                    self.store.delete_prefix(prefix)

        self.db.reserve.lend_to(delete_with_files)
        self.etas.forget(job.pool)

    def find_artifact(self, job_id: str, tenant: str | None, name: str) -> StoredArtifact:
        """Return the record of one of a job's files, or raise an error that says why it has
        none."""
        job = views.find(self.db, job_id, tenant)
        if job.status in UNFINISHED:
            raise Conflict(f"Job {job_id} is {job.status}; wait with GET /jobs/{job_id}?wait=30")
        if job.status != "succeeded":
            raise Conflict(f"Job {job_id} has no {name[:60]}: its status is {job.status}")
        if name not in job.files:
            raise NotFound(
                f"Job {job_id} has no artifact {brief(name)}, only {', '.join(job.files)}"
            )
        return job.files[name]

    def artifact(self, job_id: str, tenant: str | None, name: str = VIDEO) -> Path | str:
        """Return the artifact's file, or a presigned URL for it."""
        key = self.find_artifact(job_id, tenant, name)["key"]
        if not isinstance(self.store, FolderStore):
            return self.links.sign(key).url
        if not self.store.exists(key):
            raise NotFound(f"The {name} of job {job_id} is no longer in the storage folder")
        return self.store.path(key)

    def actions(self, job_id: str, tenant: str | None) -> Actions:
        key = self.find_artifact(job_id, tenant, ACTIONS)["key"]
        file = io.BytesIO()
        if not self.store.get(key, file):
            raise NotFound(f"The actions of job {job_id} are no longer in the storage")
        return Actions.model_validate_json(file.getvalue())

    def upload(self, upload_id: str, tenant: str | None) -> Path | str:
        """Return the upload's file, or a presigned URL that downloads it."""
        key = None
        if uploads.is_id(upload_id) or re.fullmatch(ATTACHMENT_PATTERN, upload_id):
            key = uploads.keys_of(self.db, [upload_id], tenant).get(upload_id)
        if key is None or not self.store.exists(key):
            raise NotFound(f"There is no upload {brief(upload_id)}; it may have expired")
        if isinstance(self.store, FolderStore):
            return self.store.path(key)
        url, _ = self.store.presign(key, self.settings.url_seconds, save_as=upload_id)
        return url

    def signed_file(self, key: str, expires: int, signature: str) -> Path:
        """Check a link that this service has signed, and return its file."""
        return self.links.follow(key, expires, signature)

    def check_database(self) -> None:
        """Raise `Unavailable` or `Broken` unless the database can be read and written."""
        schema.require_usable(self.db)
        self.db.require_writable()

    def check_store(self) -> None:
        """Raise `Unavailable` or `Broken` unless the store answers and holds our clips."""
        try:
            self.prepare()
        except CannotServe as error:
            raise Unavailable(error.message) from None
        if not marker.is_marked(self.db, self.store):
            raise StoreUnavailable(
                f"The storage {self.store.location} has lost its contents; restore it, or restart "
                "the API to use it as it is"
            )

    def check_workers(self) -> None:
        """Raise `Unavailable` unless a replica is ready."""
        if cause := replicas.why_none_is_ready(self.db):
            raise Unavailable(cause)

    def pools(self) -> builtins.list[Pool]:
        return pools.describe(self.db)

    def models(self) -> Models:
        """Describe the model of each pool."""
        upload_limit = self.settings.max_upload_bytes
        found = []
        for pool in self.pools():
            _, card = self.router.route(None, pool.name)
            if card:
                found.append(describe(pool.name, card, pool.replicas, upload_limit))
        return Models(data=found)

    def show(self, job: JobRecord, base_url: str | None) -> Job:
        """Return the job as the API shows it."""
        return views.show(job, self.texts, self.etas, self.links, base_url)
