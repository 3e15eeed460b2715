"""Compares our engine with diffusers on the same weights: time by stage, memory and error.

The two run one after the other, since they would not fit on the GPU together.
"""

import hashlib
import math
import os
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..engine.checkpoint.source import fetch
from ..engine.devices import peak_memory, take_device
from ..engine.engine import Engine
from ..engine.generation import Generation
from ..engine.sparse.attention import STEPS_PER_CHOICE
from ..engine.text.cache import TokenIds
from ..engine.warm_up import warm_up
from ..spec.forcing import Forced
from ..spec.plan import GroupPlan
from ..spec.recipe import Recipe
from ..spec.tally import Reports, reports
from .reference import Reference
from .timing import Clock, decode_latents, enough, header, release_memory, step_seconds

# The pixels of this many latent frames are compared. Decoding them also warms up the decoder.
_COMPARED_FRAMES = 3


@dataclass(frozen=True)
class Stages:
    text_seconds: float | None
    """None for diffusers, which reads the prompt again at every step."""
    step_seconds: float
    steps_timed: int
    decode_seconds: float
    total_seconds: float
    """From prompt to frames. Each step that was not run is counted at the median step time."""
    peak_memory_bytes: int


@dataclass(frozen=True)
class Outputs:
    """One implementation's outputs for the seed's noise, to compare with another's."""

    change: Tensor
    """How the first step changes the latents, which is proportional to the guided velocity."""
    frames: Tensor
    """The initial noise, decoded by the VAE."""

    def error(self, truth: "Outputs") -> dict[str, float | None]:
        squared = (self.frames.float() - truth.frames).square().mean().item()
        return {
            "velocity": ((self.change - truth.change).norm() / truth.change.norm()).item(),
            "frames_psnr": 10 * math.log10(255**2 / squared) if squared else None,
        }


@dataclass(frozen=True)
class _Case:
    recipe: Recipe
    prompts: list[TokenIds]
    noise: Tensor
    stages: Stages
    sample: Outputs
    reports: Reports


def compare(
    plan: GroupPlan,
    recipes: list[Recipe],
    seconds: float,
    with_reference: bool,
    say: Callable[[str], None],
) -> dict[str, Any]:
    """Time each recipe's steps for `seconds`, and check the first recipe against float32 too."""
    device, folder = take_device(plan), fetch(plan.card)
    cases = _run_ours(plan, folder, device, recipes, seconds, say)
    runs = [_describe(case) for case in cases]
    if with_reference:
        say("Loading diffusers")
        release_memory(device)
        reference = Reference(plan.card, folder, getattr(torch, plan.dtype), device)
        for case, run in zip(cases, runs, strict=True):
            say(f"diffusers at {run['size']}")
            stages, sample = _time_theirs(reference, case, seconds)
            run |= {"diffusers": asdict(stages), "against_diffusers": case.sample.error(sample)}
            if case is cases[0] and plan.dtype != "float32":
                with reference.in_float32():
                    truth = _sample_theirs(reference, case, lambda: True)
                errors = {"ours": case.sample.error(truth), "diffusers": sample.error(truth)}
                run["against_float32"] = errors
    resident = plan.resident and asdict(plan.resident)
    return header("engine", plan, device) | {"resident_blocks": resident, "runs": runs}


def _run_ours(
    plan: GroupPlan,
    folder: Path | None,
    device: torch.device,
    recipes: list[Recipe],
    seconds: float,
    say: Callable[[str], None],
) -> list[_Case]:
    forced = Forced.of(plan.card, os.environ)
    say(f"Loading {plan.card.name}")
    engine, cases = Engine(plan, folder, device), []
    engine.forced = forced
    for recipe in recipes:
        say(f"reelq at {recipe.width}x{recipe.height}")
        # Every size starts like a new worker. Otherwise it would find the prompts of the size
        # before it in the text cache.
        engine.text.cache.clear()
        warm_up(engine)
        cases.append(_time_ours(engine, recipe, seconds))
    return cases


