"""CUDA graphs, for clips so small that launching kernels is a large part of a step's time."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

TensorFunction = Callable[[Sequence[Tensor]], list[Tensor]]


class GraphRecorder:
    """Records an engine's graphs. They never run at the same time, so they share a memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        # Holding on to the latest graph keeps the pool alive between generations.
        self._latest: torch.cuda.CUDAGraph | None = None

    def record(self, run: TensorFunction, examples: Sequence[Tensor]) -> TensorFunction:
        """Return a function that replays `run` in one launch, on inputs shaped like `examples`.

        Its results have the same bits as those of `run`. The next replay of any graph may overwrite
        them.
        """
        graph, inputs = torch.cuda.CUDAGraph(), [example.clone() for example in examples]
        # torch.cuda.graph() would wait for the device and empty the allocator's cache.
        with torch.cuda.stream(self._stream), _collecting_no_garbage():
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


@contextmanager
def _collecting_no_garbage() -> Iterator[None]:
    """Pause the garbage collector. If it destroyed an old graph, that would void the recording."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
