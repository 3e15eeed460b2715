"""One rank's engine: begin a generation, step it, decode it.

Every rank of a replica makes the same calls in the same order, and holds the same latents.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..spec.memory import Footprint
from ..spec.plan import GroupPlan
from ..spec.recipe import Recipe
from ..spec.request import JobRequest
from ..spec.resolve import resolve
from . import rotary
from .loading import load_model
from .parallel.mesh import Mesh
from .parallel.tokens import TokenSplit, own_keys_and_values
from .sampler import UniPC
from .schedule import make_schedule
from .text_cache import TextCache, TokenIds
from .tokenizer import open_tokenizer
from .transformer import Conditioning

Frames = NDArray[np.uint8]


@dataclass
class Generation:
    """A clip in the making. It holds all of its state, so it can wait while others run."""

    recipe: Recipe
    timesteps: list[int]
    conditioning: Conditioning
    sampler: UniPC
    warnings: list[str]

    @property
    def done(self) -> bool:
        return self.sampler.step == len(self.timesteps)


class Engine:
    def __init__(
        self, plan: GroupPlan, folder: Path | None, device: torch.device, mesh: Mesh | None = None
    ) -> None:
        self.card = plan.card
        self.architecture = plan.card.architecture
        self.device = device
        self.mesh = mesh or Mesh()
        self.tokenizer = open_tokenizer(folder, self.architecture.transformer.vocab_size)
        self.model = load_model(plan, folder, self.mesh, device)
        self.text_cache = TextCache(Footprint(plan.card, plan.layout, plan.dtype).text_cache)

    @torch.no_grad()
    def begin(self, recipe: Recipe) -> Generation:
        """Encode the prompts and draw the noise."""
        branches, warnings = self.tokenize(recipe)
        if self.mesh.cfg.size > 1:
            # Without guidance both sides run the one branch, to stay in step.
            branches = [branches[self.mesh.cfg.rank % len(branches)]]
        shape = self.architecture.latent_shape(recipe.width, recipe.height, recipe.num_frames)
        conditioning = self._condition(branches, shape, recipe.fps)
        # Drawn on the host, so that neither the card nor the layout changes it.
        generator = torch.Generator().manual_seed(recipe.seed)
        noise = torch.randn(self.architecture.vae.z_dim, *shape, generator=generator)
        schedule = make_schedule(self.architecture.scheduler, recipe)
        sampler = UniPC(self.architecture.scheduler, schedule.sigmas, noise.to(self.device))
        return Generation(recipe, schedule.timesteps, conditioning, sampler, warnings)

    @torch.no_grad()
    def step(self, generation: Generation) -> None:
        """Queue one denoising step on the device."""
        generation.sampler.advance(self.velocity(generation))

    @torch.no_grad()
    def velocity(self, generation: Generation) -> Tensor:
        """The guided velocity at a generation's present step, in float32."""
        recipe, latents = generation.recipe, generation.sampler.latents
        timestep = generation.timesteps[generation.sampler.step]
        guided = recipe.guides_at(timestep)
        conditioning = generation.conditioning if guided else generation.conditioning.first()
        batch, tokens, _ = conditioning.rotation.shape
        branches = self.model.generation(
            latents.expand(batch, *latents.shape),
            torch.full((batch,), timestep, device=self.device),
            conditioning,
            TokenSplit(
                self.architecture.transformer, batch, tokens, self.mesh.tensor, self.mesh.ulysses
            ),
        )
        branches = self.mesh.cfg.gather(branches).float()
        positive, negative = branches[0], branches[-1]
        return negative + recipe.guidance_scale * (positive - negative) if guided else positive

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Iterator[Frames]:
        """Chunks of `[frames, height, width, 3]`. The next is under way when one is handed out."""
        waiting: list[tuple[Tensor, torch.Event | None]] = []
        for chunk in self.model.decoder(latents, self.mesh.world):
            on_host = chunk.to("cpu", non_blocking=True)
            copied = torch.accelerator.current_stream().record_event() if chunk.is_cuda else None
            waiting.append((on_host, copied))
            if len(waiting) > 1:
                yield _arrived(*waiting.pop(0))
        yield _arrived(*waiting.pop())

    def warm_up(self) -> None:
        """Make a tiny clip, which compiles and loads the kernels that any size will use."""
        request = JobRequest(prompt="warm up", size="64x64", num_frames=5, num_inference_steps=3)
        generation = self.begin(resolve(request, self.card))
        while not generation.done:
            self.step(generation)
        list(self.decode(generation.sampler.latents))

    def synchronize(self) -> None:
        """Wait for the work queued on the device."""
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def tokenize(self, recipe: Recipe) -> tuple[list[TokenIds], list[str]]:
        """The token ids of each guidance branch, and a warning for each that was cut."""
        texts = {"prompt": recipe.prompt}
        if recipe.guided:
            texts["negative_prompt"] = recipe.negative_prompt
        branches, warnings, limit = [], [], recipe.max_sequence_length
        for name, text in texts.items():
            ids = self.tokenizer.encode(text, recipe.system_prompt)
            if len(ids) > limit:
                warnings.append(
                    f"{name} was cut from {len(ids)} to {limit} tokens; "
                    "raise max_sequence_length to keep it whole"
                )
            branches.append((*ids[:limit], *self.tokenizer.closing))
        return branches, warnings

    def _condition(
        self, branches: list[TokenIds], shape: tuple[int, int, int], fps: float
    ) -> Conditioning:
        encoded = [self._keys_and_values(ids) for ids in branches]
        lengths = tuple(map(len, branches))
        layers, _, *heads = encoded[0].shape
        text = encoded[0].new_zeros(layers, len(branches), max(lengths), *heads)
        for sample, kv in enumerate(encoded):
            text[:, sample, : lengths[sample]] = kv
        positions = [rotary.video_positions(self.architecture, shape, fps, n) for n in lengths]
        stacked = torch.stack(positions).to(self.device)
        return Conditioning(text, lengths, rotary.rotation(self.architecture.transformer, stacked))

    def _keys_and_values(self, ids: TokenIds) -> Tensor:
        """`[layers, tokens, heads, head_dim]`. Each prompt runs alone, so its bits never vary."""
        kv = self.text_cache.get(ids)
        if kv is None:
            self._any_sharer_missed(True)
            kv = self._run_text_tower(ids)
            self.text_cache.put(ids, kv)
        elif self._any_sharer_missed(False):
            self._run_text_tower(ids[:1])  # That rank needs our shards of every block.
        return kv

    def _any_sharer_missed(self, missed: bool) -> bool:
        if self.mesh.shard.size == 1:
            return missed
        return bool(self.mesh.shard.gather(torch.tensor([int(missed)], device=self.device)).any())

    def _run_text_tower(self, ids: TokenIds) -> Tensor:
        split = TokenSplit(self.architecture.transformer, 1, len(ids), self.mesh.tensor)
        kv = self.model.text(torch.tensor([ids], device=self.device), split)
        return own_keys_and_values(kv[:, 0], self.mesh.ulysses)


def _arrived(frames: Tensor, copied: torch.Event | None) -> Frames:
    if copied is not None:
        copied.synchronize()
    return frames.numpy()
