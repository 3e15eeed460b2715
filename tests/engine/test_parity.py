"""Our engine against diffusers' `Cosmos3OmniPipeline`, in float32."""

import json

import numpy as np
import pytest
import torch
from diffusers import UniPCMultistepScheduler

from reelq.engine.codecs.vae import decoder
from reelq.engine.sampling.sampler import UniPC
from reelq.engine.sampling.schedule import make_schedule
from reelq.spec.architecture import SchedulerConfig
from reelq.spec.errors import InvalidRequest
from reelq.spec.presets import RANDOM_MODELS
from support.checkpoints import KARRAS, TRANSFORMERS, pipeline
from support.engines import assert_same_clip, recipe_for, render, sweep
from support.oracle import engine, reference

TEMPLATES = dict(use_resolution_template=True, use_duration_template=True)
REQUESTS = {
    "defaults": {},
    "as diffusers by default": dict(schedule="checkpoint", use_system_prompt=True, **TEMPLATES),
    "no guidance": dict(guidance_scale=1, use_system_prompt=True),
    "no guidance, Karras": dict(guidance_scale=1, schedule="checkpoint"),
    "odd latent sides": dict(size="80x48", num_frames=13, negative_prompt="blurry, " * 9 + "dim"),
    "other rate": dict(fps=29.97, flow_shift=3, use_duration_template=True, seed=-5),
    "one latent pixel, one step": dict(size="16x16", num_frames=5, num_inference_steps=1),
    "35 steps": dict(num_inference_steps=35, fps=10, use_resolution_template=True),
}


@pytest.mark.parametrize(
    ("name", "case"), sweep(["nano", "super", "edge"], REQUESTS, quick="odd latent sides")
)
def test_clip_matches_diffusers(name, case):
    assert_same_clip(render(engine(name), **REQUESTS[case]), reference(name, REQUESTS[case]))


@pytest.mark.parametrize("name", sorted(set(TRANSFORMERS) - {"nano", "super", "edge"}))
def test_every_config_value_is_read(name):
    fields = dict(size="80x48", fps=12)
    assert_same_clip(render(engine(name), **fields), reference(name, fields))


def test_structured_prompt_and_rounded_frames_match_given_the_resolved_request():
    fields = dict(prompt={"scene": "a forklift", "fps": 1}, num_frames=6, **TEMPLATES)
    recipe = recipe_for(engine("nano").card, **fields)
    assert json.loads(recipe.prompt)["fps"] == 24 and recipe.num_frames == 9
    resolved = dict(prompt=recipe.prompt, negative_prompt=recipe.negative_prompt, num_frames=9)
    assert_same_clip(render(engine("nano"), **fields), reference("nano", resolved))


def test_guidance_stops_outside_its_interval():
    ours = render(engine("nano"), guidance_interval=[950, 1000])
    assert [timestep >= 950 for timestep in ours.timesteps] == [True, True, False, False, False]
    assert_same_clip(ours, reference("nano", dict(guidance_interval=[950, 1000])))
    assert abs(ours.latents - render(engine("nano")).latents).max() > 0.01


def test_decoding_in_chunks_of_one_frame_matches(monkeypatch):
    monkeypatch.setattr(decoder, "CHUNK_PIXELS", 1)
    fields = dict(num_frames=21)
    assert_same_clip(render(engine("nano"), **fields), reference("nano", fields))


def test_long_prompt_is_cut_before_the_closing_tokens_with_a_warning():
    recipe = recipe_for(engine("nano").card, prompt="x" * 100, max_sequence_length=30)
    whole, _ = pipeline("nano").tokenize_prompt(
        "x" * 100,
        use_system_prompt=False,
        add_duration_template=False,
        add_resolution_template=False,
    )
    (positive, negative), warnings = engine("nano").text.tokenize(recipe)
    assert list(positive) == whole[:30] + whole[-2:]
    assert len(negative) < 30
    assert warnings == [
        "prompt was cut from 119 to 30 tokens; raise max_sequence_length to keep it whole"
    ]


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("shifted", [999, 996, 913, 377, 227]), ("checkpoint", [995, 994, 929, 174, 128])],
)
def test_timesteps_are_the_published_ones(schedule, expected):
    card = RANDOM_MODELS["random:nano"]
    recipe = recipe_for(card, num_inference_steps=35, schedule=schedule)
    timesteps = make_schedule(card.architecture.scheduler, recipe).timesteps
    assert [timesteps[step] for step in (0, 1, 17, 33, 34)] == expected


@pytest.mark.parametrize(
    "changes",
    [
        dict(solver_order=1),
        dict(solver_order=3),
        dict(disable_corrector=[0, 3]),
        dict(solver_type="bh1"),
        dict(use_karras_sigmas=False, flow_shift=3.0),
        dict(use_karras_sigmas=False, flow_shift=3.0, use_native_flow_schedule=True),
    ],
    ids=str,
)
def test_sampler_follows_the_checkpoints_scheduler_config(changes):
    config, steps = SchedulerConfig(**KARRAS | changes), 9
    recipe = recipe_for(RANDOM_MODELS["random:tiny"], schedule="checkpoint", num_inference_steps=9)
    schedule = make_schedule(config, recipe)
    theirs = UniPCMultistepScheduler.from_config(KARRAS | changes)
    native = np.linspace(0.999, 0, steps + 1)[:-1] if config.use_native_flow_schedule else None
    theirs.set_timesteps(steps, sigmas=native)
    assert schedule.timesteps == theirs.timesteps.tolist()

    x = torch.randn(1, 4, 50, generator=torch.Generator().manual_seed(0))
    sampler, ours = UniPC(config, schedule.sigmas), x
    # Not the last step: diffusers' bh1 makes NaN of it. Whole clips cover it above.
    for step, timestep in enumerate(theirs.timesteps[:-1]):
        x = theirs.step(torch.sin(3 * x), timestep, x).prev_sample
        ours = sampler.advance(step, ours, torch.sin(3 * ours))
        torch.testing.assert_close(ours, x, rtol=0, atol=1e-5)


def test_a_long_prompt_is_cut_only_if_a_limit_is_asked_for():
    nano = engine("nano")
    (prompt, _), warnings = nano.text.tokenize(recipe_for(nano.card, prompt="x" * 5000))
    assert len(prompt) > 5000 and not warnings
    with pytest.raises(InvalidRequest, match="set max_sequence_length"):
        nano.text.tokenize(recipe_for(nano.card, prompt="x" * 17_000))
