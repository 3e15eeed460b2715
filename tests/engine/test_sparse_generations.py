"""Sparse attention through the engine: in every mode and layout, and across a saved state.

Random weights attend almost evenly, so only a large tolerance lets them leave a page out.
"""

import functools
from unittest import mock

import numpy as np
import pytest

from reelq.engine.checkpoint.source import describe
from reelq.engine.sparse import attention, blocks
from reelq.spec.forcing import Forced
from reelq.spec.layout import Layout
from reelq.spec.memory import Residency
from reelq.spec.plan import GroupPlan
from reelq.spec.sparse import PAGE
from support import actions, transfer
from support.engines import IMAGE, begin, load_engine, recipe_for, slow
from support.ranks import on_ranks, over_gloo_and_nccl, wait_for_all
from support.resuming import denoised_chain, run

TINY = describe("random:tiny")
LOOSE = dict(speedup="sparse", attention_tolerance=0.9, num_inference_steps=3)
CLIP = LOOSE | dict(size="320x320", num_frames=21, negative_prompt="blurry, " * 5)
CONTROLS = dict(controls=transfer.given(depth=1, seg=2), control_guidance=2)
# Guidance starts and stops, and the layers choose again, among steps that are skipped.
LONGER = dict(num_inference_steps=12, guidance_interval=[800, 950])
CASES = {
    "text": recipe_for(TINY, **CLIP),
    "picture": recipe_for(TINY, **LOOSE, size="768x768", num_frames=1, guidance_scale=1),
    "image with sound": recipe_for(TINY, **CLIP, input=IMAGE, generate_sound=True),
    "transfer": transfer.recipe_with(TINY, 9, **LOOSE | CONTROLS, size="448x448"),
    "policy": actions.recipe_on(
        TINY, actions.pixels(1, 320, 192), "policy", **LOOSE, size="256p", action_chunk_size=32
    ),
    "fp8": recipe_for(TINY, **CLIP | dict(speedup=["sparse", "fp8"], num_inference_steps=7)),
    "cache": recipe_for(TINY, **CLIP | LONGER | dict(speedup=["sparse", "cache"])),
}


@functools.cache
def tiny(device="cpu"):
    return load_engine(TINY.name, device)


def denoise(engine, recipe, folder=None, resume_at=None):
    """Return the video's latents and the report. Rank 0 saves each step, unless resuming."""
    chain = denoised_chain(engine, recipe, folder, resume_at)
    assert (chain.computed_steps < chain.steps) == ("cache" in recipe.speedups)
    report = chain.reports.model_dump()["sparse_attention"]
    return chain.generation.streams["video"].latents.cpu().numpy(), report


@functools.cache
def alone(case, device="cpu"):
    return denoise(tiny(device), CASES[case])


def without_sparse(recipe):
    speedup = min(recipe.speedups - {"sparse"}, default="none")
    return recipe.model_copy(update={"speedup": speedup, "attention_tolerance": None})


@pytest.mark.parametrize("case", [case if case == "text" else slow(case) for case in CASES])
def test_every_mode_leaves_blocks_out_and_is_dense_when_it_keeps_all(monkeypatch, case):
    latents, report = alone(case)
    dense, nothing = denoise(tiny(), without_sparse(CASES[case]))
    assert nothing is None and 0.4 < report["share"] < 0.95 and 0.05 < report["error"] <= 0.9
    assert np.abs(latents - dense).max() > 1e-3 and np.isfinite(latents).all()

    monkeypatch.setattr(tiny(), "forced", Forced(sparse_share=1))
    whole, report = denoise(tiny(), CASES[case])
    assert report["share"] == 1 and report["error"] < 1e-5
    # FP8 turns a difference in the last bit into one of a whole level.
    np.testing.assert_allclose(whole, dense, rtol=0, atol=0.1 if case == "fp8" else 1e-4)
    assert not np.array_equal(whole, dense), "the pages were never used"


