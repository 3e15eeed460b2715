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
    """The detector would build its prior boxes in Python again for each chunk of frames."""
    prior_box, known = package.PriorBox, dict[tuple[int, int], Tensor]()

    def remembered(config: object, image_size: tuple[int, int]) -> SimpleNamespace:
        if image_size not in known:
            known.clear()
            known[image_size] = prior_box(config, image_size=image_size).forward()
        return SimpleNamespace(forward=lambda: known[image_size])

    package.PriorBox = remembered


class Replayed(nn.Module):
    """Runs the detector's network as a CUDA graph. The next call overwrites its results."""

    def __init__(self, net: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.net, self._recorder = net, GraphRecorder(device)
        self._graphs: dict[torch.Size, TensorFunction] = {}

    def forward(self, frames: Tensor) -> list[Tensor]:
        if graph := self._graphs.get(frames.shape):
            return graph([frames])
        results = self._run([frames])
        if frames.shape[2] * frames.shape[3] <= GRAPH_PIXELS:
            torch.cuda.empty_cache()  # PyTorch cannot do this to make room while it records.
            self._graphs = {frames.shape: self._recorder.record(self._run, [frames])}
        return results

    def _run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return list(self.net(*inputs))