def _time_ours(engine: Engine, recipe: Recipe, seconds: float) -> _Case:
    release_memory(engine.device)
    clock = Clock(engine.device)
    generation = engine.begin(recipe, {})
    text, video = clock.lap(), generation.streams["video"]
    noise = video.latents
    engine.step(generation)
    laps, change = [clock.lap()], video.latents - noise
    while not generation.done and not _enough(generation, laps, seconds):
        engine.step(generation)
        laps.append(clock.lap())
    frames = np.concatenate(decode_latents(engine, generation, noise[:, :_COMPARED_FRAMES]))
    clock.lap()
    for _ in engine.decode(generation, "video"):
        pass
    stages = _stages(recipe, text, laps, clock.lap(), engine.device)
    sample = Outputs(change.cpu(), torch.from_numpy(frames))
    reported = reports(generation.tallies, generation.unused, engine.forced)
    if recipe.speedups - {"sparse"}:
        stages = replace(stages, step_seconds=statistics.mean(laps))
    elif (sparse := generation.sparse) and (later := laps[sparse.first_step :]):
        # The mean, since only some steps choose. The first steps are dense, as in an exact job.
        step, left = statistics.mean(later), recipe.num_inference_steps - len(laps)
        total = stages.total_seconds + left * (step - stages.step_seconds)
        stages = replace(stages, step_seconds=step, total_seconds=total)
        reported["sparse_attention"]["dense_step_seconds"] = step_seconds(laps[: sparse.first_step])
    return _Case(recipe, engine.text.tokenize(recipe)[0], noise.cpu(), stages, sample, reported)


def _enough(generation: Generation, laps: list[float], seconds: float) -> bool:
    """Sparse steps are timed in whole rounds, from one choice of blocks to the next.

    Under any other approximation the steps differ too much to extrapolate, so all of them run.
    """
    if generation.recipe.speedups - {"sparse"}:
        return False
    if not generation.sparse:
        return enough(laps, seconds)
    later = laps[generation.sparse.first_step :]
    return bool(later) and not len(later) % STEPS_PER_CHOICE and sum(later) >= seconds


def _time_theirs(reference: Reference, case: _Case, seconds: float) -> tuple[Stages, Outputs]:
    release_memory(reference.device)
    clock, laps = Clock(reference.device), list[float]()

    def stop() -> bool:
        laps.append(clock.lap())
        return enough(laps, seconds)

    sample = _sample_theirs(reference, case, stop)
    clock.lap()
    reference.decode(case.noise)
    # diffusers' first step includes its start-up, which our warm-up keeps out of our times.
    laps[0] = step_seconds(laps)
    return _stages(case.recipe, None, laps, clock.lap(), reference.device), sample


def _sample_theirs(reference: Reference, case: _Case, stop: Callable[[], bool]) -> Outputs:
    first = reference.denoise(case.recipe, case.prompts, stop)
    video = reference.decode(case.noise[:, :_COMPARED_FRAMES]).movedim(0, -1).float().cpu()
    return Outputs(first.cpu() - case.noise, ((video / 2 + 0.5) * 255).round())


def _stages(
    recipe: Recipe, text: float | None, laps: list[float], decode: float, device: torch.device
) -> Stages:
    step = step_seconds(laps)
    denoise = sum(laps) + step * (recipe.num_inference_steps - len(laps))
    total = (text or 0) + denoise + decode
    return Stages(text, step, len(laps), decode, total, peak_memory(device))


def _describe(case: _Case) -> dict[str, Any]:
    recipe = case.recipe
    return {
        "size": f"{recipe.width}x{recipe.height}",
        "num_frames": recipe.num_frames,
        "num_inference_steps": recipe.num_inference_steps,
        "speedup": recipe.speedup,
        "sparse_attention": None,
        **case.reports,
        "text_tokens": [len(ids) for ids in case.prompts],
        "first_step_sha256": hashlib.sha256(case.sample.change.numpy().tobytes()).hexdigest(),
        "ours": asdict(case.stages),
    }
