"""Times one chunk of each action mode, in our engine and in diffusers on the same weights."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..engine.chain import Chain
from ..engine.checkpoint.source import fetch
from ..engine.devices import take_device
from ..engine.engine import Engine
from ..engine.text.cache import TokenIds
from ..engine.warm_up import warm_up
from ..spec.actions import ActionMode
from ..spec.plan import GroupPlan
from ..spec.recipe import Recipe
from ..spec.request import parse_request
from ..spec.resolve import resolve
from ..spec.upload import NOT_UPLOADED
from .reference import DiffusersReference
from .results import ActionResults, ActionRun
from .timing import Clock, clip_shape, header, relative_error, release_memory

MODES = get_args(ActionMode)


class _Case(NamedTuple):
    mode: ActionMode
    recipe: Recipe
    frames: NDArray[np.uint8]
    prompts: list[TokenIds]


def compare(
    plan: GroupPlan, tier: str, fields: dict[str, Any], repeats: int, say: Callable[[str], None]
) -> ActionResults:
    """Time each mode from the input's frames and the prompt to the clip's frames."""
    device, folder = take_device(plan), fetch(plan.card)
    say(f"Loading {plan.card.name}")
    engine = Engine(plan, folder, device)
    warm_up(engine)
    cases = [_case(engine, mode, fields | {"size": tier}) for mode in MODES]
    ours = [_time(partial(_run_ours, engine), case, repeats, device) for case in cases]
    del engine
    release_memory(device)

    say("Loading diffusers")
    reference = DiffusersReference.from_engine_weights(
        plan.card, folder, getattr(torch, plan.dtype), device
    )
    runs: list[ActionRun] = []
    for case, (seconds, latents) in zip(cases, ours, strict=True):
        their_seconds, theirs = _time(partial(_run_theirs, reference, tier), case, repeats, device)
        run: ActionRun = {
            **clip_shape(case.recipe),
            "num_inference_steps": case.recipe.num_inference_steps,
            "mode": case.mode,
            "seconds": seconds,
            "diffusers_seconds": their_seconds,
            "latents_error": relative_error(latents, theirs),
        }
        runs.append(run)
    return {**header("actions", plan, device), "runs": runs}


def _case(engine: Engine, mode: ActionMode, fields: dict[str, Any]) -> _Case:
    random = np.random.default_rng(0)
    request = {"prompt": "Put the pot on the stove.", "input": f"video_{NOT_UPLOADED}", "seed": 1}
    request |= {"action_mode": mode, "domain_name": "umi"} | fields
    # Forward dynamics needs an action for each frame, and the policy mode tells how many there are.
    recipe = resolve(parse_request(request | {"action_mode": "policy"}), engine.card)
    if mode == "forward_dynamics":
        request["action"] = random.uniform(-1, 1, (recipe.num_frames - 1, 10)).tolist()
    recipe = resolve(parse_request(request), engine.card)
    frames = random.integers(
        0, 256, (recipe.input_frames, recipe.height, recipe.width, 3), np.uint8
    )
    return _Case(mode, recipe, frames, engine.text.tokenize(recipe)[0])


def _time(
    run: Callable[[_Case], Tensor], case: _Case, repeats: int, device: torch.device
) -> tuple[float, Tensor]:
    """Return the median seconds and the latents. A run of one step warms up the shapes first."""
    run(case._replace(recipe=case.recipe.model_copy(update={"num_inference_steps": 1})))
    clock, laps = Clock(device), []
    for _ in range(repeats):
        latents = run(case)
        laps.append(clock.lap())
    return statistics.median(laps), latents


def _run_ours(engine: Engine, case: _Case) -> Tensor:
    engine.text.cache.clear()
    chain = Chain(engine, case.recipe)
    chain.begin_chunk({"input": case.frames})
    for _ in range(case.recipe.steps):
        chain.step()
        engine.synchronize()  # A worker's ranks do this after each step too.
    assert chain.generation is not None
    latents = chain.generation.streams["video"].latents
    for name in case.recipe.decoded_streams:
        list(chain.decode(name))
    return latents


def _run_theirs(reference: DiffusersReference, tier: str, case: _Case) -> Tensor:
    latents = reference.act(case.recipe, case.prompts, tier, case.frames)
    reference.decode(latents)
    return latents
