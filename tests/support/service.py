"""The service as its users run it: real `reelq` processes, in either deployment."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import httpx
import psutil
import sqlalchemy as sa

from reelq.jobs.db.database import open_database
from reelq.jobs.settings import Settings

from . import forks, hooks
from .servers import free_port

PATIENCE = 120
READY = "Application startup complete."
MODEL = "random:tiny"
QUICK = dict(prompt="A robot stacks boxes.", size="32x32", num_frames=5, num_inference_steps=2)
SLOW = QUICK | dict(size="128x128", num_frames=33, num_inference_steps=200)
"""Runs for many seconds, in short steps. `HELD` is cheaper and surer, wherever ranks are forked."""
HELD = QUICK | dict(prompt=hooks.HELD_PROMPT, num_inference_steps=40, seed=1)
"""Keeps stepping, ever more slowly, and does not end before `site.release(job)`."""


def until(condition, what="a condition", seconds=PATIENCE):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.02)
    return value


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


class Command:
    """A running `reelq` command, whose output goes to a file.

    It is forked, unless it sets a variable such as PYTHONPATH or is to be a `fresh` interpreter.
    """

    def __init__(self, arguments, env, folder, log, fresh=False):
        self._log, self._forked = log, forks.can_fork(env) and not fresh
        start = (
            functools.partial(forks.Forked, forks.server()) if self._forked else subprocess.Popen
        )
        with log.open("wb") as file:
            self.process = start(
                [sys.executable, "-m", "reelq", *map(str, arguments)],
                env=env,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
            )

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def running(self):
        return self.process.poll() is None

    @property
    def ranks(self):
        pid = self.process.pid
        ranks = forks.ranks_of(pid) if self._forked else psutil.Process(pid).children()
        return [rank for rank in ranks if not is_gone(rank)]

    def says(self, text):
        until(lambda: text in self.log or not self.running, repr(text))
        assert text in self.log, self.log
        return self

    def ready(self):
        return self.says(READY)

    def exit_status(self):
        return self.process.wait(PATIENCE)

    def refusal(self):
        """The message with which it failed."""
        assert self.exit_status() == 1, self.log
        assert "Traceback" not in self.log and READY not in self.log, self.log
        return self.log.rpartition("error: ")[2]

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.exit_status()

    def kill(self):
        self.stop(signal.SIGKILL)


class Site:
    """One installation. Without `servers` it is the embedded deployment.

    `servers` is (postgres, redis, seaweed). Settings are given by their lower-case names, such as
    `lease_seconds=2`, and other variables in upper case. With `fresh`, no command is forked.
    """

    def __init__(self, folder, servers=None, fresh=False, **settings):
        self.folder, self.servers, self.fresh = Path(folder), servers, fresh
        self.temporary = self.folder / "tmp"
        self.temporary.mkdir(parents=True)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(
            base_url=self.url,
            timeout=PATIENCE,
            trust_env=False,
            limits=httpx.Limits(keepalive_expiry=1),  # well before the server hangs up
        )
        self.commands = []
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("REELQ_", "AWS_"))}
        self.env |= {"TMPDIR": str(self.temporary), "CUDA_VISIBLE_DEVICES": ""}
        self.env |= {hooks.GATES: str(self.folder)}
        self.env |= _variables(data_dir=self.folder / "data")
        if servers:
            postgres, redis, seaweed = servers
            self.env |= seaweed.env | _variables(
                database_url=postgres.create_database(),
                redis_url=redis.new_url(),
                storage_url=seaweed.new_url(),
            )
        self.env |= _variables(**{"retry_seconds": 0.1, "min_free_disk_mb": 1} | settings)

    def run(self, *arguments, **settings):
        """Start any command. It is killed when the site closes."""
        log = self.folder / f"{len(self.commands)}-{arguments[0]}.log"
        self.commands.append(
            Command(arguments, self.env | _variables(**settings), self.folder, log, self.fresh)
        )
        return self.commands[-1]

    def migrate(self):
        from reelq.jobs.db import schema

        schema.upgrade(self.db)

    def api(self, *flags, **settings):
        if self.servers:
            self.migrate()
        return self.run("api", "--port", self.port, *flags, **settings)

    def worker(self, *flags, model=MODEL, **settings):
        return self.run("worker", model, *flags, **settings)

    def serve(self, *flags, model=MODEL, **settings):
        return self.run("serve", model, "--port", self.port, *flags, **settings)

    def start(self, *flags, model=MODEL):
        """Start the deployment's usual processes, and return the one with the ranks once ready."""
        if not self.servers:
            return self.serve(*flags, model=model).ready()
        api, worker = self.api(), self.worker(*flags, model=model)
        api.ready(), worker.ready()
        until(lambda: self.http.get("/health").is_success, "a healthy service")
        return worker

    def submit(self, request=QUICK, **fields):
        answer = self.http.post("/jobs", json=request | fields)
        assert answer.status_code == 202, answer.text
        return answer.json()

    def get(self, job, **params):
        answer = self.http.get(f"/jobs/{job['id']}", params=params)
        assert answer.status_code == 200, answer.text
        return answer.json()

    def when(self, job, condition):
        """The job, once `condition(job)` holds."""
        return until(lambda: condition(now := self.get(job)) and now, f"a change of {job['id']}")

    def running(self, job, step=1):
        def has_got_there(job):
            # A job that waits to be resumed shows the step of its saved state.
            return job["status"] != "queued" and job["progress"]["step"] >= step

        job = self.when(job, lambda job: has_got_there(job) or job["finished_at"])
        assert job["status"] == "running", job
        return job

    def release(self, job):
        """Let a `HELD` job run to its end."""
        (self.folder / job["id"]).touch()
        return job

    def allow_steps(self, count):
        """Hold every job once it has taken that many steps. None lets them all go on."""
        limit = self.folder / hooks.STEP_LIMIT
        limit.unlink() if count is None else limit.write_text(str(count))

    def steps_taken(self):
        """How many steps the ranks have taken for each attempt, which is named `JOB-NUMBER`."""
        return Counter((self.folder / hooks.STEP_LOG).read_text().split())

    def ended(self, job):
        return until(lambda: (now := self.get(job, wait=10))["finished_at"] and now, "the result")

    def succeeded(self, job):
        job = self.ended(job)
        assert job["status"] == "succeeded", job["error"]
        return job

    def wait_for_wake_ups(self):
        """Until two jobs in a row each send a wake-up that reaches the replica."""

        def wake_ups():
            return sum(command.log.count(hooks.WOKEN) for command in self.commands)

        def wakes_the_replica():
            until(lambda: self.sql("SELECT 1 FROM replicas WHERE state = 'idle'"))
            before = wake_ups()
            self.succeeded(self.submit())
            return wake_ups() > before

        until(lambda: wakes_the_replica() and wakes_the_replica(), "wake-ups")

    def download(self, job):
        return self.http.get(self.get(job)["output"]["url"]).raise_for_status().content

    def sql(self, statement, **values):
        with self.db.connect() as connection:
            result = connection.execute(sa.text(statement), values)
            return result.all() if result.returns_rows else None

    def outcomes(self, job):
        """How each of the job's attempts ended."""
        query = "SELECT outcome FROM attempts WHERE job_id = :id ORDER BY attempt"
        return [outcome for (outcome,) in self.sql(query, id=job["id"])]

    def stored(self):
        """The keys of all jobs' files."""
        if not self.servers:
            root = self.folder / "data" / "clips"
            return {str(f.relative_to(root)) for f in root.glob("jobs/*/*")}
        bucket, prefix = self.env["REELQ_STORAGE_URL"].removeprefix("s3://").split("/", 1)
        keys, which = [], {"Bucket": bucket, "Prefix": f"{prefix}/jobs/"}
        # SeaweedFS 4.09's own continuation token ends a listing after its first page.
        while page := self._s3.list_objects_v2(**which).get("Contents"):
            keys += [entry["Key"] for entry in page]
            which["StartAfter"] = keys[-1]
        return {key.removeprefix(f"{prefix}/") for key in keys}

    @functools.cached_property
    def db(self):
        url, folder = self.env.get("REELQ_DATABASE_URL"), self.folder / "data"
        return open_database(Settings(database_url=url, data_dir=folder))

    @functools.cached_property
    def _s3(self):
        return self.servers[2].client()

    def logs(self):
        return "\n".join(f"--- {c.process.args[3:]}\n{c.log[-6000:]}" for c in self.commands)

    def close(self):
        for command in self.commands:
            command.kill()
        self.http.close()
        self.db.close()


def _variables(**settings):
    return {k if k.isupper() else f"REELQ_{k.upper()}": str(v) for k, v in settings.items()}
