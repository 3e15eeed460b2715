"""Runs an elastic node of four ranks on one GPU, and prints what pausing and joining cost.

No team is quicker on a shared card, so every interactive job is made to take all four ranks.
"""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import av
import numpy as np
from numpy.typing import NDArray

from reelq.bench.jobs import result_of
from reelq.client import Client
from reelq.deployment import Deployment
from reelq.jobs.fleet import dispatch
from reelq.jobs.queue import mixed_pools
from reelq.jobs.settings import Settings
from reelq.spec.job import Job
from reelq.spec.options import EngineOptions
from reelq.spec.plan import GroupPlan
from reelq.spec.request import JobRequest
from reelq.spec.resolve import resolve
from reelq.spec.teams import teams_of
from reelq.worker.placement import Placement, place
from reelq.worker.ranks.group import RankGroup

RANKS, PROMPT = 4, "A robot arm stacks boxes in a warehouse."
TIMED: dict[str, Any] = {"size": "480p", "num_frames": 189, "num_inference_steps": 8, "seed": 1}
WIDE: dict[str, Any] = {
    "size": "480p",
    "num_frames": 49,
    "num_inference_steps": 4,
    "seed": 1,
    "lossless": True,
}
# The first replays its steps as CUDA graphs, and the second does not.
BULK: list[dict[str, Any]] = [
    {"size": "256p", "num_frames": 189, "num_inference_steps": 100, "seed": 1},
    {"size": "480p", "num_frames": 49, "num_inference_steps": 50, "seed": 1},
]

steps: list[tuple[str, float, float]] = []
"""The key, start and end of every step that the worker has asked for."""


def timed_step(group: RankGroup, key: str, step: Any = RankGroup.step) -> Any:
    started = time.perf_counter()
    answer = step(group, key)
    steps.append((key, started, time.perf_counter()))
    return answer


def seconds_a_step(name: str) -> float:
    """Return the time from the end of one step to the end of the next, after the first two."""
    return float(np.diff([end for key, _, end in steps if key.startswith(name)][1:]).mean())


def frames_of(client: Client, job: Job) -> NDArray[Any]:
    with (
        tempfile.TemporaryDirectory() as folder,
        av.open(client.download(job, Path(folder, "clip.mp4"))) as file,
    ):
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def compare_steps(client: Client, plain: RankGroup) -> None:
    recipe = resolve(JobRequest(prompt=PROMPT, **TIMED), plain.plan.card)
    on_plain, on_elastic = [], []
    for turn in range(3):
        key = f"plain-{turn}"
        plain.begin(key, recipe, {})
        for _ in range(recipe.steps):
            plain.step(key)
        list(plain.decode(key, "video"))
        plain.drop(key)
        on_plain.append(seconds_a_step(key))
        on_elastic.append(seconds_a_step(result_of(client, client.submit(PROMPT, **TIMED)).id))
    print(f"A lone step: {median(on_elastic):.4f} s; on plain ranks: {median(on_plain):.4f} s")


def pause_a_backlog(client: Client) -> None:
    unbroken = [result_of(client, client.submit(PROMPT, **fields)) for fields in BULK]
    lone = result_of(client, client.submit(PROMPT, **WIDE))
    bulk = [client.submit(PROMPT, priority="bulk", **fields) for fields in BULK * 2]
    while not all(any(key.startswith(job.id) for key, _, _ in steps) for job in bulk):
        time.sleep(0.1)
    for _ in range(3):
        time.sleep(1)
        wide = result_of(client, client.submit(PROMPT, priority="interactive", **WIDE))
        assert wide.provenance
        first = min(start for key, start, _ in steps if key.startswith(wide.id))
        paused = max(end for _, start, end in steps if start < first)
        error = np.abs(frames_of(client, wide).astype(int) - frames_of(client, lone))
        print(
            f"{wide.provenance.layout}: first step {first - paused:.3f} s after the last paused "
            f"one; differs from a lone clip by {error.max()} at most, {error.mean():.4f} on average"
        )
    for job, expected in zip(bulk, unbroken * 2, strict=True):
        job = result_of(client, job)
        assert job.output and expected.output
        same = job.output.sha256 == expected.output.sha256
        print(f"Paused for {job.timings.paused or 0:.1f} s; has its unbroken bytes: {same}")


def main(model: str = "random:edge") -> None:
    mock.patch.object(RankGroup, "step", timed_step).start()
    dispatch.TEAM_SECONDS = -1e6
    mock.patch.object(mixed_pools, "teams_of", lambda *node: teams_of(*node)[-1:]).start()
    alone: GroupPlan = place(EngineOptions(model)).replicas[0]
    shared = replace(alone, gpus=alone.gpus * RANKS, elastic_ranks=RANKS, threads=2)
    plain = RankGroup(alone)
    with (
        tempfile.TemporaryDirectory() as data,
        Deployment(Settings(data_dir=Path(data))) as deployment,
    ):
        deployment.add_api("127.0.0.1", 0, no_auth=False, alone=False)
        deployment.add_worker(Placement(alone.card, [shared] * RANKS), ["default"], rebind=False)
        plain.start()
        deployment.wait_until_ready()
        with Client(deployment.url) as client:
            compare_steps(client, plain)
            plain.close()
            pause_a_backlog(client)
        sys.stdout.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
