"""Keeps the GPU busy while NVIDIA's face detector runs, without changing a bit of its results."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ...engine.graphs import GraphRecorder, TensorFunction

# A larger frame is not limited by kernel launches, and its graph would hold much memory.
GRAPH_PIXELS = 1 << 19


def remember_priors(package: Any) -> None:
    """Make the package cache its prior boxes, which it would build again for each chunk of
    frames."""
    prior_box = package.PriorBox
    known: dict[tuple[int, int], Tensor] = {}

    def remembered(config: object, image_size: tuple[int, int]) -> SimpleNamespace:
        if image_size not in known:
            known.clear()
            known[image_size] = prior_box(config, image_size=image_size).forward()
        return SimpleNamespace(forward=lambda: known[image_size])

    package.PriorBox = remembered


class FrameByFrame(nn.Module):
    """Runs a network on each frame of a batch alone, since batching changes rounding."""

    def __init__(self, net: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.net = net
        self._recorder = GraphRecorder(device) if device.type == "cuda" else None
        self._graphs: dict[torch.Size, TensorFunction] = {}

    def forward(self, frames: Tensor) -> list[Tensor]:
        results = map(self._detect, frames.split(1))
        return [torch.cat(outputs) for outputs in zip(*results, strict=True)]

    def _detect(self, frame: Tensor) -> list[Tensor]:
        if graph := self._graphs.get(frame.shape):
            return [output.clone() for output in graph([frame])]
        results = self._run([frame])
        if self._recorder and frame.shape[2] * frame.shape[3] <= GRAPH_PIXELS:
            torch.cuda.empty_cache()  # PyTorch cannot free its cache while it records.
            self._graphs = {frame.shape: self._recorder.record(self._run, [frame])}
        return results

    def _run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return list(self.net(*inputs))