def test_random_weights_stay_dense_and_give_the_exact_bits():
    recipe = recipe_for(TINY, **CLIP | dict(attention_tolerance=None))
    latents, report = denoise(tiny(), recipe)
    assert report == dict(share=1, error=0, fallbacks=0, forced_share=None)
    np.testing.assert_array_equal(latents, denoise(tiny(), without_sparse(recipe))[0])


def test_a_small_clip_is_dense_with_a_warning():
    assert "too few video tokens" in begin(tiny(), speedup="sparse").warnings[0]
    assert begin(tiny(), **CLIP).warnings == []


def test_text_sound_and_given_frames_are_on_no_optional_page(monkeypatch):
    weigh = mock.Mock(wraps=blocks.weigh)
    monkeypatch.setattr(blocks, "weigh", weigh)
    denoise(tiny(), CASES["image with sound"])
    _, _, tiles = weigh.call_args_list[0].args
    optional = tiles.keys[: tiles.pages * PAGE]
    assert len(tiles.keys) > 600 and 100 <= optional.min() < optional.max() < 600


@pytest.mark.slow
@pytest.mark.parametrize("case", ["cache", "fp8", "transfer"])
def test_it_resumes_from_every_step_to_the_same_bits(case, tmp_path):
    unbroken = denoise(tiny(), CASES[case], tmp_path)
    for step in range(1, CASES[case].steps + 1):
        np.testing.assert_equal(denoise(tiny(), CASES[case], tmp_path, step), unbroken, str(step))


@pytest.mark.slow
def test_a_chain_reports_on_all_its_chunks_also_when_resumed(tmp_path):
    fields = CLIP | dict(size="256x256", num_frames=45, num_video_frames_per_chunk=25)
    recipe = recipe_for(TINY, **fields)
    unbroken = run(tiny(), recipe, tmp_path)
    assert recipe.num_chunks == 2 and unbroken["sparse_attention"]["share"] < 0.95
    assert unbroken["sparse_attention"] != denoise(tiny(), recipe)[1]
    np.testing.assert_equal(run(tiny(), recipe, tmp_path, 5), unbroken)


def falling_back(engine):
    recipe = recipe_for(TINY, **CLIP | dict(attention_tolerance=0.05))
    with mock.patch.object(attention, "TARGET_SHARE_OF_TOLERANCE", 10):
        return denoise(engine, recipe)


def on_each_rank(engine, narrow, wide):
    results = {case: denoise(engine, CASES[case]) for case in ("image with sound", "transfer")}
    results["cache"] = denoise(engine, CASES["cache"], wide)
    wait_for_all(engine)
    resumed = [denoise(engine, CASES["cache"], folder, 7) for folder in (wide, narrow)]
    return results, *resumed, falling_back(engine)


def assert_close(ours, expected):
    np.testing.assert_allclose(ours[0], expected[0], rtol=0, atol=1e-4)
    assert ours[1] == pytest.approx(expected[1], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    # Two ranks share each of this model's key heads in the first.
    [Layout(tensor=2, ulysses=2, offload=True), Layout(cfg=2, ulysses=2, hsdp=2)],
    ids=lambda layout: layout.label,
)
@over_gloo_and_nccl
def test_every_rank_of_a_layout_decides_and_resumes_as_one_rank_does(layout, tmp_path, placed):
    plan = placed(GroupPlan(TINY, layout, resident=Residency(0, 0) if layout.offload else None))
    single, narrow = tiny(plan.device), tmp_path / "narrow"
    narrow.mkdir()
    unbroken = denoise(single, CASES["cache"], narrow)
    fallen = falling_back(single)
    assert fallen[1] == dict(share=1, error=0, fallbacks=2, forced_share=None)
    for results, resumed, widened, fell in on_ranks(plan, on_each_rank, narrow, tmp_path):
        for case, result in results.items():
            assert_close(result, alone(case, plan.device))
        np.testing.assert_equal(resumed, results["cache"])
        assert_close(widened, unbroken)
        assert_close(fell, fallen)
    assert_close(denoise(single, CASES["cache"], tmp_path, 7), unbroken)
