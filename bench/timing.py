"""What the engine's benchmarks share: a clock, their requests, and parts of their results."""

import gc
import math
import platform
import statistics
import time
from collections.abc import Iterable
from dataclasses import replace
from importlib.metadata import version
from typing import Any, cast

import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import __version__
from ..engine.devices import device_name
from ..engine.engine import Engine
from ..engine.generation import Generation
from ..engine.model.attention import backend
from ..spec.card import ModelCard
from ..spec.errors import CannotServe
from ..spec.plan import GroupPlan
from ..spec.recipe import Recipe
from ..spec.request import parse_request
from ..spec.resolve import resolve
from ..spec.tally import reports
from .results import FORMAT, ClipShape, EngineHeader, SpeedupFields


class Clock:
    """A stopwatch. Each lap first waits for the device to finish its queued work."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._last = device, 0.0
        self.lap()

    def lap(self) -> float:
        """Return the seconds since the last lap."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        before, self._last = self._last, time.perf_counter()
        return self._last - before


def release_memory(device: torch.device) -> None:
    """Free what is no longer used, and start measuring the peak memory anew."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def enough(laps: list[float], seconds: float) -> bool:
    """Return whether the steps have run for `seconds`, without the first, which is slower."""
    return len(laps) > 1 and sum(laps[1:]) >= seconds


def step_seconds(laps: list[float]) -> float:
    """Return the median time of a step, without the first unless it is the only one."""
    return statistics.median(laps[1:] or laps)


def decode_latents(engine: Engine, generation: Generation, latents: Tensor) -> list[NDArray[Any]]:
    """Decode `latents` in place of the generation's own video."""
    video = replace(generation.streams["video"], latents=latents)
    return list(engine.decode(replace(generation, streams={"video": video}), "video"))


class StepTimer:
    """Times the steps of diffusers' loop, and ends it once they have run for `seconds`."""

    def __init__(self, device: torch.device, seconds: float) -> None:
        self.laps: list[float] = []
        self._seconds = seconds
        self._clock = Clock(device)

    def should_stop(self) -> bool:
        """Record the step that has just ended, and return whether it was the last."""
        self.laps.append(self._clock.lap())
        return enough(self.laps, self._seconds)


def relative_error(result: Tensor, truth: Tensor) -> float:
    return float((result - truth).norm() / truth.norm())


def psnr(mean_squared_error: float) -> float | None:
    """Return the PSNR of 8-bit pixels in dB, or None if there is no error."""
    return 10 * math.log10(255**2 / mean_squared_error) if mean_squared_error else None


def recipes(card: ModelCard, sizes: Iterable[str | None], fields: dict[str, Any]) -> list[Recipe]:
    """Return one recipe for each size, with the request fields in `fields`."""
    if card.architecture.causal:
        raise CannotServe(f"{card.name} is causal; serve it, and time it with reelq bench jobs")
    resolved = []
    for size in sizes:
        prompt = f"A robot arm stacks boxes in a warehouse, in {size}."
        request = parse_request({"prompt": prompt, "size": size, "seed": 1} | fields)
        resolved.append(resolve(request, card))
    return resolved


def clip_shape(recipe: Recipe) -> ClipShape:
    return {"width": recipe.width, "height": recipe.height, "num_frames": recipe.num_frames}


def speedup_reports(engine: Engine, generation: Generation) -> SpeedupFields:
    reported = reports(generation.tallies, generation.unused, engine.forced)
    return cast(SpeedupFields, {"sparse_attention": None, **reported})


def header(benchmark: str, plan: GroupPlan, device: torch.device) -> EngineHeader:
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
