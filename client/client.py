"""Submits jobs, follows them and fetches their clips."""

import json
import math
import os
import secrets
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import httpx

from ..spec.actions import Actions
from ..spec.errors import InvalidRequest
from ..spec.job import ACTIONS, VIDEO, Job, JobPage, Status
from ..spec.request import Priority, Prompt
from ..spec.upload import Upload
from .batches import Batches
from .errors import ApiError, JobFailed
from .manifest.action_files import with_action_files
from .manifest.attachments import is_url
from .session import TIMEOUT_SECONDS, Session

DEFAULT_URL = "http://127.0.0.1:8000"


class Client:
    """A connection to a reelq server. One client may be shared between threads.

    `url` and `api_key` default to `REELQ_URL` and `REELQ_API_KEY`. A call that meets a lost
    connection, an outage or a full queue is retried for up to `retry_seconds`.
    """

    def __init__(
        self, url: str | None = None, api_key: str | None = None, *, retry_seconds: float = 60
    ) -> None:
        self._session = Session(
            url or os.environ.get("REELQ_URL") or DEFAULT_URL,
            os.environ.get("REELQ_API_KEY") if api_key is None else api_key,
            retry_seconds,
        )
        self.batches = Batches(self._session, self.upload)

    def submit(self, prompt: Prompt, *, idempotency_key: str | None = None, **fields: Any) -> Job:
        """Queues a clip. `fields` are those of the request, such as `size="480p"`.

        `action` may also be an array or a JSON, CSV or .npy file, and `action_stats` a file of
        statistics or a LeRobot dataset's folder.

        Retries never make a second job. With your own `idempotency_key`, neither does running
        your program again.
        """
        headers = {
            "Content-Type": "application/json",
            "Idempotency-Key": quote(idempotency_key or secrets.token_urlsafe(16), safe=":/@+="),
        }
        body = json.dumps({"prompt": prompt, **with_action_files(fields)})
        return self._session.ask(Job, "POST", "/jobs", content=body, headers=headers)

    def upload(self, path: str | os.PathLike[str]) -> str:
        """Stores an image or video, and returns the id to give as `input`. Safe to repeat.

        If `path` is an http(s) URL, the server fetches it.
        """
        if isinstance(path, str) and is_url(path):
            return self._session.ask(Upload, "POST", "/uploads", data={"url": path}, timeout=300).id
        with Path(path).open("rb") as file:
            files = {"file": ("input", file)}
            return self._session.ask(Upload, "POST", "/uploads", files=files, timeout=300).id

    def get(self, job: Job | str) -> Job:
        """The job as it is now."""
        return self._session.ask(Job, "GET", _path(job))

    def wait(
        self,
        job: Job | str,
        *,
        timeout: float = math.inf,
        on_update: Callable[[Job], None] | None = None,
    ) -> Job:
        """Waits until the job has succeeded, failed or been cancelled, and returns it.

        Raises TimeoutError after `timeout` seconds.
        """
        deadline = time.monotonic() + timeout
        while True:
            hold = max(min(0.5 if on_update else 25, deadline - time.monotonic()), 0)
            job = self._session.ask(
                Job, "GET", _path(job), params={"wait": hold}, timeout=TIMEOUT_SECONDS + hold
            )
            if on_update:
                on_update(job)
            if job.finished:
                return job
            if time.monotonic() >= deadline:
                raise TimeoutError(f"Job {job.id} is still {job.status} after {timeout:g} s")

    def download(self, job: Job | str, path: str | os.PathLike[str], artifact: str = VIDEO) -> Path:
        """Waits for the job and saves its clip or another of its artifacts, or raises JobFailed.

        `path` appears only once the whole file has arrived and its checksum is right.
        """
        job = self._succeeded(job)
        if (file := job.output if artifact == VIDEO else job.artifacts.get(artifact)) is None:
            missing = "clip" if artifact == VIDEO else artifact
            raise InvalidRequest(f"Job {job.id} has no {missing}, only {', '.join(job.artifacts)}")
        route = "video" if artifact == VIDEO else f"artifacts/{artifact}"
        return self._session.download(f"{_path(job)}/{route}", file.sha256, Path(path))

    def actions(self, job: Job | str) -> Actions:
        """Waits for a job with an `action_mode` and returns its actions, or raises JobFailed."""
        path = f"{_path(self._succeeded(job))}/artifacts/{ACTIONS}"
        return self._session.ask(Actions, "GET", path)

    def jobs(
        self,
        *,
        status: Status | None = None,
        pool: str | None = None,
        priority: Priority | None = None,
        batch: str | None = None,
    ) -> Iterator[Job]:
        """Your jobs, newest first, fetched a page at a time."""
        query = {"status": status, "pool": pool, "priority": priority, "batch": batch, "limit": 100}
        given = {name: value for name, value in query.items() if value is not None}
        return self._session.pages(JobPage, "/jobs", given)

    def cancel(self, job: Job | str) -> Job:
        """Stops a job that is queued or running."""
        return self._session.ask(Job, "POST", f"{_path(job)}/cancel")

    def delete(self, job: Job | str) -> None:
        """Removes a job with its files."""
        # Once the job is known to exist, a 404 means that an earlier try worked but got no answer.
        job = self.get(job)
        try:
            self._session.call("DELETE", _path(job), httpx.Response.read)
        except ApiError as error:
            if error.status != 404:
                raise

    def close(self) -> None:
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _has_upload(self, upload: str) -> bool:
        try:
            return self._session.call("GET", f"/uploads/{quote(upload, safe='')}", lambda _: True)
        except ApiError as error:
            if error.status != 404:
                raise
            return False

    def _succeeded(self, job: Job | str) -> Job:
        if isinstance(job, str) or not job.finished:
            job = self.wait(job)
        if job.status != "succeeded":
            raise JobFailed(job)
        return job


def _path(job: Job | str) -> str:
    name = job if isinstance(job, str) else job.id
    if not name.strip("."):
        raise InvalidRequest(f"{name!r} is not a job's id")
    return f"/jobs/{quote(name, safe='', errors='replace')}"
