"""CUDA graphs, for clips small enough that launching a step's kernels is part of its time."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Pass = Callable[[Sequence[Tensor]], list[Tensor]]


class Recorder:
    """An engine's graphs never run at once, so they share a stream and their scratch memory."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._latest: torch.cuda.CUDAGraph | None = None  # keeps that memory allocated

    def record(self, run: Pass, examples: Sequence[Tensor]) -> Pass:
        """`run` as one launch, with the same bits. Its results last until any graph next runs."""
        graph, inputs = torch.cuda.CUDAGraph(), [each.clone() for each in examples]
        # Not torch.cuda.graph(), which would wait for the device and empty the allocator's cache.
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._latest.pool() if self._latest else None, "thread_local")
            outputs = run(inputs)
            graph.capture_end()
        self._latest = graph

        def replay(values: Sequence[Tensor]) -> list[Tensor]:
            for held, value in zip(inputs, values, strict=True):
                held.copy_(value)
            graph.replay()
            return outputs

        return replay
