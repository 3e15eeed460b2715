"""Running the engine directly, without the service."""

from dataclasses import dataclass

import numpy as np
import torch

from reelq.engine.engine import Engine
from reelq.engine.source import describe, fetch
from reelq.spec.plan import GroupPlan
from reelq.spec.request import parse_request
from reelq.spec.resolve import resolve

SMALL = dict(prompt="A robot stacks boxes.", size="64x32", num_frames=9, num_inference_steps=5)


@dataclass
class Clip:
    timesteps: list[int]
    latents: np.ndarray
    frames: np.ndarray


def load_engine(model, device="cpu", **plan):
    card = describe(str(model))
    return Engine(GroupPlan(card, device=device, **plan), fetch(card), torch.device(device))


def recipe_for(card, **fields):
    return resolve(parse_request(SMALL | {"seed": 7} | fields), card)


def render(engine, **fields):
    generation = engine.begin(recipe_for(engine.card, **fields))
    while not generation.done:
        engine.step(generation)
    latents = generation.sampler.latents
    frames = np.concatenate(list(engine.decode(latents)))
    return Clip(generation.timesteps, latents.cpu().numpy(), frames)


def assert_same_clip(ours, expected):
    assert ours.timesteps == expected.timesteps
    np.testing.assert_allclose(ours.latents, expected.latents, rtol=0, atol=1e-4, equal_nan=False)
    assert ours.frames.shape == expected.frames.shape
    assert np.abs(ours.frames.astype(int) - expected.frames).max() <= 1
    assert expected.frames.std() > 10, "flat frames would agree with anything"
