"""Runs the engine directly, without the service."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from reelq.engine.checkpoint.source import describe, fetch
from reelq.engine.devices import take_device
from reelq.engine.engine import Engine
from reelq.spec.plan import GroupPlan
from reelq.spec.presets import RANDOM_MODELS
from reelq.spec.request import parse_request
from reelq.spec.resolve import resolve

SMALL = dict(prompt="A robot stacks boxes.", size="64x32", num_frames=9, num_inference_steps=5)
IMAGE, VIDEO = "image_" + "0" * 32, "video_" + "0" * 32


@dataclass
class Clip:
    timesteps: list[float]
    latents: np.ndarray
    frames: np.ndarray
    sound: np.ndarray | None = None
    computed_steps: int | None = None


def slow(*values):
    """Return a case for `parametrize` that only the slow tests run."""
    return pytest.param(*values, marks=pytest.mark.slow)


def sweep(models, cases, quick):
    """Pair every model with every case. The first model's cases and `quick` are not marked slow."""
    return [
        (model, case) if model == models[0] or case == quick else slow(model, case)
        for model in models
        for case in cases
    ]


def load_engine(model, device="cpu", **plan):
    card = describe(str(model))
    plan = GroupPlan(card, device=device, gpus=(0,) if device == "cuda" else (), **plan)
    return Engine(plan, fetch(card), take_device(plan))


def with_wide_heads(model, device, **plan):
    """Return a random model's engine, with the head size that FlashAttention-3 is built for."""
    card = RANDOM_MODELS[model]
    wide = dict(head_dim=128, rope_axes_dim=(24, 20, 20), hidden_size=256, intermediate_size=256)
    transformer = card.architecture.transformer.model_copy(update=wide)
    architecture = card.architecture.model_copy(update={"transformer": transformer})
    card = card.model_copy(update={"architecture": architecture})
    plan = GroupPlan(card, device=device, gpus=(0,) if device == "cuda" else (), **plan)
    return Engine(plan, None, take_device(plan))


def recipe_for(card, **fields):
    return resolve(parse_request(SMALL | {"seed": 7} | fields), card)


def input_frames(recipe):
    shape = (recipe.input_frames, recipe.height, recipe.width, 3)
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


def coarsely_encoded(frames, model):
    """Stand in for the VAE's encoder, where that would take most of a test's time."""
    latents = torch.tensor(frames[::4, ::16, ::16] / 128 - 1, device=model.device)
    return latents.float().movedim(-1, 0).repeat(16, 1, 1, 1)


def begin(engine, **fields):
    recipe = recipe_for(engine.card, **fields)
    return engine.begin(recipe, {"input": input_frames(recipe)} if recipe.input else {})


def finish(engine, generation):
    while not generation.done:
        engine.step(generation)
    decoded = {
        name: np.concatenate(list(engine.decode(generation, name))) for name in generation.denoised
    }
    return Clip(
        generation.schedule.timesteps,
        generation.streams["video"].latents.cpu().numpy(),
        decoded["video"],
        decoded.get("sound"),
        generation.computed_steps,
    )


def render(engine, **fields):
    return finish(engine, begin(engine, **fields))


def assert_same_clip(ours, expected):
    assert ours.timesteps == expected.timesteps
    np.testing.assert_allclose(ours.latents, expected.latents, rtol=0, atol=1e-4, equal_nan=False)
    assert ours.frames.shape == expected.frames.shape
    assert np.abs(ours.frames.astype(int) - expected.frames).max() <= 1
    assert expected.frames.std() > 10, "flat frames would agree with anything"
    assert (ours.sound is None) == (expected.sound is None)
    if expected.sound is not None:
        np.testing.assert_allclose(ours.sound, expected.sound, rtol=0, atol=1e-4, equal_nan=False)
        assert 0.01 < expected.sound.std() < 0.9, "so would silence, or a clipped waveform"
