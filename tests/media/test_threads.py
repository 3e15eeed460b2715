import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from reelq.media import cgroup, threads
from reelq.media.controls import derive, derive_all
from reelq.media.threads import map_frames, usable_cores


@pytest.fixture
def four_threads(monkeypatch):
    with ThreadPoolExecutor(4) as pool:
        monkeypatch.setattr(threads, "THREADS", 4)
        monkeypatch.setattr(threads, "_POOL", pool)
        yield


def test_frames_are_worked_on_together_and_come_back_in_order(four_threads):
    ended = [threading.Event() for _ in range(4)]

    def work(number):
        if number < 3:
            assert ended[number + 1].wait(30)
        ended[number].set()
        return -number

    assert list(map_frames(work, range(4), lambda _: 1)) == [0, -1, -2, -3]


@pytest.mark.parametrize(("pixels", "most_ahead"), [(1, 4), (5120 * 2880, 2), (10**8, 0)])
def test_few_frames_are_taken_ahead_and_fewer_large_ones(four_threads, pixels, most_ahead):
    taken = []

    def frames():
        for number in range(40):
            taken.append(number)
            yield number

    def work(number):
        threading.Event().wait(0.002)
        return number

    ahead = [taken[-1] - number for number in map_frames(work, frames(), lambda _: pixels)]
    assert len(ahead) == 40 and max(ahead) <= most_ahead


def test_an_error_comes_at_its_frame(four_threads):
    results = map_frames(lambda number: 6 // number, [3, 2, 0, 1], lambda _: 1)
    assert [next(results), next(results)] == [2, 3]
    with pytest.raises(ZeroDivisionError):
        next(results)


@pytest.mark.parametrize(
    ("limit", "cores"),
    [("max 100000", 64), ("250000 100000", 3), ("5000 100000", 1), ("9900000 100000", 64)],
)
@pytest.mark.parametrize("limited", ["", "slurm/job", "slurm/job/step"])
def test_the_cpu_limit_of_any_enclosing_cgroup_counts(monkeypatch, tmp_path, limited, limit, cores):
    (tmp_path / "slurm/job/step").mkdir(parents=True)
    (tmp_path / "membership").write_text("4:memory:/other\n0::/slurm/job/step\n")
    (tmp_path / limited / "cpu.max").write_text(f"{limit}\n")
    monkeypatch.setattr(cgroup, "ROOT", tmp_path)
    monkeypatch.setattr(cgroup, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert usable_cores() == cores


@pytest.mark.parametrize("preset", ["very_low", "low", "medium", "high", "very_high"])
@pytest.mark.parametrize("hint", ["edge", "blur"])
def test_a_control_has_the_pixels_that_opencv_gives_on_its_own_threads(four_threads, hint, preset):
    coarse = np.random.default_rng(0).integers(0, 256, (3, 48, 80, 3), np.uint8)
    frames = [cv2.resize(frame, (320, 192)) for frame in coarse]
    ours = list(derive_all(hint, preset, frames))
    cv2.setNumThreads(16)
    try:
        np.testing.assert_array_equal(ours, [derive(hint, preset, frame) for frame in frames])
    finally:
        cv2.setNumThreads(1)


def test_work_that_has_begun_ends_before_the_frames_are_abandoned(monkeypatch):
    monkeypatch.setattr(threads, "THREADS", 2)
    monkeypatch.setattr(threads, "_POOL", ThreadPoolExecutor(2))
    begun, ended = threading.Event(), []

    def work(number):
        if number == 0:
            return begun.wait(10)
        begun.set()
        time.sleep(0.2)
        ended.append(number)

    results = map_frames(work, range(2), lambda _: 1)
    assert next(results)
    results.close()
    assert ended == [1]
