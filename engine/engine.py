"""One rank's engine: begin a generation, step it, decode it.

Every rank of a replica makes the same calls in the same order, and holds the same latents.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..spec.memory import Footprint
from ..spec.plan import GroupPlan
from ..spec.recipe import Recipe
from .checkpoint.loading import load_model
from .generation import Generation, Given
from .graphs import Recorder
from .model import rotary
from .model.linear import has_fp8
from .model.transformer import Conditioning
from .parallel.mesh import Mesh
from .parallel.tokens import TokenSplit
from .sampling.sampler import draw_noise, start_sampler
from .sampling.schedule import make_schedule
from .sampling.step_cache import StepCache
from .text.cache import TextCache, TokenIds
from .text.encoder import TextEncoder
from .text.tokenizer import open_tokenizer

Frames = NDArray[np.uint8]
"""`[frames, height, width, 3]`"""

# With more tokens than this in a step, launching its kernels costs nothing worth saving.
GRAPH_TOKENS = 8192


class Engine:
    def __init__(
        self, plan: GroupPlan, folder: Path | None, device: torch.device, mesh: Mesh | None = None
    ) -> None:
        self.card = plan.card
        self.architecture = plan.card.architecture
        self.device, self.dtype = device, getattr(torch, plan.dtype)
        self.mesh = mesh or Mesh()
        tokenizer = open_tokenizer(folder, self.architecture.transformer.vocab_size)
        self.model = load_model(plan, folder, self.mesh, device)
        cache = TextCache(Footprint(plan.card, plan.layout, plan.dtype).text_cache)
        self.text = TextEncoder(tokenizer, self.model.text, cache, self.mesh, device)
        plain_gpu = device.type == "cuda" and plan.layout.gpus == 1 and not plan.layout.offload
        self._recorder = Recorder(device) if plain_gpu else None

    @torch.no_grad()
    def begin(self, recipe: Recipe, frames: Frames | None = None) -> Generation:
        """Encode the prompts and the input's `frames`, cropped to size, and draw the noise."""
        model = self.architecture
        branches, warnings = self.text.tokenize(recipe)
        if self.mesh.cfg.size > 1:
            # Without guidance both sides run the one branch, to stay in step.
            branches = [branches[self.mesh.cfg.rank % len(branches)]]
        if recipe.speedup == "fp8" and not has_fp8(self.device, self.dtype):
            warnings.append("speedup fp8 needs bfloat16 on an Ada GPU or newer; here it is slower")

        video = model.latent_shape(recipe.width, recipe.height, recipe.num_frames)
        sound = model.sound.tokens(recipe.sound_samples) if model.sound else 0
        conditioning = self._condition(recipe, branches, video, sound)
        given = self._encode_input(recipe, frames) if recipe.input_frames else None

        shapes: list[tuple[int, ...]] = [(model.vae.z_dim, *video)]
        if model.sound and sound:
            shapes.append((model.sound.vocoder_input_dim, sound))
        schedule = make_schedule(model.scheduler, recipe)
        generator = torch.Generator().manual_seed(recipe.seed)
        noises = [draw_noise(shape, generator, self.device) for shape in shapes]
        samplers = [start_sampler(model.scheduler, schedule.sigmas, x, generator) for x in noises]
        cache = StepCache() if recipe.speedup == "cache" else None
        return Generation(recipe, schedule, conditioning, samplers, given, warnings, cache)

    @torch.no_grad()
    def step(self, generation: Generation) -> None:
        """Queue one denoising step on the device."""
        step, cache = generation.step, generation.cache
        guided = generation.guided_at(step)
        if cache is not None:
            if step and guided != generation.guided_at(step - 1):
                cache.forget()
            cache.decide(step, generation.schedule.sigmas, generation.video, self.mesh.world)
        timestep = torch.full((1,), float(generation.schedule.timesteps[step]), device=self.device)
        inputs = [timestep, *(sampler.latents[None] for sampler in generation.samplers)]
        velocities = []
        for branches in self._forward(generation, guided, inputs):
            branches = self.mesh.cfg.gather(branches).float()
            positive, negative, scale = branches[0], branches[-1], generation.recipe.guidance_scale
            velocities.append(negative + scale * (positive - negative) if guided else positive)
        generation.advance(velocities)

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Iterator[Frames]:
        """The frames, in chunks. The next is under way when one is handed out."""
        waiting: list[tuple[Tensor, torch.Event | None]] = []
        for chunk in self.model.decoder(latents, self.mesh.world):
            on_host = chunk.to("cpu", non_blocking=True)
            copied = torch.accelerator.current_stream().record_event() if chunk.is_cuda else None
            waiting.append((on_host, copied))
            if len(waiting) > 1:
                yield _arrived(*waiting.pop(0))
        yield _arrived(*waiting.pop())

    @torch.no_grad()
    def decode_sound(self, generation: Generation) -> NDArray[np.float32]:
        """`[speakers, samples]` in [-1, 1]. No other rank need take part."""
        assert self.model.sound is not None
        waveform: Tensor = self.model.sound(generation.samplers[1].latents)
        return waveform[:, : generation.recipe.sound_samples].cpu().numpy()

    def synchronize(self) -> None:
        """Wait for the work queued on the device."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _forward(self, generation: Generation, guided: bool, inputs: list[Tensor]) -> list[Tensor]:
        """Each branch's velocities, from the timestep and the latents."""
        conditioning = generation.conditioning if guided else generation.conditioning.first()
        batch, tokens, _ = conditioning.rotation.shape
        config, fp8, cache = self.architecture.transformer, generation.fp8, generation.cache
        split = TokenSplit(config, batch, tokens, self.mesh.tensor, self.mesh.ulysses)

        def run(inputs: Sequence[Tensor]) -> list[Tensor]:
            timestep, *latents = inputs
            return list(self.model.generation(latents, timestep, conditioning, split, fp8, cache))

        if replay := generation.graphs.get((guided, fp8)):
            return replay(inputs)
        velocities = run(inputs)
        if self._recorder is not None and cache is None and batch * tokens <= GRAPH_TOKENS:
            # The device is busy with this step meanwhile, and libraries have set themselves up.
            generation.graphs[guided, fp8] = self._recorder.record(run, inputs)
        return velocities

    def _condition(
        self, recipe: Recipe, branches: list[TokenIds], video: tuple[int, int, int], sound: int
    ) -> Conditioning:
        model, lengths = self.architecture, tuple(map(len, branches))
        positions = [
            rotary.generation_positions(model, video, recipe.fps, n, sound) for n in lengths
        ]
        rotation = rotary.rotation(model.transformer, torch.stack(positions).to(self.device))
        noisy = None
        if given := list(recipe.condition_frame_indexes_vision):
            noisy = torch.ones(1, len(positions[0]), 1, dtype=torch.bool)
            noisy[0, : len(positions[0]) - sound].view(video[0], -1)[given] = False
            noisy = noisy.to(self.device)
        return Conditioning(self.text.encode(branches), lengths, rotation, noisy)

    def _encode_input(self, recipe: Recipe, frames: Frames | None) -> Given:
        expected = (recipe.input_frames, recipe.height, recipe.width, 3)
        if frames is None or frames.shape != expected:
            raise ValueError(f"This recipe takes input frames of shape {expected}")
        indexes = torch.tensor(recipe.condition_frame_indexes_vision, device=self.device)
        return Given(indexes, self.model.encoder(torch.tensor(frames))[:, indexes])


def _arrived(frames: Tensor, copied: torch.Event | None) -> Frames:
    if copied is not None:
        copied.synchronize()
    return frames.numpy()
