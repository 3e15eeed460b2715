"""A stream is one sequence of latents in a generation, such as its video, sound or actions."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .model.modalities import Modality
from .sampling.sampler import Sampler


class KeptRegion(NamedTuple):
    """The part of a stream that is to end as its input's latents."""

    clean: Tensor
    mask: Tensor
    """`[frames, rows, columns]`: true where the input is kept."""
    sigmas: Sequence[float]
    """The noise level at each step."""

    def steer(self, step: int, latents: Tensor, velocity: Tensor) -> Tensor:
        """Point the region's velocity at the input, which keeps it there at each noise level."""
        return torch.where(self.mask, (latents - self.clean) / self.sigmas[step], velocity)


@dataclass
class Stream:
    modality: Modality
    """The kind of latents, which selects their projections into and out of the transformer."""
    latents: Tensor
    """`[channels, frames, ...]` in float32, at the current step."""
    positions: Tensor
    """`[tokens, 3]`, counted from the start of the clip. Tokens are in the order of the frames."""
    given: Tensor
    """`[frames]`: true for a frame that comes from an input, and so is never denoised."""
    sampler: Sampler | None
    """The sampler, or None if every frame is given."""
    decoder: Callable[[Tensor], Iterator[Tensor]]
    """A function that turns the finished latents into pieces of output, lazily."""
    control_weight: float | None = None
    """For a control, its share in what the video takes from the controls."""
    kept: KeptRegion | None = None

    @property
    def noisy_tokens(self) -> Tensor:
        """`[tokens]`: true for the tokens of the frames that are being denoised."""
        return (~self.given).repeat_interleave(len(self.positions) // len(self.given))

    def condition_on(self, clean: Tensor, frames: Sequence[int]) -> None:
        """Make `frames` given, with the values that they have in the latents `clean`."""
        indexes = torch.tensor(frames, device=clean.device)
        self.latents = self.latents.index_copy(1, indexes, clean[:, indexes])
        self.given = self.given.index_fill(0, indexes, True)
        if len(frames) == len(self.given):
            self.sampler = None

    def advance(self, step: int, velocity: Tensor) -> None:
        """Take one denoising step, which leaves the given frames as they are."""
        assert self.sampler is not None
        given = self.given.view(-1, *[1] * (self.latents.dim() - 2))
        if self.kept:
            velocity = self.kept.steer(step, self.latents, velocity)
        denoised = self.sampler.advance(step, self.latents, velocity)
        self.latents = torch.where(given, self.latents, denoised)
