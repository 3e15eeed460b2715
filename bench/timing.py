"""What the engine's benchmarks share: a clock, their requests, and the header of their results."""

import gc
import platform
import statistics
import time
from collections.abc import Iterable
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import __version__
from ..engine.devices import device_name
from ..engine.engine import Engine
from ..engine.generation import Generation
from ..engine.model.attention import backend
from ..spec.card import ModelCard
from ..spec.plan import GroupPlan
from ..spec.recipe import Recipe
from ..spec.request import parse_request
from ..spec.resolve import resolve

FORMAT = 1
"""The version of the files that these benchmarks write."""


class Clock:
    """A stopwatch. Each lap first waits for the device to finish its queued work."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._last = device, 0.0
        self.lap()

    def lap(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        before, self._last = self._last, time.perf_counter()
        return self._last - before


def release_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def enough(laps: list[float], seconds: float) -> bool:
    """Whether the steps have run for `seconds`, leaving out the first, which is slower."""
    return len(laps) > 1 and sum(laps[1:]) >= seconds


def step_seconds(laps: list[float]) -> float:
    return statistics.median(laps[1:] or laps)


def decode_latents(engine: Engine, generation: Generation, latents: Tensor) -> list[NDArray[Any]]:
    """Decode `latents` in place of the generation's own video."""
    video = replace(generation.streams["video"], latents=latents)
    return list(engine.decode(replace(generation, streams={"video": video}), "video"))


def recipes(card: ModelCard, sizes: Iterable[str | None], fields: dict[str, Any]) -> list[Recipe]:
    """One recipe for each size, with the request fields in `fields`."""
    asked = (
        {"prompt": f"A robot arm stacks boxes in a warehouse, in {size}.", "size": size, "seed": 1}
        for size in sizes
    )
    return [resolve(parse_request(request | fields), card) for request in asked]


def header(benchmark: str, plan: GroupPlan, device: torch.device) -> dict[str, Any]:
    versions = {name: version(name) for name in ("torch", "diffusers")}
    return {
        "format": FORMAT,
        "benchmark": benchmark,
        "model": plan.card.name,
        "revision": plan.card.revision,
        "device": device_name(device),
        "dtype": plan.dtype,
        "attention": backend(device, getattr(torch, plan.dtype)),
        "versions": {"reelq": __version__, "python": platform.python_version(), **versions},
    }
