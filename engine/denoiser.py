"""Runs the generation tower for each branch of some generations."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .generation import BranchGroup, Generation
from .graphs import GraphRecorder
from .guard import OwnBranches
from .guidance import Branch, Predictions
from .model import linear, rotary
from .model.cameras import Rig
from .model.packing import run_packed
from .model.transformer import Conditioning, GenerationTower
from .parallel.mesh import Axis
from .streams import Stream
from .text.cache import TokenIds
from .text.encoder import PendingPrompt, TextEncoder

# A step with more tokens than this is not limited by kernel launches, so it gets no CUDA graph.
GRAPH_TOKENS = 8192
# A shared step's graph serves only until a generation ends, so it needs this many replays ahead.
_LEAST_REPLAYS = 4


class _GroupInput(NamedTuple):
    """The branches of one group that this rank runs at this step, with their inputs."""

    generation: Generation
    group: BranchGroup
    branches: list[Branch]
    conditioning: Conditioning
    timestep: Tensor
    latents: list[Tensor]


class Denoiser:
    """Predicts velocities: it groups branches into passes, and replays small steps as graphs."""

    def __init__(
        self, tower: GenerationTower, text: TextEncoder, cfg: Axis, recorder: GraphRecorder | None
    ) -> None:
        self._tower, self._text, self._cfg, self._recorder = tower, text, cfg, recorder

    def prepare(
        self,
        streams: Mapping[str, Stream],
        branches: list[Branch],
        pending: list[PendingPrompt] | None,
        first_alone: bool,
        rig: Rig | None = None,
    ) -> list[BranchGroup]:
        """Group the branches by the streams that they see, and encode their prompts.

        If `pending` is a list, short prompts are added to it, to be encoded at the first step. With
        `first_alone`, the first branch gets its own group, so it can run without the others.

        The cameras of a `rig` fill a batch themselves, so a rank runs one branch of them at a time.
        """
        by_streams = defaultdict(list)
        for branch in branches:
            is_alone = (first_alone and branch is branches[0]) or (rig and self._cfg.size == 1)
            by_streams[branch.streams, branch if is_alone else None].append(branch)
        groups = []
        for (names, _), group in by_streams.items():
            own = [group[index] for index in self._own_share(len(group))]
            prompts = [prompt for branch in own for prompt in branch.prompts]
            seen = [streams[name] for name in names]
            if rig:
                conditioning = self._condition_cameras(seen, prompts, rig)
            else:
                conditioning = self._condition(seen, prompts, pending)
            groups.append(BranchGroup(group, conditioning))
        return groups

    def predict(self, generations: Sequence[Generation]) -> list[Predictions]:
        """Return the velocities of each generation's running branches, valid until the next call.

        Several generations share one pass, so each must allow that and have the same strategy.
        """
        pending = [prompt for generation in generations for prompt in generation.pending]
        self._text.encode_pending(pending, together=len(generations) > 1)
        for generation in generations:
            generation.pending.clear()
        inputs = [tensor for generation in generations for tensor in _inputs_of(generation)]
        kind = tuple(generation.kind_of_step for generation in generations)
        # The first generation keeps the graphs, which are void once its partners change.
        leader = generations[0]
        partner_groups = [group for partner in generations[1:] for group in partner.groups]
        if partner_groups != leader.partner_groups:
            leader.graphs, leader.partner_groups = {}, partner_groups
        run = partial(self._predict, generations)
        # Approximate attention reads its checks on the host, which a graph cannot do.
        exact = all(map(_attends_exactly, generations))
        graph = leader.graphs.get(kind) if exact else None
        velocities = iter(graph(inputs) if graph else run(inputs))
        if self._recorder and exact and not graph and _is_worth_a_graph(generations):
            # Recording comes after a real run, which has initialised the libraries and keeps the
            # GPU busy in the meantime.
            leader.graphs[kind] = self._recorder.record(run, inputs)
        return [
            {
                branch: {name: next(velocities) for name in generation.denoised}
                for branch in generation.running_branches
            }
            for generation in generations
        ]

    def _own_share(self, branches: int) -> list[int]:
        """Return the indexes of the branches that this rank runs under CFG parallelism.

        If they do not divide evenly, some are repeated. Every rank must do the same amount of work,
        since all take part in the same collectives.
        """
        count = math.ceil(branches / self._cfg.size)
        return [(self._cfg.rank * count + i) % branches for i in range(count)]

    def _condition(
        self, streams: list[Stream], prompts: list[TokenIds], pending: list[PendingPrompt] | None
    ) -> Conditioning:
        config = self._tower.config
        noisy = torch.cat([stream.noisy_tokens for stream in streams])
        positions = torch.cat([stream.positions for stream in streams])
        shifted = torch.stack([rotary.after_text(config, positions, len(ids)) for ids in prompts])
        weights = (stream.control_weight for stream in streams)
        return Conditioning(
            streams=tuple((stream.modality, len(stream.positions)) for stream in streams),
            noisy=noisy[None, :, None],
            rotation=rotary.rotation(config, shifted.to(noisy.device)),
            text=self._text.encode(prompts, pending),
            text_lengths=tuple(map(len, prompts)),
            control_weights=tuple(weight for weight in weights if weight is not None),
        )

    def _condition_cameras(
        self, streams: list[Stream], prompts: list[TokenIds], rig: Rig
    ) -> Conditioning:
        config, tokens = self._tower.config, rig.frames * rig.frame_tokens
        noisy = torch.cat([stream.noisy_tokens.view(-1, tokens, 1) for stream in streams], dim=1)
        positions = torch.cat([stream.positions[:tokens] for stream in streams])
        # All cameras share their positions, which follow the longest of the prompts.
        shifted = rotary.after_text(config, positions, max(map(len, prompts))).to(noisy.device)
        return Conditioning(
            streams=tuple((stream.modality, tokens) for stream in streams),
            noisy=noisy,
            rotation=rotary.rotation(config, shifted).repeat(len(prompts), 1, 1),
            text=self._text.encode(prompts),
            text_lengths=tuple(map(len, prompts)),
            attention=rig.attend,
            rig_rows=rig.rows,
        )

    def _predict(self, generations: Sequence[Generation], inputs: Sequence[Tensor]) -> list[Tensor]:
        """Compute the velocities from the timesteps and latents. A CUDA graph can replay this."""
        given, parts = iter(inputs), []
        for generation in generations:
            timestep = next(given)
            latents = {name: next(given) for name in generation.streams}
            for group in generation.running_groups:
                parts.append(self._group_input(generation, group, timestep, latents))
        # A generation that is alone may be large, so its groups take turns to save memory.
        passes = [parts] if len(generations) > 1 else [[part] for part in parts]
        predicted: Predictions = {}
        with linear.using(generations[0].linear_strategy):
            for together in passes:
                predicted |= self._run_pass(together)
        return [
            predicted[branch][name].float()
            for generation in generations
            for branch in generation.running_branches
            for name in generation.denoised
        ]

    def _group_input(
        self,
        generation: Generation,
        group: BranchGroup,
        timestep: Tensor,
        latents: Mapping[str, Tensor],
    ) -> _GroupInput:
        branches, conditioning = group.branches, group.conditioning
        own, active = self._own_share(len(branches)), group.active(generation.step)
        # Under CFG parallelism, no rank may leave its share out.
        if self._cfg.size == 1 and len(active) < len(branches):
            needed = slice(active[0], active[-1] + 1)
            branches, own = branches[needed], own[needed]
            conditioning = conditioning.select(needed)
        own_branches = OwnBranches(generation.groups.index(group), own, active)
        if generation.sparse:
            conditioning = replace(
                conditioning, attention=generation.sparse.for_branches(own_branches)
            )
        if generation.fp8_attention and generation.attends_in_fp8:
            guarded = generation.fp8_attention.guarded(
                conditioning.attention, own_branches, generation.step
            )
            conditioning = replace(conditioning, attention=guarded, fp8_heads=True)
        seen = [latents[name] for name in branches[0].streams]
        return _GroupInput(generation, group, branches, conditioning, timestep, seen)

    def _run_pass(self, parts: Sequence[_GroupInput]) -> Predictions:
        """Return each stream's velocity, for at least the branches that have a weight at this
        step."""
        tower, conditionings = self._tower, [part.conditioning for part in parts]
        rows = [tower.embed(part.latents, part.timestep, part.conditioning) for part in parts]
        if len(parts) > 1:
            rows = run_packed(tower, rows, conditionings)
        elif cache := parts[0].generation.cache:
            rows = [cache.run(lambda x: tower(x, conditionings[0]), rows[0], key=parts[0].group)]
        else:
            rows = [tower(rows[0], conditionings[0])]
        predicted = {}
        for part, x in zip(parts, rows, strict=True):
            own = tower.unembed(x, part.latents, part.conditioning)
            streams = dict(zip(part.branches[0].streams, map(self._cfg.gather, own), strict=True))
            for index, branch in enumerate(part.branches):
                predicted[branch] = {
                    name: velocities[index] for name, velocities in streams.items()
                }
        return predicted


def _inputs_of(generation: Generation) -> list[Tensor]:
    """Return the timestep, and then the latents of each stream."""
    latents = [stream.latents[None] for stream in generation.streams.values()]
    timestep = float(generation.schedule.timesteps[generation.step])
    return [torch.full((1,), timestep, device=latents[0].device), *latents]


def _attends_exactly(generation: Generation) -> bool:
    dense = generation.sparse is None or generation.sparse.is_dense
    return dense and not generation.attends_in_fp8


def _is_worth_a_graph(generations: Sequence[Generation]) -> bool:
    """Return whether this step is small, and can be replayed often enough to repay recording it.

    A graph cannot hold the step cache, which does different work at every step.
    """
    if (
        len(generations) > 1
        and min(generation.steps_left for generation in generations) <= _LEAST_REPLAYS
    ):
        return False
    tokens = sum(
        len(generation.streams[name].positions)
        for generation in generations
        for branch in generation.running_branches
        for name in branch.streams
    )
    return generations[0].cache is None and tokens <= GRAPH_TOKENS
