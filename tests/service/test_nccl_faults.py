"""Ranks that die or hang while the others wait inside NCCL. With too few GPUs, they share one."""

import os
import signal

import numpy as np
import psutil
import pytest

from reelq.doctor import machine
from reelq.jobs.settings import Settings
from reelq.spec.errors import ReelqError
from reelq.spec.layout import Layout
from reelq.spec.memory import GIB
from reelq.spec.options import EngineOptions
from reelq.spec.plan import GroupPlan
from reelq.spec.presets import RANDOM_MODELS
from reelq.worker.hardware import Gpu, Machine
from reelq.worker.ranks.group import RankGroup
from support.engines import recipe_for
from support.ranks import on_gpus
from support.service import QUICK

pytestmark = pytest.mark.gpu
TINY = RANDOM_MODELS["random:tiny"]
RECIPE = recipe_for(TINY)


def clip(group):
    group.begin("clip", RECIPE, {})
    for _ in range(RECIPE.steps):
        group.step("clip")
    return np.concatenate(list(group.decode("clip", "video")))


@pytest.mark.parametrize(
    ("number", "message"),
    [(signal.SIGKILL, "Rank 1 was killed by signal 9"), (signal.SIGSTOP, "made no progress")],
    ids=["killed", "hung"],
)
def test_a_lost_rank_ends_its_group_and_a_fresh_one_gives_the_same_bits(number, message):
    plan = on_gpus(GroupPlan(TINY, Layout(ulysses=2), dtype="bfloat16"))
    group = RankGroup(plan, base_timeout=15)
    try:
        group.start()
        expected, pids = clip(group), group.pids
        group.begin("job", RECIPE, {})
        group.step("job")
        os.kill(pids[1], number)
        with pytest.raises(ReelqError, match=message) as raised:
            group.step("job")
        assert raised.value.code == "ranks_lost" and not any(map(psutil.pid_exists, pids))
        group.start()
        np.testing.assert_array_equal(clip(group), expected)
    finally:
        group.close()


def test_the_doctor_times_a_collective(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "RankGroup", lambda plan: RankGroup(on_gpus(plan)))
    node = Machine((Gpu("H100", 80 * GIB),) * 2, 64 * GIB, 4)
    checks = machine.MachineChecks(
        node, EngineOptions(model=TINY.name), Settings(data_dir=tmp_path)
    )
    (found,) = (finding for finding in checks.run() if finding.check == "collective")
    assert found.status == "ok" and found.detail.startswith("2 GPUs exchange data, each sending")


def test_a_replica_of_four_ranks_loses_one_and_finishes_its_job(site_on_more_gpus):
    site = site_on_more_gpus(checkpoint_seconds=0)
    server = site.start("--cfg-parallel-size", 2, "--ulysses-degree", 2)
    request = QUICK | dict(num_inference_steps=60, seed=1)
    job = site.running(site.submit(request), step=3)
    ranks = server.ranks
    ranks[2].kill()
    job = site.succeeded(job)
    assert len(ranks) == 4 and site.outcomes(job) == ["failed", "succeeded"]
    assert "NVIDIA" in job["provenance"]["device"] and job["provenance"]["resumed_at_step"] > 0
    assert job["output"]["sha256"] == site.succeeded(site.submit(request))["output"]["sha256"]
