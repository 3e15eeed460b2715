"""A chain goes on from the state after any of its steps, in the same layout or in another."""

import functools
import random

import numpy as np
import pytest
import torch

from reelq.engine import state
from reelq.engine.checkpoint.source import describe
from reelq.spec.layout import Layout
from reelq.spec.memory import Residency
from reelq.spec.plan import GroupPlan
from support.checkpoints import checkpoint, distilled
from support.engines import load_engine, recipe_for, slow
from support.ranks import on_ranks, over_gloo_and_nccl, wait_for_all
from support.resuming import assert_resumes_exactly, cases, run
from support.weights import engine_of, fp8_checkpoints, peft_adapter, served

TINY = describe("random:tiny")
CASES = cases(TINY)
QUICK = ("image with sound", "long", "cache")


@functools.cache
def tiny(device="cpu"):
    return load_engine(TINY.name, device)


@pytest.mark.parametrize("case", [case if case in QUICK else slow(case) for case in CASES])
def test_every_mode_resumes_from_every_step_to_the_same_bits(case, tmp_path):
    assert_resumes_exactly(tiny(), CASES[case], tmp_path)


@pytest.mark.slow
def test_a_sampler_that_draws_noise_resumes_to_the_same_bits(tmp_path):
    engine = load_engine(distilled())
    chain = dict(size="32x32", num_video_frames_per_chunk=5, num_inference_steps=None)
    assert_resumes_exactly(engine, recipe_for(engine.card, **chain), tmp_path)


@pytest.mark.slow
def test_an_adapter_and_a_quantized_checkpoint_resume_to_the_same_bits(tmp_path):
    engine = engine_of(served(checkpoint("nano"), adapters={"a": peft_adapter("whole")}))
    assert_resumes_exactly(engine, recipe_for(engine.card, lora={"name": "a"}), tmp_path)
    engine = engine_of(served(fp8_checkpoints()[0]))
    assert_resumes_exactly(engine, recipe_for(engine.card, num_inference_steps=8), tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("offload", [False, True])
def test_every_mode_resumes_to_the_same_bits_on_a_gpu(offload, tmp_path):
    plan = dict(layout=Layout(offload=True), resident=Residency(0, 0)) if offload else {}
    engine = load_engine(TINY.name, "cuda", dtype="bfloat16", **plan)
    for recipe in CASES.values():
        assert_resumes_exactly(engine, recipe, tmp_path)


def run_each(engine, folder, steps):
    """Resume each case at its step. Where that is None, save it."""
    for case in steps:
        (folder / case).mkdir(parents=True, exist_ok=True)
    return {case: run(engine, CASES[case], folder / case, step) for case, step in steps.items()}


def wide_work(engine, folder, steps):
    unbroken = run_each(engine, folder / "wide", dict.fromkeys(steps))
    wait_for_all(engine)
    return unbroken, *(run_each(engine, folder / name, steps) for name in ("wide", "narrow"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [Layout(tensor=2), Layout(cfg=2, ulysses=2, hsdp=2)], ids=lambda layout: layout.label
)
@over_gloo_and_nccl
def test_a_state_resumes_exactly_in_its_layout_and_within_rounding_in_another(
    layout, tmp_path, placed
):
    chance, names = random.Random(layout.label), (*QUICK, "policy", "cached transfer")
    steps = {case: chance.randrange(1, CASES[case].steps) for case in names}
    plan = placed(GroupPlan(TINY, layout))
    narrow = run_each(tiny(plan.device), tmp_path / "narrow", dict.fromkeys(steps))
    wide, resumed, widened = on_ranks(plan, wide_work, tmp_path, steps)[0]
    np.testing.assert_equal(resumed, wide)
    for moved in (widened, run_each(tiny(plan.device), tmp_path / "wide", steps)):
        for case, streams in moved.items():
            for name, values in streams.items():
                most = 1 if name == "video" else 1e-4
                assert np.abs(values.astype(float) - narrow[case][name]).max() <= most, (case, name)


def test_a_file_that_needs_pickle_is_not_read(tmp_path):
    np.savez(tmp_path / "state.npz", step=np.array([{}]))
    with pytest.raises(ValueError, match="allow_pickle"):
        state.read(tmp_path / "state.npz", torch.device("cpu"))
