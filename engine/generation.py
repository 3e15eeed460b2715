"""A generation in progress. It holds all of its own state, so it can wait while others run."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from ..spec.recipe import Recipe
from ..spec.tally import Tally
from .fp8_attention import GuardedFp8Attention
from .graphs import TensorFunction
from .guidance import Branch, Predictions, guide
from .guidance_cache import GuidanceEstimator
from .model import linear
from .model.transformer import Conditioning
from .sampling.sampler import Sampler
from .sampling.schedule import Schedule
from .sampling.step_cache import Latents, StepCache
from .sparse.attention import BlockSparseAttention
from .state import State, tally_from_tensor, tally_to_tensor
from .streams import Stream
from .text.encoder import PendingPrompt

StepKind = tuple[tuple[bool, ...], linear.Strategy]
"""Which branches run, and the linear strategy. Steps that share them run the same kernels."""


@dataclass(frozen=True, eq=False)
class BranchGroup:
    """Branches that see the same streams, and so go through the transformer as one batch."""

    branches: list[Branch]
    conditioning: Conditioning
    """The conditioning of all the branches, or under CFG parallelism of this rank's share."""

    def active(self, step: int) -> list[int]:
        """Return the indexes of the branches that have a weight at this step."""
        return [index for index, branch in enumerate(self.branches) if branch.weights[step]]

    def scores(self, step: int) -> int:
        """Return how many scores exact attention has in one layer at this step, without the
        text's."""
        tokens, controls = self.conditioning.shape[1], len(self.conditioning.control_weights)
        per_branch = tokens**2
        if controls:
            # Each control attends with the video alone, and has as many tokens as the video.
            per_branch = controls * (2 * tokens // (controls + 1)) ** 2
        return len(self.active(step)) * per_branch


@dataclass
class Generation:
    """One chunk on its way from noise to finished latents."""

    recipe: Recipe
    schedule: Schedule
    streams: dict[str, Stream]
    branches: list[Branch]
    groups: list[BranchGroup]
    warnings: list[str]
    strategies: list[linear.Strategy]
    """How the linear layers compute at each step."""
    pending: list[PendingPrompt]
    """Prompts that are not encoded yet. They share a pass with other jobs' at the first step."""
    cache: StepCache | None = None
    guidance_cache: GuidanceEstimator | None = None
    sparse: BlockSparseAttention | None = None
    fp8_attention: GuardedFp8Attention | None = None
    predict_after_history: Callable[["Generation"], Predictions] | None = None
    """For a causal model's chunk, which has no groups, what runs its pass."""
    unused: dict[str, str] = field(default_factory=dict)
    """Why an approximation that the recipe asks for stays off, by its name."""
    step: int = 0
    """How many steps have been taken."""
    computed_steps: int = 0
    """How many of those the step cache did not skip."""
    shared_steps: int = 0
    """How many of those went through the transformer together with another generation's."""
    graphs: dict[tuple[StepKind, ...], TensorFunction] = field(default_factory=dict)
    """The CUDA graph of each kind of step that it has run, alone or as the first of several."""
    partner_groups: list[BranchGroup] = field(default_factory=list)
    """The groups of the other generations in those steps, whose tensors the graphs read."""

    @property
    def done(self) -> bool:
        return not self.steps_left

    @property
    def steps_left(self) -> int:
        return len(self.schedule.timesteps) - self.step

    @property
    def can_share(self) -> bool:
        """Whether it runs every block, with plain attention, so that it can share a pass."""
        if self.predict_after_history or self.recipe.views:
            return False
        controls = max(len(group.conditioning.control_weights) for group in self.groups)
        sparse = self.sparse and self.sparse.choices
        return not (self.cache or sparse or self.attends_in_fp8 or controls > 1)

    @property
    def skips(self) -> bool:
        """Whether the step cache skips the blocks at this step."""
        return self.cache is not None and self.cache.skips

    @property
    def attends_in_fp8(self) -> bool:
        return self.fp8_attention is not None and self.step in self.fp8_attention.steps

    @property
    def reuses_guidance(self) -> bool:
        """Whether the other branches are estimated from the first at this step."""
        if self.guidance_cache is None:
            return False
        if self.skips:
            return self.guidance_cache.can_estimate
        return self.step in self.guidance_cache.reused

    @property
    def running_groups(self) -> list[BranchGroup]:
        """The groups that go through the transformer at this step."""
        if self.reuses_guidance:
            return self.groups[:1]
        return [group for group in self.groups if group.active(self.step)]

    @property
    def running_branches(self) -> list[Branch]:
        return self.branches[:1] if self.reuses_guidance else self.active_branches(self.step)

    @property
    def tallies(self) -> dict[str, Tally]:
        """What each approximation that checks itself has done so far, by its name."""
        tallies = {}
        if self.sparse:
            tallies["sparse"] = self.sparse.guard.tally
        if self.fp8_attention:
            tallies["fp8_attention"] = self.fp8_attention.guard.tally
        if self.guidance_cache and "guidance_cache" in self.recipe.speedups:
            tallies["guidance_cache"] = self.guidance_cache.tally
        return tallies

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
        running = self.running_branches
        return tuple(branch in running for branch in self.branches), self.linear_strategy

    def active_branches(self, step: int) -> list[Branch]:
        return [branch for branch in self.branches if branch.weights[step]]

    def decide(self) -> None:
        """Decide what the caches leave out of this step."""
        step = self.step
        # What the approximations have learnt is void once the branches change.
        if step and self.active_branches(step) != self.active_branches(step - 1):
            if self.cache:
                self.cache.forget()
            if self.guidance_cache:
                self.guidance_cache.forget()
            if self.sparse:
                self.sparse.forget(step)
        if self.cache:
            self.cache.decide(step, self.latents)
        if self.guidance_cache and not self.skips:
            self.guidance_cache.decide(step)

    def count_attention(self, layers: int) -> None:
        """Tell the approximations of attention that this step is about to run."""
        if self.skips or not (self.sparse or self.fp8_attention):
            return
        scores = layers * sum(group.scores(self.step) for group in self.running_groups)
        if self.sparse:
            self.sparse.begin_step(self.step, scores, self.cache.rerun_steps if self.cache else [])
        if self.fp8_attention:
            self.fp8_attention.guard.count(scores)

    def advance(self, predicted: Predictions) -> None:
        """Take the step, with the predictions of the branches that ran."""
        if self.guidance_cache and self.reuses_guidance:
            predicted = self.guidance_cache.estimate(predicted)
        elif self.guidance_cache and not self.skips:
            self.guidance_cache.refresh(self.step, predicted, self.denoised)
        for name, velocity in guide(predicted, self.step).items():
            self.streams[name].advance(self.step, velocity)
        self.step += 1
        if not self.skips:
            self.computed_steps += 1
        if self.guidance_cache and self.done:
            self.guidance_cache.forget()  # This keeps a finished chunk's state small.

    def state(self) -> State:
        """Return all that the steps have changed. The rest follows from the recipe and inputs."""
        state: State = {"step": torch.tensor(self.step), "latents": self.latents}
        if not self.done:
            state["samplers"] = {name: sampler.state() for name, sampler in self._samplers.items()}
            state["cache"] = self.cache.state() if self.cache else {}
        if self.guidance_cache:
            state["guidance_cache"] = self.guidance_cache.state()
        if self.fp8_attention:
            state["fp8_tally"] = tally_to_tensor(self.fp8_attention.guard.tally)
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
        if self.guidance_cache and "guidance_cache" in state:
            self.guidance_cache.load(state["guidance_cache"])
        if self.cache:
            self.cache.load(state.get("cache", {}), rerun)
        if self.fp8_attention:
            # This comes after the reruns, which would otherwise be counted twice.
            self.fp8_attention.guard.tally = tally_from_tensor(state["fp8_tally"])
        for name, history in state.get("samplers", {}).items():
            self._samplers[name].load(history)
        self._move_to(int(state["step"]), state["latents"])

    @property
    def _samplers(self) -> dict[str, Sampler]:
        return {name: stream.sampler for name, stream in self.streams.items() if stream.sampler}

    def _move_to(self, step: int, latents: Latents) -> None:
        self.step = step
        for name, values in latents.items():
            self.streams[name].latents = values
