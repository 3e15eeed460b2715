"""A causal job on one rank: what lasts from chunk to chunk, and how each chunk begins and ends.

Beginning a chunk stores the frames of the one before, and then its own control. So the history
follows from the inputs and the finished latents alone, and no saved state needs to hold it.

With several cameras, all latents here hold the frames of each camera in turn.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...spec.recipe import KEEP_MASK, KEPT, Recipe
from ...spec.tally import Tally
from ...spec.views import view_input_name
from ..checkpoint.loading import LoadedModel
from ..codecs.vae.layers import Histories
from ..devices import Outbox, to_device
from ..generation import Generation
from ..guidance import Branch, Predictions
from ..model import linear, rotary
from ..modes import Inputs, first_frames, kept_latents, on_canvas
from ..sampling.sampler import Renoising, draw_noise
from ..sampling.schedule import Schedule
from ..state import State, tally_from_tensor, tally_to_tensor
from ..streams import KeptRegion, Stream
from .passes import Frames, Passes

# NVIDIA seeds each draw after a step from the chunk's first latent frame and the step's number.
_SEEDS_A_FRAME, _SEEDS_A_STEP = 1_000_003, 9176


class CausalClip:
    """Begins and decodes the chunks of one job, which must come in order."""

    def __init__(
        self,
        model: LoadedModel,
        recipe: Recipe,
        schedule: Schedule,
        strategies: list[linear.Strategy],
        passes: Passes,
        warnings: list[str],
        unused: dict[str, str],
    ) -> None:
        self._model, self._recipe, self._schedule = model, recipe, schedule
        self._strategies, self._passes = strategies, passes
        self._warnings, self._unused = warnings, unused
        self._stride = model.architecture.vae.scale_factor_temporal
        self._controls = [control.name for control in recipe.controls]
        """The name of each camera's control among the inputs."""
        if recipe.views:
            self._controls = [view_input_name(index, "control") for index in range(recipe.cameras)]
        self._video: Stream | None = None
        self._frames = range(0)
        """The latent frames of the present chunk."""
        self._image: Tensor | None = None
        """The given first frame's latents, until they are decoded."""
        self._earlier_pixels: dict[str, NDArray[Any]] = {}
        self._encoders = defaultdict[str, Histories](dict)
        self._decoders: list[Histories] = [{} for _ in range(recipe.cameras)]
        self._outbox = Outbox()
        self._chunks_decoded = 0

    @property
    def tallies(self) -> dict[str, Tally]:
        rounded = self._passes.history.rounded
        return {"fp8_attention": rounded.guard.tally} if rounded else {}

    def state(self) -> State:
        """Return the tallies, which are all that beginning the chunks again does not bring back."""
        return {name: tally_to_tensor(tally) for name, tally in self.tallies.items()}

    def load(self, state: State) -> None:
        if rounded := self._passes.history.rounded:
            rounded.guard.tally = tally_from_tensor(state["fp8_attention"])

    @torch.no_grad()
    def rehearse(self) -> None:
        """Run a pass that keeps nothing, so that its graph is ready before the first chunk."""
        first = self._recipe.input_frames
        noise = self._noise(self._chunk_from(first)).latents
        self._passes.velocity(self._placed(noise, first), 0, self._strategies[-1])

    @torch.no_grad()
    def begin(self, inputs: Inputs) -> Generation:
        """Store all that the next chunk sees, and draw its noise."""
        recipe = self._recipe
        if self._video is not None:
            self._store_video(self._video.latents, self._frames.start)
        controls = [self._encode(name, self._filled(name, inputs)) for name in self._controls]
        if recipe.input_frames and self._video is None:
            self._store_control([control[:, :1] for control in controls], 0)
            controls = [control[:, 1:] for control in controls]
            self._image, self._frames = self._encode_image(inputs), range(1)
            self._store_video(self._image, 0)
        first = self._frames.stop
        self._frames = self._chunk_from(first)
        self._store_control(controls, first)
        self._video = self._noise(self._frames)
        if recipe.keep_mask:
            clean = self._encode(KEPT, self._filled(KEPT, inputs))
            mask = kept_latents(self._filled(KEEP_MASK, inputs)[..., 0], self._model)
            self._video.kept = KeptRegion(clean, mask, self._schedule.sigmas)
        only_branch = Branch((), ("video",), (1,) * len(self._strategies))
        return Generation(
            recipe,
            self._schedule,
            streams={"video": self._video},
            branches=[only_branch],
            groups=[],
            warnings=self._warnings,
            strategies=self._strategies,
            pending=[],
            predict_after_history=partial(self._predict, self._placed(self._video.latents, first)),
            unused=self._unused,
        )

    def decode(self) -> Iterator[NDArray[Any]]:
        """Decode the present chunk. Its last piece comes with the next chunk's, if there is one."""
        is_last = self._frames.stop == self._passes.history.window.frames
        return self._outbox.send(self._pixels(), is_last)

    def _pixels(self) -> Iterator[Tensor]:
        assert self._video is not None
        parts = [self._video.latents] if self._image is None else [self._image, self._video.latents]
        by_camera = torch.cat([part.unflatten(1, (len(self._decoders), -1)) for part in parts], 2)
        self._image = None
        length = self._recipe.chunk(self._chunks_decoded).length
        self._chunks_decoded += 1
        for latents, history in zip(by_camera.unbind(1), self._decoders, strict=True):
            yield from first_frames(self._model.video_decoder(latents, history=history), length)

    def _predict(self, frames: Frames, generation: Generation) -> Predictions:
        noisy = frames._replace(latents=generation.streams["video"].latents)
        timestep = generation.schedule.timesteps[generation.step]
        velocity = self._passes.velocity(noisy, timestep, generation.linear_strategy)
        return {generation.branches[0]: {"video": velocity}}

    def _store_control(self, controls: list[Tensor], first: int) -> None:
        """Store each camera's control. It sees no noisy video, so one pass serves all the steps."""
        if controls:
            self._passes.store(self._placed(torch.cat(controls, 1), first), self._strategies[-1])

    def _store_video(self, latents: Tensor, first: int) -> None:
        """Store finished frames. With actions, each goes alone, since it may not see the next."""
        recipe, passes = self._recipe, self._passes
        parts = latents.split(1, dim=1) if recipe.actions else [latents]
        for frame, part in enumerate(parts, first):
            is_given = frame < recipe.input_frames
            passes.store(
                self._placed(part, frame),
                self._strategies[-1],
                is_idle=is_given and recipe.actions is not None,
                sees_others=not is_given,
            )
            passes.history.end_frames(part.shape[1] // recipe.cameras)

    def _chunk_from(self, first: int) -> range:
        window = self._passes.history.window
        count = window.chunk_frames if first else 1
        return range(first, min(first + count, window.frames))

    def _noise(self, frames: range) -> Stream:
        """Return the video of a chunk with these latent frames, as pure noise."""
        model, recipe, first = self._model, self._recipe, frames.start
        _, rows, columns = model.architecture.latent_shape(*recipe.shape)
        shape = len(frames), rows, columns
        generator = torch.Generator().manual_seed(recipe.seed + first)
        in_all = model.architecture.vae.z_dim, recipe.cameras * len(frames), rows, columns
        noise = draw_noise(in_all, generator, model.device)
        steps = range(1, len(self._strategies) + 1)
        seeds = [recipe.seed + _SEEDS_A_FRAME * first + _SEEDS_A_STEP * step for step in steps]
        positions = rotary.video_positions(model.architecture, shape, recipe.fps, first)
        return Stream(
            "video",
            noise,
            positions=positions.repeat(recipe.cameras, 1),
            given=noise.new_zeros(noise.shape[1], dtype=torch.bool),
            sampler=Renoising(self._schedule.sigmas, generator, seeds),
            decoder=model.video_decoder,
        )

    def _placed(self, latents: Tensor, first: int) -> Frames:
        """Give latents that start at the latent frame `first` their positions and actions."""
        architecture, device, recipe = self._model.architecture, self._model.device, self._recipe
        count, (rows, columns) = latents.shape[1] // recipe.cameras, latents.shape[2:]
        positions = rotary.video_positions(architecture, (count, rows, columns), recipe.fps, first)
        values, domains = torch.zeros(0, 0), torch.zeros(0, dtype=torch.long)
        if recipe.actions:
            values, domains, times = self._actions(range(first, first + count))
            positions = torch.cat([positions, times])
        config, text_tokens = architecture.transformer, self._passes.history.prompt_tokens
        positions = to_device(rotary.after_text(config, positions, text_tokens)[None], device)
        rotation = rotary.rotation(config, positions.expand(recipe.cameras, -1, -1))
        return Frames(latents, rotation, to_device(values, device), to_device(domains, device))

    def _actions(self, frames: range) -> tuple[Tensor, Tensor, Tensor]:
        """Return the values, domains and positions of the actions that lead to latent frames."""
        actions, stride = self._recipe.actions, self._stride
        assert actions is not None
        if frames.start == 0:  # No action leads to the first frame, so it gets empty ones.
            domains = torch.full((stride,), actions.domain_of(0))
            return torch.zeros(actions.width, stride), domains, torch.zeros(stride, 3)
        pixel_frames = range((frames.start - 1) * stride + 1, (frames.stop - 1) * stride + 1)
        # The last action is repeated to fill its latent frame.
        rows = [min(frame, self._recipe.num_frames - 1) - 1 for frame in pixel_frames]
        return (
            torch.tensor([actions.unified(row) for row in rows]).T.contiguous(),
            torch.tensor([actions.domain_of(row) for row in rows]),
            rotary.action_positions(self._model.architecture, pixel_frames, self._recipe.fps),
        )

    def _filled(self, name: str, inputs: Inputs) -> NDArray[Any]:
        """Return an input's frames for this chunk, with the last latent frame filled.

        As in NVIDIA's code, one of several cameras stands still there, and a lone one plays
        backwards.
        """
        pixels, earlier = inputs[name], self._earlier_pixels.get(name)
        self._earlier_pixels[name] = pixels
        missing = ((1 if earlier is None else 0) - len(pixels)) % self._stride
        margins = (0, missing), (0, 0), (0, 0), (0, 0)
        if not missing:
            return pixels
        if earlier is None or self._recipe.views:
            return np.pad(pixels, margins, "edge")
        return np.pad(np.concatenate([earlier, pixels]), margins, "symmetric")[-self._stride :]

    def _encode(self, name: str, pixels: NDArray[Any]) -> Tensor:
        on_device = to_device(torch.tensor(pixels), self._model.device)
        latents: Tensor = self._model.video_encoder(on_device, self._encoders[name])
        return latents

    def _encode_image(self, inputs: Inputs) -> Tensor:
        """Return the latents of each camera's given first frame."""
        recipe, encoder = self._recipe, self._model.video_encoder
        if recipe.actions is None:
            names = (view_input_name(index, "input") for index in range(recipe.cameras))
            return torch.cat([encoder(torch.tensor(inputs[name])) for name in names], dim=1)
        _, rows, columns = self._model.architecture.latent_shape(*recipe.shape)
        latents: Tensor = encoder(torch.tensor(on_canvas(inputs["input"], *recipe.actions.canvas)))
        return latents[..., :rows, :columns]
