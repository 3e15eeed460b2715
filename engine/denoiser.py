"""Runs the generation tower for each branch of a generation, and guides the velocities."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .generation import BranchGroup, Generation
from .graphs import GraphRecorder
from .guidance import Branch, guide
from .model import linear, rotary
from .model.transformer import Conditioning, GenerationTower
from .parallel.mesh import Axis
from .streams import Stream
from .text.encoder import TextEncoder

# A step with more tokens than this is not limited by kernel launches, so it gets no CUDA graph.
GRAPH_TOKENS = 8192


class Denoiser:
    def __init__(
        self, tower: GenerationTower, text: TextEncoder, cfg: Axis, recorder: GraphRecorder | None
    ) -> None:
        self._tower, self._text, self._cfg, self._recorder = tower, text, cfg, recorder

    def prepare(self, streams: Mapping[str, Stream], branches: list[Branch]) -> list[BranchGroup]:
        """Group the branches by the streams that they see, and encode their prompts."""
        seeing = defaultdict(list)
        for branch in branches:
            seeing[branch.streams].append(branch)
        groups = []
        for names, group in seeing.items():
            own = [group[index] for index in self._own_share(len(group))]
            groups.append(BranchGroup(group, self._condition([streams[n] for n in names], own)))
        return groups

    def velocities(self, generation: Generation, timestep: Tensor) -> dict[str, Tensor]:
        """The guided velocity of each denoised stream. Use them before the next call."""
        inputs = [timestep, *(stream.latents[None] for stream in generation.streams.values())]
        weights = tuple(branch.weights[generation.step] for branch in generation.branches)
        kind_of_step = weights, generation.linear_strategy
        run = partial(self._predict, generation)
        # Sparse attention reads its checks on the host, which a graph cannot do.
        dense = generation.sparse is None or generation.sparse.is_dense
        graph = generation.graphs.get(kind_of_step) if dense else None
        velocities = (graph or run)(inputs)
        if self._recorder and dense and not graph and _suits_a_graph(generation):
            # Recording comes after a real run, which has initialised the libraries and keeps the
            # GPU busy in the meantime.
            generation.graphs[kind_of_step] = self._recorder.record(run, inputs)
        return dict(zip(generation.denoised, velocities, strict=True))

    def _own_share(self, branches: int) -> list[int]:
        """The indexes of the branches that this rank runs under CFG parallelism.

        If they do not divide evenly, some are repeated. Every rank must do the same amount of
        work, since all take part in the same collectives.
        """
        count = math.ceil(branches / self._cfg.size)
        return [(self._cfg.rank * count + i) % branches for i in range(count)]

    def _condition(self, streams: list[Stream], branches: list[Branch]) -> Conditioning:
        config, prompts = self._tower.config, [branch.prompt for branch in branches]
        noisy = torch.cat([stream.noisy_tokens for stream in streams])
        positions = torch.cat([stream.positions for stream in streams])
        shifted = torch.stack([rotary.after_text(config, positions, len(ids)) for ids in prompts])
        weights = (stream.control_weight for stream in streams)
        return Conditioning(
            streams=tuple((stream.modality, len(stream.positions)) for stream in streams),
            noisy=noisy[None, :, None],
            rotation=rotary.rotation(config, shifted.to(noisy.device)),
            text=self._text.encode(prompts),
            text_lengths=tuple(map(len, prompts)),
            control_weights=tuple(weight for weight in weights if weight is not None),
        )

    def _predict(self, generation: Generation, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The part of a step that a CUDA graph can replay, from the timestep and the latents."""
        timestep, latents = inputs[0], dict(zip(generation.streams, inputs[1:], strict=True))
        predicted: dict[Branch, dict[str, Tensor]] = {}
        with linear.using(generation.linear_strategy):
            for group in generation.groups:
                predicted |= self._run_group(generation, group, timestep, latents)
        active = generation.active_branches(generation.step)
        return [
            guide({branch: predicted[branch][name].float() for branch in active}, generation.step)
            for name in generation.denoised
        ]

    def _run_group(
        self,
        generation: Generation,
        group: BranchGroup,
        timestep: Tensor,
        latents: Mapping[str, Tensor],
    ) -> dict[Branch, dict[str, Tensor]]:
        """Each stream's velocity, for at least those branches that have a weight at this step."""
        branches, conditioning = group.branches, group.conditioning
        own, active = self._own_share(len(branches)), group.active(generation.step)
        if not active:
            return {}
        if self._cfg.size == 1:  # Under CFG parallelism, no rank may leave its share out.
            needed = slice(active[0], active[-1] + 1)
            branches, own, conditioning = branches[needed], own[needed], conditioning.select(needed)
        if generation.sparse:
            attention = generation.sparse.for_batch(generation.groups.index(group), own, active)
            conditioning = replace(conditioning, attention=attention)

        names, tower, cache = branches[0].streams, self._tower, generation.cache
        seen = [latents[name] for name in names]
        blocks = partial(tower, conditioning=conditioning)
        x = tower.embed(seen, timestep, conditioning)
        x = blocks(x) if cache is None else cache.run(blocks, x, key=group)
        velocities = [self._cfg.gather(each) for each in tower.unembed(x, seen, conditioning)]
        return {
            branch: {name: each[index] for name, each in zip(names, velocities, strict=True)}
            for index, branch in enumerate(branches)
        }


def _suits_a_graph(generation: Generation) -> bool:
    """A graph cannot hold the step cache, which does different work at every step."""
    tokens = sum(
        len(generation.streams[name].positions)
        for branch in generation.active_branches(generation.step)
        for name in branch.streams
    )
    return generation.cache is None and tokens <= GRAPH_TOKENS
