"""A temporary deployment in its own Postgres schema, so that benchmarks never touch real jobs."""

import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import httpx
import sqlalchemy as sa

from ...jobs.db import schema
from ...jobs.db.database import open_database
from ...jobs.fleet.replicas import ReplicaInfo
from ...jobs.service import JobService
from ...jobs.settings import Settings
from ...spec.binding import binding_of
from ...spec.errors import CannotServe
from ...spec.job import DEFAULT_POOL
from ...spec.presets import RANDOM_MODELS
from ..serving.launch import environment_without_settings, free_port

CARD = RANDOM_MODELS["random:nano"]
REPLICA = ReplicaInfo("bench.0", "bench", (DEFAULT_POOL,), binding_of(CARD), "", 1, 60)
"""A replica that only registers, so that its pool has a model and jobs can be claimed."""
PROMPT = "A robot arm stacks three wooden blocks"

_START_SECONDS = 300
# Filling a table with a million jobs takes longer than the usual deadline.
_STATEMENT_SECONDS = 3600


class Sandbox:
    """A job service, and the processes that have been started with its settings."""

    def __init__(self, settings: Settings, cleanup: ExitStack) -> None:
        self.service = cleanup.enter_context(closing(JobService(settings)))
        self.db = self.service.db
        self._settings, self._cleanup = settings, cleanup
        self.processes: dict[subprocess.Popen[bytes], Path] = {}
        """Maps each started process to its log file."""
        schema.upgrade(self.db)
        self.service.prepare()

    def start(self, module: str, *arguments: str) -> "subprocess.Popen[bytes]":
        """Run a Python module with the sandbox's settings, until the sandbox is closed."""
        settings = self._settings
        env = environment_without_settings()
        env["REELQ_DATABASE_URL"] = settings.database_url or ""
        env["REELQ_REDIS_URL"] = settings.redis_url or ""
        env["REELQ_DATA_DIR"] = str(settings.data_dir)
        log = settings.data_dir / f"{len(self.processes)}.log"
        with log.open("wb") as file:
            command = [sys.executable, "-m", module, *arguments]
            process = subprocess.Popen(command, env=env, stdout=file, stderr=file)
        self.processes[process] = log
        self._cleanup.callback(process.wait)
        self._cleanup.callback(process.terminate)
        return process

    def serve(self, module: str, *arguments: str) -> str:
        """Start a server that takes `--port`, and return its URL once it answers."""
        port = free_port()
        self.start(module, *arguments, "--port", str(port))
        url = f"http://127.0.0.1:{port}"
        for _ in self.waiting():
            with suppress(httpx.TransportError):
                httpx.get(url, trust_env=False)
                break
        return url

    def waiting(self) -> Iterator[None]:
        """Yield every 20 ms, for a polling loop. Raises if a process dies or time runs out."""
        deadline = time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline:
            for process, log in self.processes.items():
                if process.poll() is not None:
                    raise CannotServe(f"A benchmark process ended:\n{log.read_text()[-2000:]}")
            yield
            time.sleep(0.02)
        raise CannotServe(f"The benchmark's processes made no progress in {_START_SECONDS} s")


@contextmanager
def sandbox(given: Settings) -> Iterator[Sandbox]:
    """Yield a sandbox on the given Postgres and Redis, with otherwise default settings."""
    assert given.database_url
    name = f"reelq_bench_{secrets.token_hex(4)}"
    url = sa.make_url(given.database_url).update_query_dict({"options": f"-csearch_path={name}"})
    with ExitStack() as cleanup:
        db = cleanup.enter_context(closing(open_database(given)))

        def execute(statement: str) -> None:
            with db.transaction(deadline=False) as connection:
                connection.exec_driver_sql(statement)

        execute(f"CREATE SCHEMA {name}")
        cleanup.callback(execute, f"DROP SCHEMA {name} CASCADE")
        settings = Settings.model_construct(
            database_url=url.render_as_string(hide_password=False),
            database_timeout_seconds=_STATEMENT_SECONDS,
            redis_url=given.redis_url,
            data_dir=Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="reelq-"))),
        )
        yield Sandbox(settings, cleanup)


def peak_megabytes(process: "subprocess.Popen[bytes]") -> float:
    """Return the process's peak RSS, or 0 if it is exiting."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    found = re.search(r"VmHWM:\s*(\d+) kB", status)
    return int(found[1]) * 1024 / 1e6 if found else 0
