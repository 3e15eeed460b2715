"""Submits jobs, follows them and fetches their clips."""

import json
import math
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, Never, Self, overload
from urllib.parse import quote

from ..spec.actions import ActionMode, Actions, ActionSpace, ViewPoint
from ..spec.controls import Hint
from ..spec.errors import InvalidRequest
from ..spec.job import ACTIONS, VIDEO, Job, JobPage, Status
from ..spec.models import Model, Models
from ..spec.request import JobRequest, Priority, Prompt, Schedule
from ..spec.sizes import AspectRatio
from ..spec.speedups import Speedup
from ..spec.tokens import Token
from ..spec.upload import Upload
from .batches import Batches
from .errors import JobFailed
from .inputs import Array, ControlFields, File, LoraFields, Media, ViewFields, opened, with_uploads
from .manifest.action_files import with_action_files
from .manifest.files import is_url
from .session import Session
from .watch import Watch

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

    def submit(
        self,
        /,
        prompt: Prompt | None = None,
        *,
        negative_prompt: Prompt | None = None,
        upsample_prompt: bool | None = None,
        size: str | None = None,
        aspect_ratio: AspectRatio | None = None,
        num_frames: int | None = None,
        fps: float | None = None,
        num_inference_steps: int | None = None,
        guidance_scale: float | None = None,
        guidance_interval: Sequence[float] | None = None,
        flow_shift: float | None = None,
        schedule: Schedule | None = None,
        seed: int | None = None,
        use_system_prompt: bool | None = None,
        system_prompt: str | None = None,
        use_resolution_template: bool | None = None,
        use_duration_template: bool | None = None,
        negative_metadata_mode: Literal["inverse", "same", "none"] | None = None,
        max_sequence_length: int | None = None,
        input: Media | None = None,
        condition_frame_indexes_vision: Sequence[int] | None = None,
        condition_video_keep: Literal["first", "last"] | None = None,
        generate_sound: bool | None = None,
        sound_duration: float | None = None,
        num_video_frames_per_chunk: int | None = None,
        num_conditional_frames: int | None = None,
        controls: Mapping[Hint, ControlFields] | None = None,
        control_guidance: float | None = None,
        control_guidance_interval: Sequence[float] | None = None,
        emphasize_control_in_prompt: bool | None = None,
        num_first_chunk_conditional_frames: int | None = None,
        match_input: bool | None = None,
        keep_mask: Media | None = None,
        views: Sequence[ViewFields] | None = None,
        action_mode: ActionMode | None = None,
        domain_name: str | None = None,
        action: Sequence[Sequence[float]] | Array | str | os.PathLike[str] | None = None,
        action_chunk_size: int | None = None,
        num_chunks: int | None = None,
        action_view_point: ViewPoint | None = None,
        action_stats: Mapping[str, Any] | Literal["none"] | str | os.PathLike[str] | None = None,
        raw_action_dim: int | None = None,
        state: Sequence[float] | Array | None = None,
        format_prompt_as_json: bool | None = None,
        domain_names: Sequence[str] | None = None,
        action_space: ActionSpace | None = None,
        kv_cache_inference_size: int | None = None,
        attention_sink_size: int | None = None,
        lora: LoraFields | None = None,
        guardrails: bool | None = None,
        speedup: Speedup | Sequence[Speedup] | None = None,
        attention_tolerance: float | None = None,
        crf: int | None = None,
        lossless: bool | None = None,
        as_release: int | None = None,
        model: str | None = None,
        pool: str | None = None,
        priority: Priority | None = None,
        expires_after: float | None = None,
        webhook_url: str | None = None,
        metadata: dict[str, Any] | None = None,
        idempotency_key: str | None = None,
        **fields: Never,  # A type checker refuses other keywords, but they reach the server.
    ) -> Job:
        """Queue a clip. The keywords are the request's fields, and None leaves one out.

        `input`, `keep_mask`, a control's `input` and a view's `control` and `input` take an
        upload's id, or what `upload` takes.
        `action` may also be an array or a JSON, CSV or .npy file, and `action_stats` a file of
        statistics, a LeRobot dataset's folder or "none".

        Retries never make a second job. With your own `idempotency_key`, neither does running
        your program again.
        """
        keywords = locals().copy()  # They are spelt out for editors, and a test keeps them whole.
        request = _given({name: keywords.get(name) for name in JobRequest.model_fields}) | fields
        if state is not None and hasattr(state, "tolist"):
            request["state"] = state.tolist()
        headers = {
            "Content-Type": "application/json",
            "Idempotency-Key": quote(idempotency_key or secrets.token_urlsafe(16), safe=":/@+="),
        }
        body = json.dumps(with_uploads(with_action_files(request), self.upload))
        return self._session.ask(Job, "POST", "/jobs", content=body, headers=headers)

    def upload(self, path: Media) -> str:
        """Store an image or video, and return the id to give as `input`. Safe to repeat.

        `path` may also be a folder of numbered frames, a .npy array of them, bytes, a binary file
        object, a `data:` URL, or an http(s) URL, which the server fetches.
        """
        if isinstance(path, str) and is_url(path):
            return self._session.ask(Upload, "POST", "/uploads", data={"url": path}, timeout=300).id
        with opened(path) as file:
            files = {"file": ("input", file)}
            return self._session.ask(Upload, "POST", "/uploads", files=files, timeout=300).id

    def get(self, job: Job | str) -> Job:
        """Return the job as it is now."""
        return self._session.ask(Job, "GET", job_path(job))

    def wait(
        self,
        job: Job | str,
        *,
        timeout: float = math.inf,
        on_update: Callable[[Job], None] | None = None,
    ) -> Job:
        """Wait until the job has succeeded, failed or been cancelled, and return it.

        `on_update` gets the job at first and after each change. Raises TimeoutError after
        `timeout` seconds.
        """
        watch = Watch(self._session, job_path(job), timeout, wants_progress=on_update is not None)
        with closing(watch.jobs()) as states:
            for state in states:
                if on_update:
                    on_update(state)
        return state

    @overload
    def download(self, job: Job | str, path: None = None, artifact: str = VIDEO) -> bytes: ...
    @overload
    def download(
        self, job: Job | str, path: str | os.PathLike[str], artifact: str = VIDEO
    ) -> Path: ...
    @overload
    def download(self, job: Job | str, path: File, artifact: str = VIDEO) -> File: ...
    def download(self, job: Job | str, path: Any = None, artifact: str = VIDEO) -> Any:
        """Wait for the job and save its clip or another of its artifacts, or raise JobFailed.

        `path` may also be a binary file object. Without one, this returns the bytes. Nothing is
        written there until the whole file has arrived and its checksum is right.
        """
        job = self._succeeded(job)
        file = job.output if artifact == VIDEO else job.artifacts.get(artifact)
        if file is None:
            missing = "clip" if artifact == VIDEO else artifact
            raise InvalidRequest(f"Job {job.id} has no {missing}, only {', '.join(job.artifacts)}")
        route = job_path(job) + ("/video" if artifact == VIDEO else f"/artifacts/{artifact}")
        if isinstance(path, str | os.PathLike):
            return self._session.download(route, file.sha256, Path(path))
        with tempfile.TemporaryDirectory() as folder:
            downloaded = self._session.download(route, file.sha256, Path(folder, "file"))
            if path is None:
                return downloaded.read_bytes()
            with downloaded.open("rb") as content:
                shutil.copyfileobj(content, path)
            return path

    def actions(self, job: Job | str) -> Actions:
        """Wait for a job with an `action_mode` and return its actions, or raise JobFailed."""
        path = f"{job_path(self._succeeded(job))}/artifacts/{ACTIONS}"
        return self._session.ask(Actions, "GET", path)

    def jobs(
        self,
        *,
        status: Status | None = None,
        pool: str | None = None,
        priority: Priority | None = None,
        batch: str | None = None,
        error_code: str | None = None,
        created_after: datetime | None = None,
        created_before: datetime | None = None,
    ) -> Iterator[Job]:
        """List your jobs, newest first, a page at a time. A time without a zone is local."""
        query = {
            "status": status,
            "pool": pool,
            "priority": priority,
            "batch": batch,
            "limit": 100,
            "error_code": error_code,
            "created_after": _with_zone(created_after),
            "created_before": _with_zone(created_before),
        }
        return self._session.pages(JobPage, "/jobs", _given(query))

    def cancel(self, job: Job | str) -> Job:
        """Stop a job that is queued or running."""
        return self._session.ask(Job, "POST", f"{job_path(job)}/cancel")

    def delete(self, job: Job | str) -> None:
        """Remove a job with its files."""
        self._session.delete_existing(job_path(self.get(job)))

    def models(self) -> list[Model]:
        """Return each pool's model, with its defaults, modes, adapters and limits."""
        return self._session.ask(Models, "GET", "/models").data

    def create_token(
        self,
        job: Job | str | None = None,
        *,
        max_jobs: int | None = None,
        max_gpu_seconds: float | None = None,
        expires_in: float | None = None,
    ) -> Token:
        """Make a short-lived secret that a browser can send in place of your key.

        It is good for one `job`, or for submitting `max_jobs` that cost at most `max_gpu_seconds`
        together.
        """
        body = {
            "job_id": job.id if isinstance(job, Job) else job,
            "max_jobs": max_jobs,
            "max_gpu_seconds": max_gpu_seconds,
            "expires_in": expires_in,
        }
        return self._session.ask(Token, "POST", "/tokens", json=_given(body))

    def close(self) -> None:
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _succeeded(self, job: Job | str) -> Job:
        """Wait for a job and return it, or raise JobFailed."""
        if isinstance(job, str) or not job.finished:
            job = self.wait(job)
        if job.status != "succeeded":
            raise JobFailed(job)
        return job


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _with_zone(moment: datetime | None) -> str | None:
    return None if moment is None else moment.astimezone(moment.tzinfo).isoformat()


def job_path(job: Job | str) -> str:
    """Return the route of a job, or of a job's id."""
    name = job if isinstance(job, str) else job.id
    if not name.strip("."):
        raise InvalidRequest(f"{name!r} is not a job's id")
    return f"/jobs/{quote(name, safe='', errors='replace')}"
