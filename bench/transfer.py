"""Times a transfer: one chunk beside diffusers on the same weights, or a job of several cameras."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..engine.chain import Chain
from ..engine.checkpoint.source import fetch
from ..engine.devices import peak_memory, take_device
from ..engine.engine import Engine
from ..engine.warm_up import warm_up
from ..spec.cameras import example_views
from ..spec.plan import GroupPlan
from ..spec.recipe import Recipe
from ..spec.request import parse_request
from ..spec.resolve import resolve
from ..spec.upload import NOT_UPLOADED
from .reference import DiffusersReference
from .results import EngineHeader, TransferResults, TransferRun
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


class CamerasRun(TransferRun):
    """A job with `views`. Its `begin_seconds` and `decode_seconds` are of all chunks together."""

    cameras: int
    total_seconds: float
    """The whole job in the engine. Steps that did not run count as long as those that did."""


class CamerasResults(EngineHeader):
    runs: list[CamerasRun]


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


def time_cameras(
    plan: GroupPlan,
    sizes: list[str],
    counts: list[int],
    num_frames: int | None,
    seconds: float,
    say: Callable[[str], None],
) -> CamerasResults:
    """Time a job at each size, with each number of cameras."""
    rig, device = plan.card.architecture.rig, take_device(plan)
    assert rig is not None
    fields = {"prompt": "A wet street at dusk.", "num_frames": num_frames, "seed": 1}
    cases = [
        resolve(
            parse_request(fields | {"size": size, "views": example_views(rig, count)}), plan.card
        )
        for size in sizes
        for count in counts
    ]
    say(f"Loading {plan.card.name}")
    engine = Engine(plan, fetch(plan.card), device)
    warm_up(engine)
    runs = [_run_cameras(engine, recipe, seconds) for recipe in cases]
    return {**header("cameras", plan, device), "runs": runs}


def _run_cameras(engine: Engine, recipe: Recipe, seconds: float) -> CamerasRun:
    """Run a causal job whole. Of any other, take only the steps that begin within `seconds`."""
    release_memory(engine.device)
    control, clock = _random_edges(recipe), Clock(engine.device)
    chain, laps = Chain(engine, recipe), list[float]()
    begin_seconds = decode_seconds = 0.0
    for chunk in map(recipe.chunk, range(recipe.num_chunks)):
        chain.begin_chunk(dict.fromkeys(recipe.inputs, control[chunk.start :][: chunk.length]))
        begin_seconds += clock.lap()
        for _ in range(recipe.num_inference_steps):
            chain.step()
            laps.append(clock.lap())
            if sum(laps) >= seconds and not recipe.is_causal:
                break
        for _piece in chain.decode("video"):
            pass
        decode_seconds += clock.lap()
    chain.close()
    denoise_seconds = sum(laps) + (recipe.steps - len(laps)) * step_seconds(laps)
    return {
        "width": recipe.width,
        "height": recipe.height,
        "num_frames": recipe.num_frames,
        "cameras": recipe.cameras,
        "begin_seconds": begin_seconds,
        "step_seconds": step_seconds(laps),
        "decode_seconds": decode_seconds,
        "total_seconds": begin_seconds + denoise_seconds + decode_seconds,
        "peak_memory_bytes": peak_memory(engine.device),
    }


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
