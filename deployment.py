"""Starts the API, a worker or both in one process, and stops them again."""

import gc
import logging
import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Self, TypeVar

from filelock import FileLock, Timeout

from .jobs.db import schema
from .jobs.db.database import open_database
from .jobs.errors import StoreBroken, StoreUnavailable
from .jobs.fleet import replicas
from .jobs.fleet.pools import revision_of
from .jobs.outages import every, retrying
from .jobs.queue import hang_ups
from .jobs.service import JobService
from .jobs.settings import Settings, load_settings
from .jobs.storage import marker
from .jobs.upkeep.timers import start_upkeep
from .spec.errors import CannotServe
from .spec.job import DEFAULT_POOL
from .spec.options import EngineOptions

if TYPE_CHECKING:
    from .api.server import HttpServer
    from .worker.placement import Placement
    from .worker.worker import WorkerProcess

log = logging.getLogger(__name__)

T = TypeVar("T")

# This waits for servers that start together with us, yet soon reports a wrong URL.
_START_TIMEOUT_SECONDS = 15
# The name can be fixed, as the lock on the data folder proves that an earlier worker is dead.
_EMBEDDED_WORKER = "embedded"
_SCHEMA_CHECK_SECONDS = 1.0
_POLL_SECONDS = 0.25
_LANGUAGE_MODEL = {"llm_url", "llm_model", "llm_key", "llm_timeout_seconds", "upsample_template"}
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Terminated(SystemExit):
    """SIGTERM or SIGHUP, raised in the main thread as Ctrl-C is."""


class Deployment:
    """The parts of one process. Add them in its `with` block, on the main thread.

    They stop in reverse order.
    """

    def __init__(self, settings: Settings) -> None:
        self.url: str | None = None
        self._settings = settings
        self._parts = ExitStack()
        self._http: HttpServer | None = None
        self._worker: WorkerProcess | None = None
        self._owns_data = False
        self._outdated: CannotServe | None = None

    def __enter__(self) -> Self:
        self._service = self._parts.enter_context(closing(JobService(self._settings)))
        self._service.db.reserve.release()  # Starting must work on a full disk too.
        self._parts.callback(self._service.db.reserve.fill)
        self._stopped = threading.Event()
        self._handlers = {number: signal.getsignal(number) for number in _SIGNALS}
        for number in _SIGNALS:
            under_nohup = number == signal.SIGHUP and self._handlers[number] == signal.SIG_IGN
            if not under_nohup:
                signal.signal(number, _interrupt)
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        # Stopping takes a few seconds at most, and cutting it short would cost jobs an attempt.
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        try:
            self._stopped.set()
            self._service.db.reserve.release()  # Handing jobs back must work on a full disk too.
            self._parts.close()
        finally:
            for number, handler in self._handlers.items():
                signal.signal(number, handler)
        has_error_to_show = kind is not None and issubclass(kind, Exception)
        if self._worker and self._worker.running and not has_error_to_show:
            os._exit(1 if kind else 0)  # Python would wait for the threads of a download.

    def add_api(self, host: str, port: int, *, no_auth: bool, alone: bool) -> None:
        """Start the API. `alone`, with no worker, it migrates only an embedded database."""
        from .api.app import create_app
        from .api.capacity import raise_descriptor_limit
        from .api.server import HttpServer, listen, url_of
        from .api.upsampling.upsampler import PromptUpsampler

        raise_descriptor_limit()
        service, embedded = self._service, self._settings.database_url is None
        if embedded:
            self._lock_data_folder()
        listener = self._parts.enter_context(listen(host, port))
        if embedded or not alone:
            with_retries(lambda: schema.upgrade(service.db))
        with_retries(lambda: self._prepare(store_may_wait=alone))
        if self._owns_data:
            hang_ups.cancel_abandoned(service.db, no_api_runs=True)
        self.url = service.links.own_url = url_of(listener)
        self._http = HttpServer(create_app(service, host=host, no_auth=no_auth), listener)
        self._parts.callback(self._http.close)
        self._parts.callback(service.waiters.dismiss)
        self._http.start()
        if self._settings.llm_url:
            self._parts.enter_context(closing(PromptUpsampler(service))).start(self._stopped)

    def add_probes(self, port: int) -> None:
        """Answer a supervisor's probes for the worker, which is added next."""
        from .worker.probes import answering_probes

        def readiness() -> str:
            return self._worker.readiness if self._worker else "starting"

        self._parts.enter_context(answering_probes(port, readiness))

    def add_worker(
        self, placement: "Placement", pools: Sequence[str], *, rebind: bool, name: str | None = None
    ) -> None:
        from .worker.scratch import scratch_folder
        from .worker.worker import WorkerProcess, new_worker_name

        settings, db, store = self._settings, self._service.db, self._service.store
        with_retries(lambda: schema.require_current(db))
        with_retries(lambda: marker.shares_store(db, store))
        name = _EMBEDDED_WORKER if self._owns_data else name or new_worker_name()
        scratch = self._parts.enter_context(scratch_folder())
        worker = self._worker = WorkerProcess(settings, db, store, placement, pools, name, scratch)
        self._parts.callback(worker.close)
        if self._owns_data:
            replicas.remove(db, name)
        with_retries(lambda: worker.join(rebind=rebind))
        layouts = Counter(
            "elastic" if plan.elastic_ranks else plan.layout.label for plan in placement.replicas
        )
        log.info(
            "Loading %s for pool %s: %s on %s, as worker %s",
            placement.card.name,
            ", ".join(pools),
            " and ".join(f"{count} x {label}" for label, count in layouts.items()),
            placement.replicas[0].device,
            name,
        )
        worker.start()

    def wait_until_ready(self) -> None:
        self._service.db.reserve.fill()
        start_upkeep(self._settings, self._service.db, self._service.store, self._stopped)
        every(_SCHEMA_CHECK_SECONDS, self._check_schema, self._stopped)
        if self._worker:
            self._worker.wait_until_ready()

    def run(self, exit_when_idle: float | None = None) -> None:
        """Run until a signal comes or a part fails. After SIGTERM, jobs get their grace period."""
        try:
            if self.url:
                log.info("Listening on %s, with /dashboard and the reference at /docs", self.url)
            self.wait_until_ready()
            gc.freeze()  # Otherwise a full garbage collection stalls a request for 100 ms.
            log.info("Application startup complete.")
            self._serve(exit_when_idle)
        except Terminated:
            self._drain()
        except KeyboardInterrupt:
            log.info("Stopping")

    def _serve(self, exit_when_idle: float | None) -> None:
        worker = self._worker
        while not self._outdated:
            if worker:
                worker.wait(_POLL_SECONDS)
            else:
                time.sleep(_POLL_SECONDS)
            if self._http:
                self._http.require_running()
            if worker and exit_when_idle is not None and worker.has_idled_for(exit_when_idle):
                log.info("Stopping, since no job has come for %g s", exit_when_idle)
                return worker.finish()
        if self._http:
            self._service.waiters.dismiss()
            self._http.close()
        self._drain()
        raise self._outdated

    def _drain(self) -> None:
        if self._worker:
            log.info("Stopping; running jobs have %g s", self._settings.grace_seconds)
            with suppress(Terminated, KeyboardInterrupt):
                self._worker.drain()

    def _check_schema(self) -> None:
        """Stop once a later version has migrated the database, since this one could misread it."""
        try:
            schema.require_known(self._service.db)
        except CannotServe as error:
            log.warning("The database has been upgraded under this process, so it stops")
            self._outdated = error
            self._stopped.set()

    def _lock_data_folder(self) -> None:
        folder = self._settings.data_dir
        try:
            self._parts.enter_context(FileLock(folder / "server.lock", blocking=False))
        except Timeout:
            raise CannotServe(
                f"Another reelq server is using {folder}; stop it, or name another --data-dir"
            ) from None
        except OSError as error:
            raise CannotServe(f"{folder} cannot be written: {error}; name another") from None
        self._owns_data = True

    def _prepare(self, *, store_may_wait: bool) -> None:
        try:
            self._service.prepare()
        except (StoreUnavailable, StoreBroken):
            if not store_may_wait:
                raise
            # Jobs can be accepted and read without the store, and /health reports the cause.
            every(1.0, self._service.prepare, self._stopped)


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise KeyboardInterrupt if number == signal.SIGINT else Terminated(128 + number)


