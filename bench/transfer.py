"""Times one chunk of a transfer, in our engine and in diffusers on the same weights."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..engine.checkpoint.source import fetch
from ..engine.devices import peak_memory, take_device
from ..engine.engine import Engine
from ..engine.warm_up import warm_up
from ..spec.plan import GroupPlan
from ..spec.recipe import Recipe
from ..spec.upload import NOT_UPLOADED
from .reference import DiffusersReference
from .results import TransferResults, TransferRun
from .timing import (
    Clock,
    StepTimer,
    enough,
    header,
    recipes,
    relative_error,
    release_memory,
    step_seconds,
)


def compare(
    plan: GroupPlan,
    sizes: list[str],
    fields: dict[str, Any],
    seconds: float,
    say: Callable[[str], None],
) -> TransferResults:
    """Time a chunk with one edge control at each size. diffusers runs only the first."""
    device, folder = take_device(plan), fetch(plan.card)
    fields = fields | {"controls": {"edge": {"input": f"video_{NOT_UPLOADED}"}}}
    first, *others = recipes(plan.card, sizes, fields | {"schedule": "checkpoint"})
    say(f"Loading {plan.card.name}")
    engine = Engine(plan, folder, device)
    warm_up(engine)
    run, ours = _run_ours(engine, first, seconds)
    other_runs = [_run_ours(engine, recipe, seconds)[0] for recipe in others]
    prompts = engine.text.tokenize(first)[0]
    del engine
    release_memory(device)

    say("Loading diffusers")
    reference = DiffusersReference.from_engine_weights(
        plan.card, folder, getattr(torch, plan.dtype), device
    )
    timer = StepTimer(device, seconds)
    theirs = reference.transfer(first, prompts, {"edge": _random_edges(first)}, timer.should_stop)
    run["diffusers_step_seconds"] = step_seconds(timer.laps)
    run["latents_error"] = relative_error(ours, theirs.cpu())
    return {**header("transfer", plan, device), "runs": [run, *other_runs]}


def _random_edges(recipe: Recipe) -> NDArray[np.uint8]:
    """Return a control video in which one pixel in 16 is white."""
    shape = recipe.num_frames, recipe.height, recipe.width, 1
    lit = np.random.default_rng(0).integers(0, 16, shape, np.uint8) == 0
    return np.where(lit, 255, 0).astype(np.uint8).repeat(3, axis=-1)


def _run_ours(engine: Engine, recipe: Recipe, seconds: float) -> tuple[TransferRun, Tensor]:
    """Return the chunk's figures, and its latents after the first step."""
    release_memory(engine.device)
    inputs = {"control_edge": _random_edges(recipe)}
    clock = Clock(engine.device)
    generation = engine.begin(recipe, inputs)
    begin_seconds = clock.lap()
    laps: list[float] = []
    while not (generation.done or enough(laps, seconds)):
        engine.step(generation)
        laps.append(clock.lap())
        if len(laps) == 1:
            after_first = generation.streams["video"].latents
    pieces = engine.decode(generation, "video")
    del generation
    list(pieces)
    run: TransferRun = {
        "width": recipe.width,
        "height": recipe.height,
        "num_frames": recipe.num_frames,
        "begin_seconds": begin_seconds,
        "step_seconds": step_seconds(laps),
        "decode_seconds": clock.lap(),
        "peak_memory_bytes": peak_memory(engine.device),
    }
    return run, after_first.cpu()
