"""A generation in progress. It holds all of its own state, so it can wait while others run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..spec.recipe import Recipe
from .graphs import TensorFunction
from .guidance import Branch
from .model import linear
from .model.transformer import Conditioning
from .sampling.sampler import Sampler
from .sampling.schedule import Schedule
from .sampling.step_cache import Latents, StepCache
from .sparse.attention import SparseAttention
from .state import State
from .streams import Stream
from .text.encoder import Unread

StepKind = tuple[tuple[float, ...], linear.Strategy]
"""The branches' weights and the linear strategy. Steps that share them run the same kernels."""


@dataclass(frozen=True, eq=False)
class BranchGroup:
    """Branches that see the same streams, and so go through the transformer as one batch."""

    branches: list[Branch]
    conditioning: Conditioning
    """For all of the branches, or under CFG parallelism for this rank's share of them."""

    def active(self, step: int) -> list[int]:
        """The indexes of the branches that have a weight at this step."""
        return [index for index, branch in enumerate(self.branches) if branch.weights[step]]


@dataclass
class Generation:
    recipe: Recipe
    schedule: Schedule
    streams: dict[str, Stream]
    branches: list[Branch]
    groups: list[BranchGroup]
    warnings: list[str]
    cache: StepCache | None
    sparse: SparseAttention | None
    strategies: list[linear.Strategy]
    """How the linear layers compute at each step."""
    unread: list[Unread]
    """Its prompts that go through the text tower at the first step, with its company's."""
    step: int = 0
    """How many steps have been taken."""
    computed_steps: int = 0
    """How many of those the step cache did not skip."""
    shared_steps: int = 0
    """How many of those went through the transformer together with another generation's."""
    graphs: dict[tuple[StepKind, ...], TensorFunction] = field(default_factory=dict)
    """The CUDA graph of each kind of step that it has led in its present `company`."""
    company: list[BranchGroup] = field(default_factory=list)
    """The other generations' groups, whose tensors those graphs read."""

    @property
    def done(self) -> bool:
        return not self.steps_left

    @property
    def steps_left(self) -> int:
        return len(self.schedule.timesteps) - self.step

    @property
    def can_share(self) -> bool:
        """Whether it runs every block, with plain attention, so that it can share a pass."""
        controls = max(len(group.conditioning.control_weights) for group in self.groups)
        return not (self.cache or (self.sparse and self.sparse.choices) or controls > 1)

    @property
    def denoised(self) -> dict[str, Stream]:
        """The streams that are not wholly given."""
        return {name: stream for name, stream in self.streams.items() if stream.sampler}

    @property
    def latents(self) -> Latents:
        return {name: stream.latents for name, stream in self.denoised.items()}

    @property
    def linear_strategy(self) -> linear.Strategy:
        return self.strategies[self.step]

    @property
    def kind_of_step(self) -> StepKind:
        return tuple(branch.weights[self.step] for branch in self.branches), self.linear_strategy

    def active_branches(self, step: int) -> list[Branch]:
        return [branch for branch in self.branches if branch.weights[step]]

    def advance(self, velocities: Mapping[str, Tensor]) -> None:
        for name, velocity in velocities.items():
            self.streams[name].advance(self.step, velocity)
        self.step += 1
        self.computed_steps += self.cache is None or not self.cache.skips

    def state(self) -> State:
        """All that the steps so far have changed. The rest follows from the recipe and inputs."""
        state: State = {"step": torch.tensor(self.step), "latents": self.latents}
        if not self.done:
            state["samplers"] = {name: each.state() for name, each in self._samplers.items()}
            state["cache"] = self.cache.state() if self.cache else {}
        if self.sparse:
            # Loading runs the cache's last steps again, which must find what they found before.
            reruns = self.cache.rerun_steps if self.cache and not self.done else []
            state["sparse"] = self.sparse.state(before=min(reruns, default=None))
        return state

    def load(self, state: State, predict: Callable[["Generation"], object]) -> None:
        """Go on from a `state` of the same chunk. This generation must not have taken a step."""

        def rerun(step: int, latents: Latents) -> None:
            self._move_to(step, latents)
            predict(self)

        if self.sparse:
            self.sparse.load(state["sparse"])
        if self.cache:
            self.cache.load(state.get("cache", {}), rerun)
        for name, history in state.get("samplers", {}).items():
            self._samplers[name].load(history)
        self._move_to(int(state["step"]), state["latents"])

    @property
    def _samplers(self) -> dict[str, Sampler]:
        return {name: stream.sampler for name, stream in self.streams.items() if stream.sampler}

    def _move_to(self, step: int, latents: Latents) -> None:
        self.step = step
        for name, each in latents.items():
            self.streams[name].latents = each
