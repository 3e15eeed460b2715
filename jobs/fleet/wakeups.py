"""Wake-ups over Celery. They only save an idle replica the wait for its next poll.

Each worker has its own queue, and the database says which worker is idle. On a queue shared by the
pool, a busy worker would swallow the wake-up that an idle one needs.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from celery import Celery
from kombu import Exchange, Queue

from ..db.database import Database
from ..settings import Settings
from . import replicas

log = logging.getLogger(__name__)

ALL_REPLICAS = 1024
"""A `count` for `announce` that is above any pool's size, and so wakes every idle replica."""

_TASK = "reelq.wake"
# Submissions that come within this time are announced together.
_GATHER_SECONDS = 0.01


def celery_app(settings: Settings) -> Celery:
    broker = _with_certificate_checks(settings.redis_url) if settings.redis_url else "memory://here"
    app = Celery("reelq", broker=broker, set_as_current=False)
    # Without these limits, a frozen Redis blocks a publish for ever.
    redis = {"socket_timeout": 2, "socket_connect_timeout": 2, "socket_keepalive": True}
    app.conf.update(
        task_ignore_result=True,
        task_publish_retry=False,
        worker_enable_remote_control=False,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_transport_options=redis if settings.redis_url else {"polling_interval": 0.02},
    )
    return app


def _with_certificate_checks(url: str) -> str:
    """Make a `rediss://` URL verify the server's certificate, which kombu does not by default."""
    address = urlsplit(url)
    if address.scheme != "rediss":
        return url
    options = {"ssl_cert_reqs": "required"} | dict(parse_qsl(address.query))
    if options["ssl_cert_reqs"] in ("required", "CERT_REQUIRED"):
        options.setdefault("ssl_check_hostname", "true")
    return address._replace(query=urlencode(options)).geturl()


def _queue(worker: str) -> Queue:
    """Return a worker's own queue. Redis forgets it some minutes after the worker is gone."""
    name = f"reelq.wake.{worker}"
    return Queue(name, Exchange(name), routing_key=name, expires=600)


class Announcer:
    """Wakes idle replicas from a thread of its own, so that no submission waits for Redis."""

    def __init__(self, settings: Settings, db: Database) -> None:
        self._db, self._app = db, celery_app(settings)
        self._pending: Counter[str] = Counter()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._closed = self._failing = False

    def announce(self, pool: str, count: int = 1) -> None:
        """Wake up to `count` idle replicas of each layout. Call it after committing their jobs."""
        with self._changed:
            self._pending[pool] += count
            self._changed.notify()
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="announcer", daemon=True)
                self._thread.start()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        if self._thread:
            self._thread.join(0.5)

    def _run(self) -> None:
        connection = self._app.connection_for_write(transport_options={"max_retries": 0})
        with connection:
            while pending := self._next_pending():
                try:
                    for pool, count in pending.items():
                        for worker in replicas.wake(self._db, pool, count):
                            route: dict[str, Any] = {"queue": _queue(worker)}
                            self._app.send_task(_TASK, connection=connection, **route)
                            self._failing = False
                except Exception as error:
                    if not self._failing:
                        log.warning("Wake-ups fail, so idle workers rely on polling: %s", error)
                    self._failing = True
                    connection.collect()
                time.sleep(_GATHER_SECONDS)

    def _next_pending(self) -> Counter[str]:
        """Wait for announcements, and take them. Returns none once the announcer is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._pending or self._closed)
            pending, self._pending = self._pending, Counter()
        return pending


def listen(settings: Settings, worker: str, on_wake: Callable[[], None]) -> threading.Event:
    """Run this process's Celery worker in a thread that ends with the process.

    The event is set once it consumes. Its only task returns at once, so none is ever in flight.
    """
    app = celery_app(settings)
    app.conf.task_queues = [_queue(worker)]
    consuming = threading.Event()

    @app.task(name=_TASK, shared=False)
    def wake() -> None:
        on_wake()

    def run() -> None:
        from celery.app.trace import setup_worker_optimizations

        setup_worker_optimizations(app)
        app.WorkController(
            hostname=f"reelq@{worker}",
            pool_cls="solo",
            concurrency=1,
            prefetch_multiplier=0,
            without_mingle=True,
            without_gossip=True,
            without_heartbeat=True,
            ready_callback=lambda consumer: consuming.set(),
        ).start()

    threading.Thread(target=run, name="celery", daemon=True).start()
    return consuming
