"""Checkpoints in the format of NVIDIA's FP8 releases."""

import functools
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from reelq.bench.planning.hardware import GPUS
from reelq.bench.planning.planner import Planner, card_named
from reelq.doctor.files import check_files
from reelq.doctor.reference import DiffusersSampler
from reelq.engine.kernels import ops
from reelq.engine.model import linear
from reelq.spec.errors import CannotServe
from reelq.spec.layout import Layout
from reelq.spec.memory import GIB, Footprint, Residency
from support.checkpoints import edit_json
from support.engines import assert_same_clip, begin, recipe_for, render, slow
from support.oracle import reference
from support.ranks import on_ranks
from support.weights import (
    NVIDIAS_POLICY,
    engine_of,
    fp8_checkpoints,
    peft_adapter,
    quantization_config,
    served,
    transformer_tensors,
    with_adapter,
    with_tensors,
)

JOB = dict(num_inference_steps=3)
WITH_ADAPTER = JOB | dict(lora={"name": "whole", "scale": 0.5})


def plan(layout=None):
    return served(fp8_checkpoints()[0], layout, adapters={"whole": peft_adapter("whole")})


@functools.cache
def expected(scale):
    return reference("nano", JOB, with_adapter(fp8_checkpoints()[1], "whole", scale))


def work(engine):
    blocks = [*engine.model.text.blocks.parameters(), *engine.model.generation.blocks.parameters()]
    dtypes = {weight.dtype for weight in blocks if weight.ndim == 2}
    return dtypes, render(engine, **JOB), render(engine, **WITH_ADAPTER)


@pytest.mark.parametrize(
    "layout",
    [Layout(), Layout(offload=True), slow(Layout(tensor=2)), slow(Layout(ulysses=2, hsdp=2))],
    ids=lambda layout: layout.label,
)
def test_it_stays_fp8_and_gives_what_diffusers_gives_on_the_dequantized_weights(layout):
    planned = replace(plan(layout), resident=Residency(0, 1) if layout.offload else None)
    ranks = on_ranks(planned, work) if layout.gpus > 1 else [work(engine_of(planned))]
    for dtypes, plain, adapted in ranks:
        assert dtypes == {torch.float8_e4m3fn}
        assert_same_clip(plain, expected(0))
        assert_same_clip(adapted, expected(0.5))


def test_fp8_step_differs_from_a_16_bit_one_only_by_rounding_its_input():
    """So neither a fused projection's scale nor any of an adapter is lost."""
    engine, rows = engine_of(plan()), torch.randn(5, 64, generator=torch.Generator().manual_seed(0))
    strategies = begin(
        engine, **WITH_ADAPTER | dict(num_inference_steps=7, speedup="fp8")
    ).strategies
    layer, rounded = engine.model.generation.blocks[1].attention.qkv, ops.quantize(rows)
    wide = strategies[0].project(rounded.values.float() * rounded.scales, layer, None)
    torch.testing.assert_close(strategies[3].project(rows, layer, None), wide)
    assert (linear.Fp8().project(rows, layer, None) - wide).abs().max() > 0.1


@pytest.mark.parametrize(
    ("policy", "text", "steps"),
    [
        (NVIDIAS_POLICY, "-", "---88---"),
        (None, "8", "88888888"),
        (NVIDIAS_POLICY | {"first_steps": {"count": 3, "mode": "native"}}, "-", "88888---"),
        (NVIDIAS_POLICY | {"last_steps": {"count": 6}, "overlap": "native"}, "-", "--8-----"),
    ],
)
def test_step_policy_is_followed_only_on_a_card_with_fp8(
    tmp_path, monkeypatch, policy, text, steps
):
    folder = shutil.copytree(fp8_checkpoints()[0], tmp_path / "model")
    edit_json(folder / "transformer/config.json", quantization_config=quantization_config(policy))
    engine, seen = engine_of(served(folder)), []
    monkeypatch.setattr(engine.text, "encode", lambda *_: seen.append(linear.selected()))

    def kinds():
        strategies = begin(engine, num_inference_steps=8).strategies
        return "".join(
            "8" if type(strategy) is linear.Fp8 else "-" for strategy in (seen[-1], *strategies)
        )

    assert kinds() == "-" * 9
    monkeypatch.setattr(linear, "has_fp8", lambda *_: True)
    assert kinds() == text + steps


def test_a_pools_default_keeps_the_cache_and_drops_fp8():
    for asked, kept in (("cache", "fp8"), "cache"), ("fp8", "none"):
        assert served(fp8_checkpoints()[0], speedup=asked).card.speedup == kept


def test_missing_scale_and_unknown_policy_are_named(tmp_path):
    tensors = transformer_tensors(fp8_checkpoints()[0])
    del tensors["layers.2.mlp.up_proj.weight_scale"]
    folder = with_tensors(tmp_path, tensors, quantization_config=quantization_config(None))
    with pytest.raises(CannotServe, match=r"layers.2.mlp.up_proj.weight_scale is missing"):
        engine_of(served(folder))
    config = quantization_config(NVIDIAS_POLICY | {"type": "sigma"})
    edit_json(folder / "transformer/config.json", quantization_config=config)
    with pytest.raises(CannotServe, match='type = "sigma"'):
        served(folder)


def test_memory_arithmetic_and_planner_know_the_fp8_release():
    wide, narrow = (card_named(name, guardrails=False) for name in ("nano", "nano-fp8"))
    sizes = [Footprint(card, Layout(), "bfloat16").weights / GIB for card in (wide, narrow)]
    assert 12.5 < sizes[0] - sizes[1] < 13  # Its blocks have 13.9 billion weights.

    def latency(card, gpu):
        recipe = recipe_for(card, size="480p", num_frames=189, num_inference_steps=35)
        return Planner(card, recipe, GPUS[gpu], 1).rank()[0].latency_seconds.value

    assert latency(narrow, "h100") / latency(wide, "h100") == pytest.approx(41.2 / 50.3, rel=0.05)
    assert latency(narrow, "a100") == latency(wide, "a100")


@pytest.mark.slow
def test_doctor_reads_the_files_and_gives_diffusers_the_dequantized_weights():
    narrow, wide = fp8_checkpoints()
    noise = np.zeros((8, 3, 8, 8), np.float32)
    assert "have every tensor" in check_files(served(narrow).card, narrow)
    ours, theirs = (
        DiffusersSampler(served(folder), folder).sample(noise, "float32")
        for folder in (narrow, wide)
    )
    np.testing.assert_allclose(ours.stepped, theirs.stepped, rtol=0, atol=1e-5)
