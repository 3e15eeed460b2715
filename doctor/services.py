"""Checks of the database, Redis and the store, ending with a clip that plays from a signed link."""

import io
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import numpy as np
from fastapi import FastAPI

from ..api import public
from ..api.admission import Admission
from ..api.capacity import ApiCapacity
from ..api.server import HttpServer, listen, url_of
from ..jobs.auth.address_guard import is_loopback
from ..jobs.db import schema
from ..jobs.db.database import Database, open_database
from ..jobs.errors import StoreBroken
from ..jobs.fleet.wakeups import celery_app
from ..jobs.service import JobService
from ..jobs.settings import Settings
from ..jobs.storage import marker
from ..jobs.storage.links import Links
from ..jobs.storage.s3 import S3Store
from ..jobs.storage.store import FolderStore, Store, attempt_prefix, open_store
from ..media.mp4 import Mp4Writer
from ..spec.errors import ReelqError
from .findings import Concern, Fault, Finding, Skipped, run_check
from .machine import nearest_existing

_LINK_SECONDS = 15


class ServiceChecks:
    """The checks of the services. They migrate nothing, and delete the one clip they store."""

    def __init__(self, settings: Settings, api_url: str | None) -> None:
        self.db: Database | None = None
        """Set once the database has passed."""
        self._settings, self._api_url = settings, settings.public_url or api_url
        self._store: Store | None = None
        self._is_new = not (settings.database_url or settings.sqlite_path.exists())
        self._prefix = attempt_prefix(f"doctor-{secrets.token_hex(4)}", 0)
        self._key, self._clip = f"{self._prefix}mp4", b""
        self._cleanup = ExitStack()

    def run(self) -> Iterator[Finding]:
        database = "Check REELQ_DATABASE_URL or --data-dir, and that the server is running"
        redis = "Check REELQ_REDIS_URL. For a private certificate authority, add ?ssl_ca_certs=FILE"
        store = "Check REELQ_STORAGE_URL, the AWS_* variables, the bucket and its policy"
        with self._cleanup:
            yield run_check("database", self._database, database)
            yield run_check("redis", self._redis, redis)
            yield run_check("store", self._storage, store)
            yield run_check("link", self._link, self._link_remedy)

    def _database(self) -> str:
        folder = self._settings.data_dir
        if self._is_new:  # Try a temporary data folder on the same disk, to leave nothing behind.
            trial = tempfile.TemporaryDirectory(prefix=".reelq-", dir=nearest_existing(folder))
            trial_folder = Path(self._cleanup.enter_context(trial))
            self._settings = self._settings.model_copy(update={"data_dir": trial_folder})
        db = self._cleanup.enter_context(closing(open_database(self._settings)))
        if self._is_new:
            schema.upgrade(db)
        db.time()
        try:
            schema.require_current(db)
        except ReelqError as error:
            cause, _, remedy = error.message.partition("; ")
            raise Fault(cause, remedy[:1].upper() + remedy[1:]) from None
        schema.require_usable(db)
        db.require_writable()
        self.db = db
        if self._is_new:
            return f"There is no queue in {folder} yet, and one can be made there"
        return (
            f"{'SQLite' if db.is_sqlite else 'Postgres'} has this version's schema, and is writable"
        )

    def _redis(self) -> str:
        if not self._settings.redis_url:
            raise Skipped("REELQ_REDIS_URL is not set")
        app = celery_app(self._settings)
        with app.connection_for_write(transport_options={"max_retries": 0}) as connection:
            channel = connection.default_channel
            channel.client.set("reelq.doctor", 1, ex=1)  # type: ignore[attr-defined]
        return "It takes writes"

    def _storage(self) -> str:
        if self.db is None and self._settings.storage_url is None:
            raise Skipped("It is in the data folder, which needs the database")
        store = open_store(self._settings)
        # An embedded server adopts whichever store it is given.
        shared = self.db and self._settings.database_url and marker.shares_store(self.db, store)
        if isinstance(store, FolderStore) and not shared:
            store.create()
        self._clip = _small_clip()
        self._cleanup.callback(self._delete_clip, store)
        store.put(self._key, io.BytesIO(self._clip), "video/mp4")
        copy = io.BytesIO()
        if not store.get(self._key, copy) or copy.getvalue() != self._clip:
            raise Fault(f"{store.location} does not give back what was stored")
        self._store = store
        spare = f"{self._prefix}spare"
        store.put(spare, io.BytesIO(b"spare"), "text/plain")
        store.delete_prefix(spare)
        if store.exists(spare):
            raise Fault(f"{store.location} still has a file after it was deleted")
        if isinstance(store, S3Store):
            try:
                store.abort_uploads(self._prefix)
            except StoreBroken:
                raise Concern(
                    "Unfinished uploads cannot be listed, so a crash may leave their parts behind",
                    "Allow s3:ListBucketMultipartUploads, or add a lifecycle rule that aborts them",
                ) from None
        is_trial = self._is_new and self._settings.storage_url is None
        return f"{'A new data folder' if is_trial else store.location} stores, reads and deletes"

    def _link(self) -> str:
        if not (self.db and self._store):
            raise Skipped("It needs the database and the store")
        settings, base_url = self._settings, self._api_url
        if isinstance(self._store, FolderStore) and (self._is_new or not base_url):
            settings = settings.model_copy(update={"public_url": None})
            base_url = self._serve_files()
        url, _ = Links(settings, self.db, self._store).sign(self._key, base_url)
        host = urlsplit(url).netloc
        try:
            with _client_for(url) as http:
                whole, part = http.get(url), http.get(url, headers={"Range": "bytes=8-15"})
        except httpx.HTTPError as error:
            raise Fault(f"A link to {host} gets no answer: {error}") from None
        if whole.content != self._clip:
            cause = " ".join(whole.text[:200].split())
            raise Fault(f"A link to {host} gives HTTP {whole.status_code}, not the clip: {cause}")
        if part.content != self._clip[8:16]:
            raise Concern(
                f"{host} ignores byte ranges, so players cannot seek and Safari cannot play",
                "Let the proxy pass the Range header on",
            )
        if base_url != self._api_url:
            return "A clip plays from a temporary server; give --url to try your own API"
        return f"A clip plays from {host}, with no key"

    @property
    def _link_remedy(self) -> str:
        if isinstance(self._store, S3Store):
            return (
                "Set REELQ_STORAGE_PUBLIC_URL to the store's address as clients see it, and check "
                "this machine's clock"
            )
        return (
            "Start the API with these settings, and give its address in REELQ_PUBLIC_URL or --url"
        )

    def _serve_files(self) -> str:
        """Serve only the API's public routes, since the whole API would also send webhooks."""
        app, listener = FastAPI(), self._cleanup.enter_context(listen("127.0.0.1", 0))
        app.state.service = self._cleanup.enter_context(closing(JobService(self._settings)))
        app.state.capacity = ApiCapacity()
        app.add_middleware(Admission, app.state.capacity)
        app.include_router(public.router)
        self._cleanup.enter_context(closing(HttpServer(app, listener))).start()
        return url_of(listener)

    def _delete_clip(self, store: Store) -> None:
        with suppress(ReelqError):  # The check has already reported a store that fails.
            store.delete_prefix(self._prefix)


def _client_for(url: str) -> httpx.Client:
    """Return a client without credentials. Like boto3, it also trusts AWS_CA_BUNDLE."""
    authorities = httpx.create_ssl_context()
    if bundle := os.environ.get("AWS_CA_BUNDLE"):
        authorities.load_verify_locations(bundle)
    proxies = not is_loopback(urlsplit(url).hostname or "")
    return httpx.Client(
        verify=authorities, timeout=_LINK_SECONDS, trust_env=proxies, follow_redirects=True
    )


def _small_clip() -> bytes:
    with tempfile.TemporaryDirectory(prefix="reelq-") as folder:
        path = Path(folder, "clip.mp4")
        with Mp4Writer(path, 64, 64, 24) as writer:
            writer.write(np.zeros((5, 64, 64, 3), np.uint8))
        return path.read_bytes()
