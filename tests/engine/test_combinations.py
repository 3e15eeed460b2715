"""The approximations together: through the engine, across a saved state, and in other layouts.

Random weights suit none of them, so the checks here are loose or forced. FP8 attention runs on
the wheel on Hopper, and on a stand-in on a CPU.
"""

import functools
from contextlib import contextmanager
from dataclasses import replace
from itertools import combinations
from unittest import mock

import numpy as np
import pytest

from reelq.engine import fp8_attention
from reelq.engine.checkpoint.source import describe
from reelq.engine.engine import Engine
from reelq.spec.forcing import Forced
from reelq.spec.layout import Layout
from reelq.spec.plan import GroupPlan
from support import transfer
from support.engines import begin, load_engine, recipe_for, slow
from support.hopper import on_hopper
from support.ranks import on_ranks, over_gloo_and_nccl, wait_for_all
from support.resuming import denoised_chain

TINY = describe("random:tiny")
NAMES = ("cache", "fp8", "fp8_attention", "guidance_cache", "sparse")
MIXES = [",".join(mix) for count in range(1, 6) for mix in combinations(NAMES, count)]
EVERYTHING = MIXES[-1]
STEPS = 12


def recipe(speedup, card=TINY):
    """Return a recipe, which if it is sparse has just enough tokens for two pages."""
    fields = dict(speedup=speedup, num_inference_steps=STEPS, negative_prompt="blurry, " * 5)
    if "sparse" in speedup:
        fields |= dict(attention_tolerance=0.9, size="320x320", num_frames=17)
    return recipe_for(card, **fields)


@functools.cache
def tiny(device="cpu"):
    return load_engine(TINY.name, device, dtype="bfloat16" if device == "cuda" else "float32")


@contextmanager
def everything_applies(engine):
    with (
        on_hopper(engine.device),
        mock.patch.multiple(engine, least_fp8_tokens=0, forced=Forced(guidance_reuse=True)),
    ):
        yield


def denoise(engine, recipe, folder=None, resume_at=None):
    """Return the latents and the reports. Rank 0 saves each step, unless resuming."""
    with everything_applies(engine):
        chain = denoised_chain(engine, recipe, folder, resume_at)
        reports = chain.reports.model_dump(exclude_unset=True)
        reports["computed_steps"] = chain.computed_steps
    return chain.generation.streams["video"].latents.cpu().numpy(), reports


def assert_all_were_used(recipe, reports):
    assert (reports["computed_steps"] < STEPS) == ("cache" in recipe.speedups)
    if "fp8_attention" in recipe.speedups:
        assert 0 < reports["fp8_attention"]["share"] < 1
    if "guidance_cache" in recipe.speedups:
        assert reports["guidance_cache"]["saved_passes"] > 0
    if "sparse" in recipe.speedups:
        assert reports["sparse_attention"]["share"] < 0.95


def assert_resumes(engine, recipe, folder, steps):
    unbroken = denoise(engine, recipe, folder)
    latents, reports = unbroken
    assert np.isfinite(latents).all()
    assert_all_were_used(recipe, reports)
    for step in steps:
        np.testing.assert_equal(denoise(engine, recipe, folder, step), unbroken, f"from {step}")


@pytest.mark.parametrize("speedup", ["fast,guidance_cache", *map(slow, MIXES)])
def test_each_combination_resumes_to_the_same_bits(speedup, tmp_path):
    everywhere = speedup == EVERYTHING or "sparse" not in speedup
    assert_resumes(tiny(), recipe(speedup), tmp_path, range(1, STEPS + 1) if everywhere else [7])


@pytest.mark.gpu
@pytest.mark.parametrize("speedup", MIXES)
def test_each_combination_resumes_to_the_same_bits_on_a_gpu(speedup, tmp_path):
    assert_resumes(tiny("cuda"), recipe(speedup), tmp_path, [4, 7, 10])


@pytest.mark.parametrize("device", [slow("cpu"), pytest.param("cuda", marks=pytest.mark.gpu)])
def test_they_combine_for_two_controls_on_an_fp8_checkpoint(device, tmp_path):
    card, dtype = TINY.in_fp8(), tiny(device).dtype
    plan = GroupPlan(card, device=device, dtype=str(dtype).removeprefix("torch."))
    fields = dict(controls=transfer.given(depth=1, seg=2), control_guidance=2, size="448x448")
    fields |= dict(speedup=EVERYTHING, attention_tolerance=0.9, num_inference_steps=STEPS)
    engine = Engine(plan, None, tiny(device).device)
    assert_resumes(engine, transfer.recipe_with(card, 9, **fields), tmp_path, [7])


