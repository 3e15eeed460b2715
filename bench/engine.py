"""Compares our engine with diffusers on the same weights: time by stage, memory and error.

The two run one after the other, since they would not fit on the GPU together.
"""

import hashlib
import os
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import cast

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
from .reference import DiffusersReference
from .results import EngineResults, EngineRun, OurEngineRun, OutputError, SpeedupFields, Stages
from .timing import (
    Clock,
    StepTimer,
    decode_latents,
    enough,
    header,
    psnr,
    relative_error,
    release_memory,
    speedup_reports,
    step_seconds,
)

# The pixels of this many latent frames are compared. Decoding them also warms up the decoder.
_COMPARED_FRAMES = 3


@dataclass(frozen=True)
class Outputs:
    """One implementation's outputs for the seed's noise, to compare with another's."""

    change: Tensor
    """How the first step changes the latents, which is proportional to the guided velocity."""
    frames: Tensor
    """The initial noise, decoded by the VAE."""

    def error(self, truth: "Outputs") -> OutputError:
        squared = (self.frames.float() - truth.frames).square().mean().item()
        return {"velocity": relative_error(self.change, truth.change), "frames_psnr": psnr(squared)}


@dataclass(frozen=True)
class _Case:
    recipe: Recipe
    prompts: list[TokenIds]
    noise: Tensor
    stages: Stages
    outputs: Outputs
    reports: SpeedupFields


def compare(
    plan: GroupPlan,
    recipes: list[Recipe],
    seconds: float,
    with_reference: bool,
    say: Callable[[str], None],
) -> EngineResults:
    """Time each recipe's steps for `seconds`, and check the first recipe against float32 too."""
    device, folder = take_device(plan), fetch(plan.card)
    cases = _run_ours(plan, folder, device, recipes, seconds, say)
    runs = [cast(EngineRun, _describe(case)) for case in cases]
    if with_reference:
        say("Loading diffusers")
        release_memory(device)
        reference = DiffusersReference.from_engine_weights(
            plan.card, folder, getattr(torch, plan.dtype), device
        )
        for case, run in zip(cases, runs, strict=True):
            say(f"diffusers at {run['size']}")
            stages, outputs = _time_theirs(reference, case, seconds)
            run["diffusers"] = stages
            run["against_diffusers"] = case.outputs.error(outputs)
            if case is cases[0] and plan.dtype != "float32":
                with reference.computing_in(torch.float32):
                    truth = _their_outputs(reference, case, lambda: True)
                run["against_float32"] = {
                    "ours": case.outputs.error(truth),
                    "diffusers": outputs.error(truth),
                }
    resident = asdict(plan.resident) if plan.resident else None
    return {**header("engine", plan, device), "resident_blocks": resident, "runs": runs}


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
    engine = Engine(plan, folder, device)
    engine.forced = forced
    cases = []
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
    text_seconds = clock.lap()
    video = generation.streams["video"]
    noise = video.latents
    engine.step(generation)
    laps = [clock.lap()]
    change = video.latents - noise
    while not generation.done and not _timed_enough(generation, laps, seconds):
        engine.step(generation)
        laps.append(clock.lap())
    frames = np.concatenate(decode_latents(engine, generation, noise[:, :_COMPARED_FRAMES]))
    clock.lap()
    for _ in engine.decode(generation, "video"):
        pass
    stages = _stages(recipe, text_seconds, laps, clock.lap(), engine.device)
    outputs = Outputs(change.cpu(), torch.from_numpy(frames))
    reported = speedup_reports(engine, generation)
    sparse = generation.sparse
    if recipe.speedups - {"sparse"}:
        stages["step_seconds"] = statistics.mean(laps)
    elif sparse and len(laps) > sparse.first_step:
        # The first steps are dense. The others take a mean, since only some choose their blocks.
        dense_laps, sparse_laps = laps[: sparse.first_step], laps[sparse.first_step :]
        step = statistics.mean(sparse_laps)
        steps_left = recipe.num_inference_steps - len(laps)
        stages["total_seconds"] += steps_left * (step - stages["step_seconds"])
        stages["step_seconds"] = step
        assert reported["sparse_attention"] is not None
        reported["sparse_attention"]["dense_step_seconds"] = step_seconds(dense_laps)
    return _Case(recipe, engine.text.tokenize(recipe)[0], noise.cpu(), stages, outputs, reported)


def _timed_enough(generation: Generation, laps: list[float], seconds: float) -> bool:
    """Return whether enough steps have been timed to extrapolate the rest.

    Sparse steps are timed in whole rounds, from one choice of blocks to the next. Under any other
    approximation the steps differ too much, so all of them run.
    """
    if generation.recipe.speedups - {"sparse"}:
        return False
    if not generation.sparse:
        return enough(laps, seconds)
    later = laps[generation.sparse.first_step :]
    return len(later) > 0 and len(later) % STEPS_PER_CHOICE == 0 and sum(later) >= seconds


def _time_theirs(
    reference: DiffusersReference, case: _Case, seconds: float
) -> tuple[Stages, Outputs]:
    release_memory(reference.device)
    timer = StepTimer(reference.device, seconds)
    outputs = _their_outputs(reference, case, timer.should_stop)
    clock = Clock(reference.device)
    reference.decode(case.noise)
    decode_seconds = clock.lap()
    # diffusers' first step includes its start-up, which our warm-up keeps out of our times.
    laps = [step_seconds(timer.laps), *timer.laps[1:]]
    return _stages(case.recipe, None, laps, decode_seconds, reference.device), outputs


def _their_outputs(reference: DiffusersReference, case: _Case, stop: Callable[[], bool]) -> Outputs:
    first = reference.denoise(case.recipe, case.prompts, stop)
    frames = reference.decode_to_pixels(case.noise[:, :_COMPARED_FRAMES])
    return Outputs(first.cpu() - case.noise, frames)


def _stages(
    recipe: Recipe, text: float | None, laps: list[float], decode: float, device: torch.device
) -> Stages:
    step = step_seconds(laps)
    denoise = sum(laps) + step * (recipe.num_inference_steps - len(laps))
    return {
        "text_seconds": text,
        "step_seconds": step,
        "steps_timed": len(laps),
        "decode_seconds": decode,
        "total_seconds": (text or 0) + denoise + decode,
        "peak_memory_bytes": peak_memory(device),
    }


def _describe(case: _Case) -> OurEngineRun:
    recipe = case.recipe
    return {
        "size": f"{recipe.width}x{recipe.height}",
        "num_frames": recipe.num_frames,
        "num_inference_steps": recipe.num_inference_steps,
        "speedup": recipe.speedup,
        **case.reports,
        "text_tokens": [len(ids) for ids in case.prompts],
        "first_step_sha256": hashlib.sha256(case.outputs.change.numpy().tobytes()).hexdigest(),
        "ours": case.stages,
    }
