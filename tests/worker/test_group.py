"""Supervision of real rank processes: death, hangs, slow starts and lack of memory."""

import os
import resource
import signal
from dataclasses import replace

import numpy as np
import psutil
import pytest

from reelq.spec.errors import CannotServe
from reelq.spec.layout import Layout
from reelq.spec.plan import GroupPlan
from reelq.spec.presets import RANDOM_MODELS
from reelq.spec.request import JobRequest
from reelq.spec.resolve import resolve
from reelq.worker.ranks import processes
from reelq.worker.ranks.group import RankGroup
from reelq.worker.ranks.messages import Channel
from reelq.worker.ranks.processes import OutOfMemory, RanksLost

PLAN = GroupPlan(RANDOM_MODELS["random:tiny"], Layout(ulysses=2))


def recipe(**fields):
    return resolve(JobRequest(prompt="A robot", seed=3, **fields), PLAN.card)


def clip(group, **fields):
    group.begin("clip", recipe(**fields), {})
    for _ in range(recipe(**fields).steps):
        group.step("clip")
    frames = np.concatenate(list(group.decode("clip", "video")))
    group.drop("clip")
    return frames


@pytest.fixture(scope="module")
def shared():
    group = RankGroup(PLAN)
    group.start()
    yield group, clip(group)
    group.close()


@pytest.fixture
def group(shared):
    """Whatever a test did to the group, the next job's clip is a fresh worker's."""
    group, fresh = shared
    yield group
    if not group.alive:
        group.start()
    np.testing.assert_array_equal(clip(group), fresh)


def assert_all_gone(pids):
    assert len(pids) == 2 and not any(map(psutil.pid_exists, pids))


def test_dropped_generations_leave_the_ranks_in_step(group):
    group.begin("cancelled", recipe(size="128x64"), {})
    group.step("cancelled")
    group.drop("cancelled")
    group.begin("half decoded", recipe(num_frames=13), {})
    chunks = group.decode("half decoded", "video")
    assert next(chunks).shape == (1, 64, 64, 3)
    group.drop("half decoded")
    assert group.alive


def test_dead_rank_takes_the_group_with_it(group):
    pids = group.pids
    group.begin("job", recipe(), {})
    os.kill(pids[1], signal.SIGKILL)
    with pytest.raises(RanksLost, match="Rank 1 was killed by signal 9"):
        group.step("job")
    assert_all_gone(pids)


def test_hung_rank_misses_its_deadline(group, monkeypatch):
    pids = group.pids
    group.begin("job", recipe(), {})
    group.step("job")
    with monkeypatch.context() as patch:
        patch.setattr(group, "base_timeout", 1)
        os.kill(pids[1], signal.SIGSTOP)
        with pytest.raises(RanksLost, match="made no progress"):
            group.step("job")
    assert_all_gone(pids)


def test_lack_of_memory_on_one_rank_fails_the_job_with_advice(group):
    pids = group.pids
    limit = psutil.Process(pids[1]).memory_info().vms + (20 << 20)
    resource.prlimit(pids[1], resource.RLIMIT_AS, (limit, limit))
    with pytest.raises(OutOfMemory, match=r"4096x4096 with 17 frames does not fit.*Rank 1"):
        clip(group, size="4096x4096", num_frames=17)
    assert_all_gone(pids)


@pytest.mark.slow
def test_a_first_collective_that_hangs_ends_the_start_with_its_remedy(monkeypatch):
    group = RankGroup(PLAN)

    def freeze_a_rank_and_send(channel, message, send=Channel.send):
        if message is None:  # This is the signal to connect.
            os.kill(group.pids[1], signal.SIGSTOP)
        send(channel, message)

    monkeypatch.setattr(processes, "COLLECTIVE_SECONDS", 1)
    monkeypatch.setattr(Channel, "send", freeze_a_rank_and_send)
    with pytest.raises(CannotServe, match=r"first collective.*within 1 s.*NCCL_P2P_DISABLE=1"):
        group.start()
    assert not group.pids


def test_slow_start_ends_at_the_init_timeout():
    group = RankGroup(replace(PLAN, init_timeout=0.01))
    with pytest.raises(CannotServe, match="raise --init-timeout"):
        group.start()
    assert not group.pids
