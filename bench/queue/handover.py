"""Measures how soon an idle worker starts a job, and how long a busy one pauses between jobs."""

import random
import time
from itertools import pairwise
from statistics import median
from typing import Any

from ...client import Client
from ...jobs.settings import Settings
from ...spec.job import Job
from .figures import Figure
from .sandbox import Sandbox, sandbox

_TINY: dict[str, Any] = {"size": "32x32", "num_frames": 5}
# This is 1% of the shortest usual job, which is a 256p clip on an H100.
_GAP_MILLISECONDS = 58


def measure(settings: Settings, jobs: int) -> list[Figure]:
    with sandbox(settings) as box, Client(box.serve("reelq", "api"), api_key="") as client:
        _add_worker(box)
        gap = _gap(client, jobs)
        _add_worker(box)
        return [_wake_up(client, jobs), gap]


def _add_worker(box: Sandbox) -> None:
    before = _replicas(box)
    box.start("reelq", "worker", "random:tiny", "--device", "cpu")
    for _ in box.waiting():
        if _replicas(box) > before:
            return


def _replicas(box: Sandbox) -> int:
    return sum(pool.replicas for pool in box.service.pools())


def _gap(client: Client, count: int) -> Figure:
    """Measure the time from one claim to the next, less the ranks' time on the job."""
    queued = [client.submit("A ball", num_inference_steps=100, **_TINY) for _ in range(count + 1)]
    client.wait(queued[-1])
    jobs = [client.wait(job) for job in queued]
    gaps = [_started(after) - _started(job) - job.gpu_seconds for job, after in pairwise(jobs)]
    return _figure("ranks idle between jobs", gaps, _GAP_MILLISECONDS)


def _wake_up(client: Client, count: int) -> Figure:
    """Measure the time from a job's insert to its claim, both by the database's clock."""
    rng, waits = random.Random(0), list[float]()
    while len(waits) < count:
        busy = client.submit("A long one", size="256x256", num_frames=81, num_inference_steps=200)
        while len(waits) < count and not client.get(busy).finished:
            # A random delay keeps the submissions out of step with the worker's polling.
            time.sleep(rng.uniform(0.05, 0.25))
            job = client.wait(client.submit("A ball", num_inference_steps=1, **_TINY))
            waits.append(_started(job) - job.created_at.timestamp())
    client.delete(busy)
    return _figure("start on an idle worker, another busy", waits, 50)


def _started(job: Job) -> float:
    assert job.started_at
    return job.started_at.timestamp()


def _figure(name: str, seconds: list[float], milliseconds: float) -> Figure:
    detail = f"median of {len(seconds)}; the longest took {1000 * max(seconds):.1f} ms"
    return Figure(name, 1000 * median(seconds), "ms", detail, at_most=milliseconds)
