"""A mode is a function that builds a generation's streams and branches from a recipe.

Nothing below this file knows which mode it is running.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..spec.errors import InvalidRequest
from ..spec.recipe import KEEP_MASK, KEPT, ActionRecipe, Chunk, Recipe
from ..spec.views import view_input_name
from .checkpoint.loading import LoadedModel
from .devices import to_device
from .guidance import Branch
from .model import rotary
from .model.modalities import ActionDomain
from .sampling.sampler import Sampler, draw_noise, make_sampler
from .sampling.schedule import Schedule
from .streams import KeptRegion, Stream
from .text.cache import TokenIds

Inputs = Mapping[str, NDArray[Any]]
"""A chunk's inputs by name.

`input` is `[frames, height, width, 3]` from 0 to 255, already sized. `previous` is the end of the
chunk before, and `control_edge` and the like are the controls' frames within the chunk, both in
the same form. So are `kept` and `keep_mask`, for a transfer that keeps a part of its input.
`state` is the robot's state from an OpenPI call, in the form of one action.

With `views`, the inputs are too large to hold at once, so each comes as `encode_view`'s latents.
"""


@dataclass(frozen=True)
class Context:
    """What a mode has to work with besides its recipe and inputs."""

    model: LoadedModel
    chunk: Chunk
    schedule: Schedule
    prompts: Sequence[TokenIds]
    """Each camera's tokenized prompt, and then the negative one if the recipe uses guidance."""
    generator: torch.Generator
    """All noise comes from here, so the order in which streams are made affects the result."""


def build(
    recipe: Recipe, inputs: Inputs, context: Context
) -> tuple[dict[str, Stream], list[Branch]]:
    """Return the streams and branches of the recipe's mode."""
    if recipe.actions:
        return clip_with_actions(recipe, inputs, context)
    if recipe.views:
        return cameras(recipe, inputs, context)
    if recipe.transfer:
        return transfer(recipe, inputs, context)
    return clip(recipe, inputs, context)


def clip(
    recipe: Recipe, inputs: Inputs, context: Context
) -> tuple[dict[str, Stream], list[Branch]]:
    """Build text-, image- or video-to-video, with or without sound. An image is one frame."""
    streams = {"video": _conditioned_video(recipe, inputs, context)}
    if recipe.sound_samples:
        streams["sound"] = _sound(recipe.sound_samples, context)
    return streams, _classifier_free_guidance(recipe, tuple(streams), context)


def transfer(
    recipe: Recipe, inputs: Inputs, context: Context
) -> tuple[dict[str, Stream], list[Branch]]:
    """Build a video that follows its controls, which are clean clips at the video's positions."""
    assert recipe.transfer is not None
    model, video = context.model, _conditioned_video(recipe, inputs, context)
    streams = {}
    for control in recipe.controls:
        frames = _mirrored(inputs[control.name], recipe.chunk_shape[2])
        latents, given = encode_frames(frames, model), torch.ones_like(video.given)
        streams[control.name] = Stream(
            "video", latents, video.positions, given, None, model.video_decoder, control.weight
        )
    if recipe.keep_mask:
        video.kept = _kept_region(recipe, inputs, context)
    streams["video"] = video
    return streams, _control_guidance(recipe, tuple(streams), context)


def cameras(
    recipe: Recipe, inputs: Inputs, context: Context
) -> tuple[dict[str, Stream], list[Branch]]:
    """Build several cameras that follow their controls. Each stream has their frames in turn."""
    model, count = context.model, recipe.cameras
    frames, rows, columns = model.architecture.latent_shape(*recipe.chunk_shape)
    shape = model.architecture.vae.z_dim, count * frames, rows, columns
    noise, given, sampler = _from_noise(shape, context)
    positions = rotary.video_positions(model.architecture, (frames, rows, columns), recipe.fps)

    def decode(latents: Tensor) -> Iterator[Tensor]:
        for own in latents.chunk(count, dim=1):
            yield from first_frames(model.video_decoder(own), recipe.num_frames)

    video = Stream("video", noise, positions.repeat(count, 1), given, sampler, decode)
    controls, clean, held = torch.empty_like(noise), torch.empty_like(noise), []
    for index, view in enumerate(recipe.views):
        first = index * frames
        controls[:, first : first + frames] = torch.tensor(
            inputs[view_input_name(index, "control")]
        )
        if view.input:
            start = torch.tensor(inputs[view_input_name(index, "input")])
            clean[:, first : first + start.shape[1]] = start
            held += [first + frame for frame in recipe.condition_frame_indexes_vision]
    if held:
        video.condition_on(clean, held)
    control = Stream("video", controls, video.positions, torch.ones_like(given), None, decode)
    streams = {"controls": control, "video": video}
    return streams, _control_guidance(recipe, tuple(streams), context)


