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
from .reference import Reference
from .timing import Clock, enough, header, recipes, release_memory, step_seconds


def compare(
    plan: GroupPlan,
    sizes: list[str],
    fields: dict[str, Any],
    seconds: float,
    say: Callable[[str], None],
) -> dict[str, Any]:
    """The chunk has one edge control. diffusers runs only the first of the sizes."""
    device, folder = take_device(plan), fetch(plan.card)
    fields = fields | {"controls": {"edge": {"input": f"video_{NOT_UPLOADED}"}}}
    first, *others = recipes(plan.card, sizes, fields | {"schedule": "checkpoint"})
    say(f"Loading {plan.card.name}")
    engine = Engine(plan, folder, device)
    warm_up(engine)
    run, ours = _run_ours(engine, first, seconds)
    runs = [run, *(_run_ours(engine, recipe, seconds)[0] for recipe in others)]
    prompts = engine.text.tokenize(first)[0]
    del engine
    release_memory(device)

    say("Loading diffusers")
    reference = Reference(plan.card, folder, getattr(torch, plan.dtype), device)
    clock, laps = Clock(device), list[float]()

    def stop() -> bool:
        laps.append(clock.lap())
        return enough(laps, seconds)

    theirs = reference.transfer(first, prompts, {"edge": _edges(first)}, stop).cpu()
    run["diffusers_step_seconds"] = step_seconds(laps)
    run["latents_error"] = ((ours - theirs).norm() / theirs.norm()).item()
    return header("transfer", plan, device) | {"runs": runs}


def _edges(recipe: Recipe) -> NDArray[np.uint8]:
    shape = recipe.num_frames, recipe.height, recipe.width, 1
    lit = np.random.default_rng(0).integers(0, 16, shape, np.uint8) == 0
    return np.where(lit, 255, 0).astype(np.uint8).repeat(3, axis=-1)


def _run_ours(engine: Engine, recipe: Recipe, seconds: float) -> tuple[dict[str, Any], Tensor]:
    """The chunk's figures, and its latents after the first step."""
    release_memory(engine.device)
    inputs, clock, laps = {"control_edge": _edges(recipe)}, Clock(engine.device), list[float]()
    generation = engine.begin(recipe, inputs)
    run = recipe.model_dump(include={"width", "height", "num_frames"})
    run["begin_seconds"] = clock.lap()
    while not (generation.done or enough(laps, seconds)):
        engine.step(generation)
        laps.append(clock.lap())
        if len(laps) == 1:
            after_first = generation.streams["video"].latents
    pieces = engine.decode(generation, "video")
    del generation
    list(pieces)
    run |= {"step_seconds": step_seconds(laps), "decode_seconds": clock.lap()}
    return run | {"peak_memory_bytes": peak_memory(engine.device)}, after_first.cpu()