def with_retries(step: Callable[[], T]) -> T:
    """Do a step of starting up, waiting a little for a database or store that is not up yet."""
    return retrying("Starting", step, _START_TIMEOUT_SECONDS)


def place_in_pools(
    engine: EngineOptions, settings: Settings, pools: Sequence[str], *, rebind: bool
) -> "Placement":
    """Plan a worker's replicas, at its pool's revision unless it was told otherwise.

    A hub model's `main` moves with every commit, even one to its README. A worker that followed
    it could no longer join its pool.
    """
    from .engine.checkpoint.hub import is_on_hub
    from .worker.placement import place

    has_database = settings.database_url or settings.sqlite_path.exists()
    model = engine.base_model or engine.model
    if has_database and is_on_hub(model) and not (engine.revision or rebind):
        with closing(open_database(settings)) as db:
            if revision := with_retries(lambda: revision_of(db, pools, model)):
                log.info("Using the pool's revision %s; --rebind takes the newest", revision)
                engine = replace(engine, revision=revision)
    return place(engine)


@contextmanager
def temporary(engine: EngineOptions, *, upsampling: bool = False) -> Iterator[str]:
    """Start an embedded deployment and yield its URL. Afterwards, delete it with all its files."""
    from .worker.placement import place
    from .worker.scratch import scratch_folder

    placement = place(engine)
    with (
        scratch_folder() as folder,
        Deployment(_temporary_settings(folder, upsampling)) as deployment,
    ):
        deployment.add_api("127.0.0.1", 0, no_auth=False, alone=False)
        deployment.add_worker(placement, [DEFAULT_POOL], rebind=False)
        deployment.wait_until_ready()
        assert deployment.url
        yield deployment.url


def _temporary_settings(folder: Path, upsampling: bool) -> Settings:
    """Make a temporary server's settings. Of the environment's, it shares only the language
    model."""
    shared = load_settings().model_dump(include=_LANGUAGE_MODEL) if upsampling else {}
    return Settings.model_construct(data_dir=folder, min_free_disk_mb=0, **shared)
