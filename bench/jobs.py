"""Times whole jobs through a running server, one at a time and then as a backlog."""

import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import mean
from typing import Any
from uuid import uuid4

from ..client import Client, JobFailed
from ..spec.job import Job
from .results import FORMAT, Backlog, JobResults, JobRun

_PROMPT = "A robot arm stacks boxes in warehouse"


def measure(
    client: Client,
    sizes: Sequence[str | None],
    speedups: Sequence[str],
    backlog: int,
    fields: Mapping[str, Any],
    say: Callable[[str], None],
) -> JobResults:
    """Time one job for each size and speedup, and then `backlog` jobs at the first size."""
    runs = []
    for speedup in speedups:
        for size in sizes:
            run = _time_alone(client, {**fields, "size": size, "speedup": speedup})
            say(f"{run['size']}, speedup {speedup}: {run['post_to_mp4_seconds']:.2f} s")
            runs.append(run)
    queued = _time_backlog(client, backlog, {**fields, "size": sizes[0]}) if backlog > 1 else None
    return {"format": FORMAT, "benchmark": "jobs", "runs": runs, "backlog": queued}


def _time_alone(client: Client, fields: dict[str, Any]) -> JobRun:
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        job = result_of(client, _submit(client, fields))
        client.download(job, Path(folder, "clip.mp4"))
        seconds = time.perf_counter() - started
    assert job.output and job.provenance
    return {
        "size": f"{job.output.width}x{job.output.height}",
        "speedup": fields["speedup"],
        "prompt_to_frames_seconds": _busy_seconds(job),
        "post_to_mp4_seconds": seconds,
        "frames_to_result_seconds": _seconds_after_frames(job),
        "output": job.output.model_dump(exclude={"url", "url_expires_at", "poster_url"}),
        "timings": job.timings.model_dump(mode="json"),
        "provenance": job.provenance.model_dump(mode="json"),
    }


def _time_backlog(client: Client, count: int, fields: dict[str, Any]) -> Backlog:
    """Queue `count` jobs at once, and measure how long the ranks were idle between them."""
    submitted = [_submit(client, fields) for _ in range(count)]
    jobs = [result_of(client, job) for job in submitted]
    starts = [job.started_at.timestamp() for job in jobs if job.started_at]
    span = starts[-1] - starts[0]
    busy = sum(_busy_seconds(job) for job in jobs[:-1])
    ended_at = max(job.finished_at.timestamp() for job in jobs if job.finished_at)
    shared = sum(job.provenance.shared_steps for job in jobs if job.provenance)
    return {
        "jobs": count,
        "seconds": span,
        "busy_seconds": None if shared else busy,
        "idle_share": None if shared else 1 - busy / span,
        "seconds_a_job": (ended_at - starts[0]) / count,
        "shared_steps": shared,
        "mean_timings": _mean_timings(jobs),
    }


def _mean_timings(jobs: Sequence[Job]) -> dict[str, float]:
    timings = [job.timings.model_dump() for job in jobs]
    return {stage: mean(timing[stage] or 0 for timing in timings) for stage in timings[0]}


def _submit(client: Client, fields: dict[str, Any]) -> Job:
    request: dict[str, Any] = {"prompt": _PROMPT, "seed": 1, "guardrails": False} | fields
    # The ending makes it a new prompt, which no cache holds.
    return client.submit(f"{request.pop('prompt')} {uuid4().hex[:6]}.", **request)


def result_of(client: Client, job: Job) -> Job:
    """Wait for a job, and raise `JobFailed` unless it succeeds."""
    job = client.wait(job)
    if job.status != "succeeded":
        raise JobFailed(job)
    return job


def _busy_seconds(job: Job) -> float:
    return sum(
        seconds or 0 for seconds in (job.timings.text, job.timings.denoise, job.timings.decode)
    )


def _seconds_after_frames(job: Job) -> float:
    """Return the time from the last decoded frame to the result, plus any gaps between stages."""
    timings = job.timings
    waited = sum(seconds or 0 for seconds in (timings.queued, timings.input, timings.paused))
    return (timings.total or 0) - waited - _busy_seconds(job)
