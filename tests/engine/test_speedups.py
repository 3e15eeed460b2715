"""The step cache and FP8 linear layers: what they skip or round, and only when asked."""

import diffusers
import numpy as np
import pytest
import torch

from reelq.engine.kernels import ops
from reelq.engine.model import linear
from reelq.engine.sampling import step_cache
from support.checkpoints import checkpoint
from support.engines import IMAGE, assert_same_clip, begin, render, slow
from support.oracle import engine, reference


@pytest.mark.parametrize(
    "fields",
    [dict(input=IMAGE, generate_sound=True), slow({}), slow(dict(guidance_scale=1))],
    ids=str,
)
@pytest.mark.parametrize("threshold", [step_cache.THRESHOLD, slow(2.0)])
def test_step_cache_matches_diffusers(monkeypatch, threshold, fields):
    monkeypatch.setattr(step_cache, "THRESHOLD", threshold)
    fields = fields | dict(num_inference_steps=30, size="80x48", flow_shift=3)
    pipe = diffusers.Cosmos3OmniPipeline.from_pretrained(checkpoint("nano"))
    pipe.transformer.enable_cache(diffusers.SeaCacheConfig(threshold=threshold))
    passes = []
    pipe.transformer.layers[0].register_forward_hook(lambda *_: passes.append(1))

    ours = render(engine("nano"), speedup="cache", **fields)
    assert_same_clip(ours, reference("nano", fields, pipe))
    assert ours.computed_steps == len(passes) / (1 if "guidance_scale" in fields else 2)
    assert 11 <= ours.computed_steps < 30


def test_step_cache_runs_the_step_at_which_guidance_changes(monkeypatch):
    monkeypatch.setattr(step_cache, "THRESHOLD", float("inf"))
    nano, skipped = engine("nano"), []
    generation = begin(nano, speedup="cache", num_inference_steps=9, guidance_interval=[900, 990])
    while not generation.done:
        nano.step(generation)
        skipped.append(generation.cache.skips)
    assert "".join(str(len(generation.active_branches(step))) for step in range(9)) == "122221111"
    assert "".join("s" if skip else "-" for skip in skipped) == "--ss--ss-"


def test_fp8_leaves_the_first_and_last_three_steps_and_the_text_exact(monkeypatch):
    nano, rounded = engine("nano"), []
    real = ops.quantize
    monkeypatch.setattr(ops, "quantize", lambda x: rounded.append(1) or real(x))
    generation = begin(nano, speedup="fp8", num_inference_steps=9, prompt="never seen")
    counts = []
    while not generation.done:
        nano.step(generation)
        counts.append(len(rounded))
        rounded.clear()
    assert counts == [0, 0, 0, 24, 24, 24, 0, 0, 0]  # 3 layers, 4 projections, 2 sides
    assert "here it is slower" in generation.warnings[0]


def test_fp8_is_close_to_exact_but_not_the_same():
    exact, fp8 = (
        render(engine("nano"), num_inference_steps=12, speedup=s) for s in ("none", "fp8")
    )
    assert 1e-4 < np.linalg.norm(fp8.latents - exact.latents) / np.linalg.norm(exact.latents) < 0.05


def test_fp8_scales_each_row_on_its_own():
    torch.manual_seed(0)
    rows = torch.randn(4, 256) * torch.tensor([[1e-6], [1], [1e6], [0]])
    layer = linear.Linear(256, 64, bias=False)
    exact, rounded = (
        strategy().project(rows, layer, None) for strategy in (linear.Plain, linear.Fp8)
    )
    assert ((rounded - exact).norm(dim=1)[:3] / exact.norm(dim=1)[:3]).max() < 0.05
    assert not rounded[3].any()
