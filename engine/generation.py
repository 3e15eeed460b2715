"""A clip in the making. It holds all of its state, so it can wait while others run."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..spec.recipe import Recipe
from .graphs import Pass
from .model.transformer import Conditioning
from .sampling.sampler import Sampler
from .sampling.schedule import Schedule
from .sampling.step_cache import StepCache

# NVIDIA's FP8 recipe keeps this many steps exact at each end.
_EXACT_STEPS = 3


@dataclass(frozen=True)
class Given:
    """The latent frames that an input fixes."""

    frames: Tensor
    """Their indexes."""
    latents: Tensor
    """`[channels, those frames, rows, columns]`"""


@dataclass
class Generation:
    recipe: Recipe
    schedule: Schedule
    conditioning: Conditioning
    samplers: list[Sampler]
    """The video's, then the sound's if there is any."""
    given: Given | None
    warnings: list[str]
    cache: StepCache | None = None
    computed_steps: int = 0
    """Steps so far that the cache did not skip."""
    graphs: dict[tuple[bool, bool], Pass] = field(default_factory=dict)
    """Recorded steps, by whether they are guided and in FP8."""

    def __post_init__(self) -> None:
        self._restore_given()

    @property
    def step(self) -> int:
        return self.samplers[0].step

    @property
    def done(self) -> bool:
        return self.step == len(self.schedule.timesteps)

    @property
    def video(self) -> Tensor:
        """`[channels, frames, rows, columns]`"""
        return self.samplers[0].latents

    @property
    def fp8(self) -> bool:
        inner = _EXACT_STEPS <= self.step < len(self.schedule.timesteps) - _EXACT_STEPS
        return inner and self.recipe.speedup == "fp8"

    def guided_at(self, step: int) -> bool:
        return self.recipe.guides_at(self.schedule.timesteps[step])

    def advance(self, velocities: list[Tensor]) -> None:
        for sampler, velocity in zip(self.samplers, velocities, strict=True):
            sampler.advance(velocity)
        self._restore_given()
        self.computed_steps += self.cache is None or not self.cache.skips

    def _restore_given(self) -> None:
        if self.given is not None:
            restored = torch.index_copy(self.video, 1, self.given.frames, self.given.latents)
            self.samplers[0].latents = restored