def test_fp8_attention_runs_at_the_inner_steps_and_stays_close():
    exact, _ = denoise(tiny(), recipe("none"))
    latents, reports = denoise(tiny(), recipe("fp8_attention"))
    assert 1e-4 < np.linalg.norm(latents - exact) / np.linalg.norm(exact) < 0.05
    report = reports["fp8_attention"]
    assert (report["share"], report["fallbacks"], report["unused"]) == (6 / STEPS, 0, None)
    assert 0.01 < report["error"] <= fp8_attention.TOLERANCE


def test_layers_that_all_fall_back_give_the_exact_bits(monkeypatch):
    monkeypatch.setattr(fp8_attention, "TOLERANCE", 0)
    latents, reports = denoise(tiny(), recipe("fp8_attention"))
    assert reports["fp8_attention"] == dict(share=0, error=0, fallbacks=2 * 6, unused=None)
    np.testing.assert_array_equal(latents, denoise(tiny(), recipe("none"))[0])


def test_fp8_attention_says_why_it_stays_off():
    def reason(**fields):
        return begin(tiny(), speedup="fp8_attention", **fields).unused["fp8_attention"]

    assert "Hopper" in reason()
    with on_hopper("cpu"):
        assert "this small" in reason(num_inference_steps=7)
    with everything_applies(tiny()):
        assert "first and last three steps" in reason(num_inference_steps=6)


# FP8 linear layers round otherwise in each layout, which test_layouts.py allows for.
IN_LAYOUTS = "cache,fp8_attention,guidance_cache,sparse"
EXACT = recipe(IN_LAYOUTS).model_copy(update=dict(speedup="none", attention_tolerance=None))


def on_each_rank(engine, narrow, wide):
    unbroken = denoise(engine, recipe(IN_LAYOUTS), wide)
    wait_for_all(engine)
    moved = [denoise(engine, recipe(IN_LAYOUTS), folder, 7) for folder in (wide, narrow)]
    return unbroken, *moved, denoise(engine, EXACT)


def distance(ours, expected):
    return np.linalg.norm(ours[0] - expected[0]) / np.linalg.norm(expected[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [Layout(tensor=2, ulysses=2), Layout(cfg=2, hsdp=2)], ids=lambda layout: layout.label
)
@over_gloo_and_nccl
def test_a_layouts_ranks_agree_and_take_over_from_one_rank(layout, tmp_path, placed):
    plan = placed(GroupPlan(TINY, layout))
    single = tiny(plan.device)
    plan = replace(plan, dtype=str(single.dtype).removeprefix("torch."))
    narrow = tmp_path / "narrow"
    narrow.mkdir()
    alone = denoise(single, recipe(IN_LAYOUTS), narrow)
    results = on_ranks(plan, on_each_rank, narrow, tmp_path)
    unbroken, _, widened, exact_in_layout = results[0]
    for own, resumed, *_ in results:
        np.testing.assert_equal((own, resumed), (unbroken, unbroken))
    narrowed = denoise(single, recipe(IN_LAYOUTS), tmp_path, 7)
    # Another layout rounds otherwise in FP8, and may then choose another page at a near tie.
    exact = denoise(single, EXACT)
    near = distance(alone, exact) / 4
    if plan.dtype == "bfloat16":  # Then a layout rounds even the exact job otherwise.
        near += distance(exact_in_layout, exact)
    report = unbroken[1]["guidance_cache"]
    if layout.cfg > 1:
        assert report["saved_passes"] == 0 and "CFG parallelism" in report["unused"]
        without = denoise(single, recipe(IN_LAYOUTS.replace("guidance_cache,", "")))
        assert distance(unbroken, without) < near
        # The job moves between a layout that saves passes and one that does not.
        saved = [moved[1]["guidance_cache"]["saved_passes"] for moved in (widened, narrowed)]
        assert min(saved) > 0 and np.isfinite([widened[0], narrowed[0]]).all()
    else:
        assert report["saved_passes"] == alone[1]["guidance_cache"]["saved_passes"] > 0
        assert max(distance(result, alone) for result in (unbroken, widened, narrowed)) < near