def encode_view(frames: NDArray[Any], model: LoadedModel) -> NDArray[Any]:
    """Encode one camera's input as latents. Its last frame is repeated to fill a latent frame."""
    missing = (1 - len(frames)) % model.architecture.vae.scale_factor_temporal
    filled = np.pad(frames, ((0, missing), (0, 0), (0, 0), (0, 0)), "edge")
    latents: Tensor = model.video_encoder(torch.from_numpy(filled))
    return latents.cpu().numpy()


def first_frames(pieces: Iterable[Tensor], count: int) -> Iterator[Tensor]:
    """Leave out the decoded frames after the first `count`, which only filled a latent frame."""
    for piece in pieces:
        yield piece[:count]
        count -= len(piece)


def clip_with_actions(
    recipe: Recipe, inputs: Inputs, context: Context
) -> tuple[dict[str, Stream], list[Branch]]:
    """Build forward dynamics, inverse dynamics or a policy. They differ only in what is given."""
    model, actions = context.model, recipe.actions
    assert actions is not None
    if model.generation.modalities.actions is None:
        raise InvalidRequest("action_mode: this checkpoint's files hold no action weights")
    video = _video(recipe, context)
    start = inputs["input"] if "input" in inputs else inputs["previous"]
    frames = on_canvas(start, *actions.canvas)
    _, _, rows, columns = video.latents.shape
    clean = model.video_encoder(torch.from_numpy(frames))[..., :rows, :columns]
    video.condition_on(clean, recipe.condition_frame_indexes_vision)
    state = inputs["state"].tolist() if "state" in inputs else actions.state
    streams = {"video": video, "actions": _actions(recipe, actions, state, context)}
    return streams, _classifier_free_guidance(recipe, tuple(streams), context)


def _conditioned_video(recipe: Recipe, inputs: Inputs, context: Context) -> Stream:
    """Return the video's stream, which starts from the chunk before or else from any input."""
    model, video = context.model, _video(recipe, context)
    # Rounding the frames that the next chunk starts from would change all of that chunk a little.
    video.decoder = partial(model.video_decoder, unrounded=recipe.chunk_overlap)
    if context.chunk.overlap:
        clean = encode_frames(inputs["previous"], model)
        video.condition_on(clean, range(clean.shape[1]))
    elif recipe.input_frames and not context.chunk.number:
        frames = inputs.get("input")
        shape = (recipe.input_frames, recipe.height, recipe.width, 3)
        if frames is None or frames.shape != shape:
            raise ValueError(f"This recipe needs an input named 'input' of shape {shape}")
        video.condition_on(encode_frames(frames, model), recipe.condition_frame_indexes_vision)
    return video


def _kept_region(recipe: Recipe, inputs: Inputs, context: Context) -> KeptRegion:
    model, length = context.model, recipe.chunk_shape[2]
    mask = kept_latents(_mirrored(inputs[KEEP_MASK][..., 0], length), model)
    clean = encode_frames(_mirrored(inputs[KEPT], length), model)
    return KeptRegion(clean, mask, context.schedule.sigmas)


def kept_latents(mask: NDArray[Any], model: LoadedModel) -> Tensor:
    """Mark each latent of which at least half of the pixels are white in `[frames, H, W]`."""
    vae, white = model.architecture.vae, to_device(torch.from_numpy(mask > 127), model.device)
    # A clip's first latent frame holds one frame, and each later one several.
    first = white[:1].expand(-len(white) % vae.scale_factor_temporal, -1, -1)
    cell = vae.scale_factor_temporal, vae.scale_factor_spatial, vae.scale_factor_spatial
    return torch.nn.functional.avg_pool3d(torch.cat([first, white])[None].float(), cell)[0] >= 0.5


