"""Measures what saving a job's state costs, and what SIGTERM in the middle of a job loses."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

from ..client import Client
from ..jobs.settings import Settings
from ..spec.job import Job
from ..spec.options import EngineOptions
from ..worker.scratch import scratch_folder
from .jobs import result_of
from .results import FORMAT, ResumeResults
from .serving.launch import serving

_NEVER_SECONDS = 1e9
_POLL_SECONDS = 0.05


def measure(
    options: EngineOptions,
    settings: Settings,
    fields: dict[str, Any],
    repeats: int,
    say: Callable[[str], None],
) -> ResumeResults:
    """Run the same job on a server that never saves, on one that does, and across a restart."""
    request = {"prompt": "A robot arm stacks boxes.", "seed": 1, "guardrails": False, **fields}
    saving = settings.model_dump(include={"checkpoint_seconds", "grace_seconds"})

    def timed(client: Client, what: str) -> list[Job]:
        say(f"Timing {repeats} x the job {what}")
        return [result_of(client, client.submit(**request)) for _ in range(repeats)]

    with scratch_folder() as folder:
        with (
            serving(options, folder, checkpoint_seconds=_NEVER_SECONDS) as (url, _),
            Client(url) as client,
        ):
            plain = timed(client, "without saving")
        with serving(options, folder, **saving) as (url, server), Client(url) as client:
            saved = timed(client, f"with a save every {settings.checkpoint_seconds:g} s")
            say("Sending SIGTERM a quarter of the way through the job")
            job = client.submit(**request)
            while not job.finished and 4 * job.progress.step < plain[0].progress.step:
                time.sleep(_POLL_SECONDS)
                job = client.get(job)
            signalled = time.perf_counter()
            server.terminate()
            server.wait()
            exit_seconds = time.perf_counter() - signalled
        with serving(options, folder, **saving) as (url, _), Client(url) as client:
            resumed = result_of(client, job)
    assert resumed.provenance and resumed.output and plain[0].output
    without_saving = [run.gpu_seconds for run in plain]
    with_saving = [run.gpu_seconds for run in saved]
    return {
        "format": FORMAT,
        "benchmark": "resume",
        "grace_seconds": settings.grace_seconds,
        "checkpoint_seconds": settings.checkpoint_seconds,
        "gpu_seconds_without_saving": without_saving,
        "gpu_seconds_with_saving": with_saving,
        "cost_of_saving": median(with_saving) / median(without_saving) - 1,
        "steps_done_at_sigterm": job.progress.step,
        "exit_seconds": exit_seconds,
        "resumed_at_step": resumed.provenance.resumed_at_step,
        "same_bytes": resumed.output.sha256 == plain[0].output.sha256,
        "provenance": resumed.provenance.model_dump(mode="json"),
    }
