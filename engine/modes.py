"""A mode is a function that builds a generation's streams and branches from a recipe.

Nothing below this file knows which mode it is running.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ..spec.recipe import Recipe
from .checkpoint.loading import Model
from .guidance import Branch
from .model import rotary
from .sampling.sampler import Sampler, draw_noise, make_sampler
from .sampling.schedule import Schedule
from .streams import Stream
from .text.cache import TokenIds

Inputs = Mapping[str, NDArray[Any]]
"""A job's decoded inputs by name. `input` is uint8 `[frames, height, width, 3]`, already sized."""


@dataclass(frozen=True)
class Context:
    """What a mode has to work with besides its recipe and inputs."""

    model: Model
    schedule: Schedule
    prompts: Sequence[TokenIds]
    """The tokenized prompt, followed by the negative prompt if the recipe uses guidance."""
    generator: torch.Generator
    """All noise comes from here, so the order in which streams are made affects the result."""


def clip(
    recipe: Recipe, inputs: Inputs, context: Context
) -> tuple[dict[str, Stream], list[Branch]]:
    """Text-, image- or video-to-video, with or without sound. An image is a clip of one frame."""
    streams = {"video": _video(recipe, context)}
    if recipe.input_frames:
        clean = _encode_input(recipe, inputs, context.model)
        streams["video"].condition_on(clean, recipe.condition_frame_indexes_vision)
    if recipe.sound_samples:
        streams["sound"] = _sound(recipe.sound_samples, context)
    return streams, _classifier_free_guidance(recipe, tuple(streams), context)


def _video(recipe: Recipe, context: Context) -> Stream:
    model, architecture = context.model, context.model.architecture
    shape = architecture.latent_shape(recipe.width, recipe.height, recipe.num_frames)
    noise, given, sampler = _from_noise((architecture.vae.z_dim, *shape), context)
    positions = rotary.video_positions(architecture, shape, recipe.fps)
    return Stream("video", noise, positions, given, sampler, model.video_decoder)


def _sound(samples: int, context: Context) -> Stream:
    architecture, decoder = context.model.architecture, context.model.sound_decoder
    assert architecture.sound is not None and decoder is not None
    tokens = architecture.sound.tokens(samples)
    noise, given, sampler = _from_noise((architecture.sound.vocoder_input_dim, tokens), context)

    def decode(latents: Tensor) -> Iterator[Tensor]:
        yield decoder(latents)[:, :samples]

    positions = rotary.sound_positions(architecture.transformer, tokens)
    return Stream("sound", noise, positions, given, sampler, decode)


def _from_noise(shape: tuple[int, ...], context: Context) -> tuple[Tensor, Tensor, Sampler]:
    """The latents, the `given` mask and the sampler of a stream that is all noise."""
    model, generator = context.model, context.generator
    return (
        draw_noise(shape, generator, model.device),
        torch.zeros(shape[1], dtype=torch.bool, device=model.device),
        make_sampler(model.architecture.scheduler, context.schedule.sigmas, generator),
    )


def _encode_input(recipe: Recipe, inputs: Inputs, model: Model) -> Tensor:
    frames, expected = inputs.get("input"), (recipe.input_frames, recipe.height, recipe.width, 3)
    if frames is None or frames.shape != expected:
        raise ValueError(f"This recipe needs an input named 'input' of shape {expected}")
    latents: Tensor = model.video_encoder(torch.tensor(frames))
    return latents


def _classifier_free_guidance(
    recipe: Recipe, streams: tuple[str, ...], context: Context
) -> list[Branch]:
    timesteps = context.schedule.timesteps
    scales = tuple(recipe.guidance_scale if recipe.guides_at(each) else 1 for each in timesteps)
    branches = [Branch(context.prompts[0], streams, scales)]
    if recipe.guided:
        branches.append(Branch(context.prompts[1], streams, tuple(1 - each for each in scales)))
    return branches