def _video(recipe: Recipe, context: Context) -> Stream:
    model, architecture = context.model, context.model.architecture
    shape = architecture.latent_shape(*recipe.chunk_shape)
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


def _actions(
    recipe: Recipe, actions: ActionRecipe, state: list[float] | None, context: Context
) -> Stream:
    """Return a stream with a token for each frame after the first, and one for any robot state."""
    architecture, chunk = context.model.architecture, context.chunk
    frames = range(1 if state is None else 0, recipe.chunk_shape[2])
    channels = architecture.transformer.action_channels or 0
    # diffusers draws noise for the padding too, and one action after another.
    noise, _, sampler = _from_noise((len(frames), channels), context)
    given = noise.new_zeros(len(frames), dtype=torch.bool)

    def decode(latents: Tensor) -> Iterator[Tensor]:
        yield latents.mT[1 - frames.start : chunk.length - frames.start]

    positions = rotary.action_positions(architecture, frames, recipe.fps)
    modality, latents = ActionDomain(actions.domain_id), noise.mT[: actions.width].contiguous()
    stream = Stream(modality, latents, positions, given, sampler, decode)
    known = [] if state is None else [state]
    if actions.given:
        known = actions.given[chunk.start :][: len(frames)]
        known += known[-1:] * (len(frames) - len(known))
    if known:
        stream.condition_on(noise.new_tensor(actions.in_model_units(known)).mT, range(len(known)))
    return stream


def on_canvas(frames: NDArray[Any], width: int, height: int) -> NDArray[Any]:
    """Fill the canvas to the right and below with a reflection, or failing that with the edge."""
    below, right = height - frames.shape[1], width - frames.shape[2]
    reflects = below < frames.shape[1] and right < frames.shape[2]
    margins = (0, 0), (0, below), (0, right), (0, 0)
    return np.pad(frames, margins, "reflect") if reflects else np.pad(frames, margins, "edge")


def _from_noise(shape: tuple[int, ...], context: Context) -> tuple[Tensor, Tensor, Sampler]:
    """Return the latents, the `given` mask and the sampler of a stream that is all noise."""
    model, generator = context.model, context.generator
    return (
        draw_noise(shape, generator, model.device),
        torch.zeros(shape[1], dtype=torch.bool, device=model.device),
        make_sampler(model.architecture.scheduler, context.schedule.sigmas, generator),
    )


def encode_frames(frames: NDArray[Any], model: LoadedModel) -> Tensor:
    """Encode frames as latents, leaving out any last ones that do not fill a latent frame."""
    spare = (len(frames) - 1) % model.architecture.vae.scale_factor_temporal
    latents: Tensor = model.video_encoder(torch.tensor(frames[: len(frames) - spare]))
    return latents


def _mirrored(frames: NDArray[Any], count: int) -> NDArray[Any]:
    """Fill a short chunk by playing it backwards from its end, as often as it takes."""
    order = list(range(len(frames)))
    while len(order) < count:
        order += order[:0:-1] if len(order) > 1 else order
    return frames[order[:count]]


def _control_guidance(recipe: Recipe, streams: tuple[str, ...], context: Context) -> list[Branch]:
    """Split the prompt's weight between a pass with the controls and one without."""
    full, *negative = _classifier_free_guidance(recipe, streams, context)
    controlled, free = zip(*map(recipe.control_weights, context.schedule.timesteps), strict=True)
    branches = [
        Branch(full.prompts, full.streams, controlled),
        Branch(full.prompts, ("video",), free),
        *negative,
    ]
    return [branch for branch in branches if any(branch.weights)]


def _classifier_free_guidance(
    recipe: Recipe, streams: tuple[str, ...], context: Context
) -> list[Branch]:
    timesteps = context.schedule.timesteps
    scales = tuple(
        recipe.guidance_scale if recipe.guides_at(timestep) else 1 for timestep in timesteps
    )
    branches = [Branch(tuple(context.prompts[: recipe.cameras]), streams, scales)]
    if recipe.guided:
        negative = (context.prompts[-1],) * recipe.cameras
        branches.append(Branch(negative, streams, tuple(1 - scale for scale in scales)))
    return branches
