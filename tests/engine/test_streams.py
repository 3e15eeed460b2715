"""The loop runs whatever streams and branches a mode builds, also ones that no request asks for."""

import weakref
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from reelq.engine import modes
from reelq.engine.guidance import Branch
from reelq.engine.sampling import step_cache
from reelq.spec.layout import Layout
from reelq.spec.plan import GroupPlan
from support.engines import assert_same_clip, begin, load_engine, render, slow
from support.ranks import on_ranks


@pytest.fixture(scope="module")
def tiny():
    return load_engine("random:tiny")


def with_reference_clip(*weights):
    """Patch in a mode that puts a second, wholly given video before the one to denoise.

    Each of `weights` is for one step, and has a weight for each of three branches: the prompt with
    both videos, the prompt without the given video, and the negative prompt with both.
    """
    clip = modes.clip

    def mode(recipe, inputs, context):
        streams, (positive, negative) = clip(recipe, inputs, context)
        video = streams["video"]
        given = replace(video, latents=video.latents.flip(0), given=~video.given, sampler=None)
        both, by_branch = ("reference", "video"), list(zip(*weights, strict=True))
        return {"reference": given, "video": video}, [
            Branch(positive.prompts, both, by_branch[0]),
            Branch(positive.prompts, ("video",), by_branch[1]),
            Branch(negative.prompts, both, by_branch[2]),
        ]

    return mock.patch.object(modes, "clip", mode)


def one_step(engine, weights):
    with with_reference_clip(weights):
        generation = begin(engine, num_inference_steps=1)
    given = generation.streams["reference"].latents.clone()
    engine.step(generation)
    assert torch.equal(generation.streams["reference"].latents, given)
    return generation.streams["video"].latents.numpy()


def test_branch_sees_only_its_own_streams(tiny):
    alone = render(tiny, num_inference_steps=1, guidance_scale=1).latents
    np.testing.assert_array_equal(one_step(tiny, (0, 1, 0)), alone)
    assert abs(one_step(tiny, (1, 0, 0)) - alone).max() > 0.01


def test_velocity_is_the_weighted_sum_of_the_branches(tiny):
    # One step is linear in the velocity, so the latents add up as the velocities do.
    alone = [one_step(tiny, weights) for weights in ((1, 0, 0), (0, 1, 0), (0, 0, 1))]
    expected = 4.5 * alone[0] - 1.5 * alone[1] - 2 * alone[2]
    np.testing.assert_allclose(one_step(tiny, (4.5, -1.5, -2)), expected, rtol=0, atol=1e-4)


def cached_clip(engine):
    """Render with three branches and then two, skipping every step that may be skipped."""
    weights = [(4.5, -1.5, -2)] * 5 + [(0, 3, -2)] * 3
    with with_reference_clip(*weights), mock.patch.object(step_cache, "THRESHOLD", float("inf")):
        return render(engine, num_inference_steps=8, speedup="cache")


@pytest.mark.parametrize(
    "layout",
    [Layout(cfg=2, hsdp=2), slow(Layout(tensor=2, ulysses=2))],
    ids=lambda layout: layout.label,
)
def test_three_branches_give_one_ranks_clip(tiny, layout):
    expected = cached_clip(tiny)
    assert expected.computed_steps == 4  # Steps 0, 3, 5 and 7.
    for ours in on_ranks(GroupPlan(tiny.card, layout), cached_clip):
        assert_same_clip(ours, expected)


def test_decoding_does_not_keep_the_generation_in_memory(tiny):
    generation = begin(tiny, generate_sound=True)
    text = weakref.ref(generation.groups[0].conditioning.text)
    video, sound = (tiny.decode(generation, name) for name in ("video", "sound"))
    del generation
    assert text() is None
    assert sum(map(len, video)) == 9 and next(sound).shape == (2, 18_000)
