"""A job on one rank: a chain of chunks, each a generation that starts from the end of the last.

Most jobs are a chain of one. Between two chunks the whole state of a chain is its counters,
`previous` and `generator`, and those are the same in every layout.

A saved state is of one chunk. To resume a chain, begin and load each of its saved chunks in turn,
and decode the finished ones as usual. That brings back their frames, and with them `previous`.

A causal model's chain also has a history, which beginning each chunk builds again. Its chunks are
so short that a state holds several of them.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..spec.job import SpeedupReports
from ..spec.recipe import Recipe
from ..spec.tally import Tally, reports
from .engine import Engine
from .generation import Generation
from .modes import Inputs, encode_view
from .state import State


class Chain:
    """One job's chunks. For each, call `begin_chunk`, `step` until it is denoised, and `decode`."""

    def __init__(self, engine: Engine, recipe: Recipe) -> None:
        self.recipe = recipe
        self.chunks_begun = 0
        self.steps = 0
        """How many steps have been taken, over all chunks."""
        self.computed_steps = 0
        """How many of those the step cache did not skip."""
        self.shared_steps = 0
        """How many of those went through the transformer together with another job's."""
        self._earlier_chunks: dict[str, Tally] = {}
        self._unused: dict[str, str] = {}
        self.previous: NDArray[Any] | None = None
        """The last frames that were decoded, with which the next chunk overlaps."""
        self.generator = torch.Generator()
        self.generation: Generation | None = None
        """The present chunk, until its decoding starts."""
        self.engine = engine
        self._decodes: dict[str, Iterator[NDArray[Any]]] = {}
        self._causal = engine.begin_causal(recipe) if recipe.is_causal else None
        self._finished: State = {}
        """The states of the earlier chunks that the present one is saved with, by number."""
        self._encoded: dict[str, NDArray[Any]] = {}
        """The latents of those cameras' inputs that have come so far."""

    @property
    def reports(self) -> SpeedupReports:
        """What the approximations have done in all chunks so far."""
        fields = reports(self._tallies, self._unused, self.engine.forced)
        return SpeedupReports.model_validate(fields)

    @property
    def _tallies(self) -> dict[str, Tally]:
        if self._causal:
            return self._causal.tallies
        if self.generation is None:
            return self._earlier_chunks
        return {
            name: self._earlier_chunks.get(name, Tally()).plus(tally)
            for name, tally in self.generation.tallies.items()
        }

    @torch.no_grad()
    def begin_chunk(self, inputs: Inputs) -> list[str]:
        """Begin the next chunk, and return its warnings.

        If the recipe has several `input_parts`, the call with the last of them does that.
        """
        if self.recipe.views and not self._causal:
            for name, frames in inputs.items():
                self._encoded[name] = encode_view(frames, self.engine.model)
            if len(self._encoded) < len(self.recipe.inputs):
                return []
            inputs, self._encoded = self._encoded, {}
        if self.previous is not None:
            inputs = {**inputs, "previous": self.previous}
        self._decodes = {}
        if self.chunks_begun % self.recipe.chunks_per_state == 0:
            self._finished = {}
        if self._causal:
            self.generation = self._causal.begin(inputs)
        else:
            self.generation = self.engine.begin(
                self.recipe, inputs, self.chunks_begun, self.generator
            )
        self.chunks_begun += 1
        self._unused = self.generation.unused
        return self.generation.warnings

    def step(self, *others: "Chain") -> None:
        """Take one step, and one of each of the other chains with it."""
        chains = [self, *others]
        generations = [chain.generation for chain in chains if chain.generation]
        before = [
            (generation.computed_steps, generation.shared_steps) for generation in generations
        ]
        self.engine.step(*generations)
        for chain, generation, (computed, shared) in zip(chains, generations, before, strict=True):
            chain.steps += 1
            chain.computed_steps += generation.computed_steps - computed
            chain.shared_steps += generation.shared_steps - shared

    def wait(self) -> None:
        """Wait for the device. A causal job's steps are so short that it leaves one queued."""
        if self._causal:
            self.engine.keep_up()
        else:
            self.engine.synchronize()

    def state(self) -> State:
        """Return the present chunk's state. Every rank has the same one."""
        assert self.generation is not None
        state = {
            "generation": self.generation.state(),
            "generator": self.generator.get_state(),
            "computed_steps": torch.tensor(self.computed_steps),
            "shared_steps": torch.tensor(self.shared_steps),
        }
        if not self._causal:
            return state
        state["history"] = self._causal.state()
        return self._finished | {str(self.chunks_begun - 1): state}

    def load(self, state: State) -> None:
        """Move the chunk that has just begun to a saved state of it."""
        assert self.generation is not None
        if self._causal:
            state = state[str(self.chunks_begun - 1)]
            self._causal.load(state.get("history", {}))
        self.engine.load(self.generation, state["generation"])
        self.generator.set_state(state["generator"].cpu())
        self.steps += self.generation.step
        self.computed_steps = int(state["computed_steps"])
        self.shared_steps = int(state["shared_steps"])

    def decode(self, name: str) -> Iterator[NDArray[Any]]:
        """Return the pieces that this chunk adds to a stream. Each call gives the same iterator.

        The `video` of several cameras has the chunk's frames of each camera in turn.
        """
        if self.generation is not None and self._causal:
            self._finished = self.state()
            self._decodes = {"video": self._causal.decode()}
            self.generation = None
        elif self.generation is not None:
            streams = self.recipe.decoded_streams
            self._decodes = {
                stream: self.engine.decode(self.generation, stream) for stream in streams
            }
            if "video" in streams and not self.recipe.views:
                self._decodes["video"] = self._new_frames(self._decodes["video"])
            self._earlier_chunks = self._tallies
            self.generation = None  # This frees its memory for the decoder.
        return self._decodes[name]

    def close(self) -> None:
        """Free the memory now, since an unfinished decode and the chain refer to each other."""
        self.generation, self._decodes, self._causal = None, {}, None

    def _new_frames(self, pieces: Iterator[NDArray[Any]]) -> Iterator[NDArray[Any]]:
        """Leave out the frames that the clip has already, and those beyond its end."""
        chunk, overlap = self.recipe.chunk(self.chunks_begun - 1), self.recipe.chunk_overlap
        first = 0
        tail: list[NDArray[Any]] = []
        for piece in pieces:
            if overlap:
                tail = [*tail, *piece][-overlap:]
            new = piece[max(chunk.overlap - first, 0) : max(chunk.length - first, 0)]
            first += len(piece)
            if len(new):
                yield new if new.dtype == np.uint8 else new.round().astype(np.uint8)
        self.previous = np.stack(tail) if tail else None
