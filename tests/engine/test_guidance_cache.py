"""When the guidance cache runs every branch, and what it makes of the steps between."""

import functools
from unittest import mock

import numpy as np
import pytest
import torch

from reelq.engine import guidance_cache
from reelq.engine.guidance import Branch, guide
from reelq.engine.guidance_cache import GuidanceEstimator
from reelq.engine.parallel.mesh import ALONE
from reelq.engine.sampling import step_cache
from reelq.engine.streams import Stream
from reelq.spec.forcing import Forced
from support.engines import begin, load_engine, render

STEPS = 20
GIVEN = torch.tensor([True, False])
STREAMS = {"video": Stream("video", None, None, GIVEN, None, None)}


def branches_with(*weights):
    return [Branch((), ("video",), (weight,) * STEPS) for weight in weights]


def follow(branches, velocities_at, forced=False):
    """Return each step's kind (R for a refresh, - for a reuse), its error, and the tally."""
    cache = GuidanceEstimator(
        branches, ALONE, saves_passes=True, steadies_skips=False, forced=forced
    )
    kinds, errors = "", []
    for step in range(STEPS):
        # The first frame is given, so its velocity is never used, however wild.
        tensors = [
            {"video": torch.tensor([[1e3 * step * number, velocity]])}
            for number, velocity in enumerate(velocities_at(step))
        ]
        true = dict(zip(branches, tensors, strict=True))
        cache.decide(step)
        if step in cache.reused:
            used = cache.estimate({branches[0]: true[branches[0]]})
        else:
            used = true
            cache.refresh(step, true, STREAMS)
        ours, exact = (guide(predicted, step)["video"][0, 1] for predicted in (used, true))
        kinds += "-" if step in cache.reused else "R"
        errors.append(abs(float(ours / exact) - 1))
    return kinds, errors, cache.tally


@pytest.mark.parametrize("weights", [(6, -5), (1.5, 1.5, -2)])
def test_steady_differences_are_reused_without_error(weights):
    kinds, errors, tally = follow(
        branches_with(*weights), lambda step: [10.0 + step + n for n in range(len(weights))]
    )
    assert kinds == "RRRRR---R---R---R---" and max(errors) < 1e-6
    assert (tally.work, tally.approximated) == (STEPS * len(weights), 12 * (len(weights) - 1))


def test_the_faster_the_difference_drifts_the_more_often_it_is_refreshed():
    def drifting(rate):
        # The guided velocity stays at 10, and the difference adds `rate` of that at each step.
        return lambda step: [10 - 10 * rate * step, 10 - 12 * rate * step]

    rates = [share * guidance_cache.TOLERANCE for share in (0.3, 0.45, 0.9, 1.1)]
    runs = [follow(branches_with(6, -5), drifting(rate)) for rate in rates]
    assert [kinds[4:10] for kinds, _, _ in runs] == ["R---R-", "R--R--", "R-R-R-", "RRRRRR"]
    assert all(max(errors) <= guidance_cache.TOLERANCE for _, errors, _ in runs)
    assert [tally.error for _, _, tally in runs] == pytest.approx(
        [4 * rates[0], 3 * rates[1], 2 * rates[2], 0], abs=1e-4
    )
    assert follow(branches_with(6, -5), drifting(1), forced=True)[0][4:10] == "R---R-"


def test_a_jump_is_reported_and_followed_by_another_refresh():
    kinds, _, tally = follow(branches_with(6, -5), lambda step: [10.0, 10.0 if step < 10 else 11.0])
    assert kinds == "RRRRR---R---RR---R--" and tally.error == pytest.approx(1)


@functools.cache
def tiny():
    return load_engine("random:tiny")


def rows_of_each_step(engine, **fields):
    """Return how many branches went through the blocks at each step, and the generation."""
    generation, counts = begin(engine, **fields), []
    tokens = len(generation.streams["video"].positions)

    def count(_, inputs):
        counts[-1] += len(inputs[0]) // tokens

    with engine.model.generation.blocks[0].register_forward_pre_hook(count):
        while not generation.done:
            counts.append(0)
            engine.step(generation)
    return "".join(map(str, counts)), generation


def test_only_the_first_branch_runs_between_refreshes_and_a_change_of_branches_is_one():
    fields = dict(speedup="guidance_cache", num_inference_steps=14, guidance_interval=[600, 990])
    with mock.patch.object(tiny(), "forced", Forced(guidance_reuse=True)):
        passes, generation = rows_of_each_step(tiny(), **fields)
    assert rows_of_each_step(tiny(), **fields | dict(speedup="none"))[0] == "11222222222221"
    assert passes == "11221112111211"
    assert generation.tallies["guidance_cache"][:2] == (25, 7)


def test_a_cache_that_always_refreshes_gives_the_exact_clip(monkeypatch):
    monkeypatch.setattr(guidance_cache, "TOLERANCE", 0)
    ours, exact = (render(tiny(), speedup=name) for name in ("guidance_cache", "none"))
    np.testing.assert_allclose(ours.latents, exact.latents, rtol=0, atol=1e-4)


def test_without_guidance_it_is_off_and_says_so():
    generation = begin(tiny(), speedup="guidance_cache", guidance_scale=1)
    assert generation.warnings == ["speedup guidance_cache has no effect: this job has no guidance"]


@pytest.mark.parametrize(("speedup", "held"), [("cache", False), ("cache,fp8", True)])
def test_under_fp8_a_skipped_step_holds_the_guidance_difference(monkeypatch, speedup, held):
    monkeypatch.setattr(step_cache, "THRESHOLD", float("inf"))
    differences = []

    def recording(predicted, step):
        positive, negative = predicted.values()
        differences.append(positive["video"] - negative["video"])
        return guide(predicted, step)

    monkeypatch.setattr("reelq.engine.generation.guide", recording)
    passes, _ = rows_of_each_step(tiny(), speedup=speedup, num_inference_steps=9)
    assert passes == "200200202"
    assert torch.allclose(differences[5], differences[3], rtol=0, atol=1e-5) == held
    assert not torch.allclose(differences[6], differences[3], rtol=0, atol=1e-3)
