"""Measures what an adapter costs, and how an FP8 checkpoint compares with `speedup: fp8`.

The variants take their steps in turn, so that a GPU which slows as it warms treats them alike.
"""

import statistics
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file

from ..engine.checkpoint.adapter_files import describe_adapter, layer_shapes
from ..engine.devices import peak_memory, take_device
from ..engine.engine import Engine
from ..engine.warm_up import warm_up
from ..spec.architecture import Architecture, StepPolicy
from ..spec.card import Adapter
from ..spec.plan import GroupPlan
from ..spec.recipe import Recipe
from .results import WeightsResults, WeightsRun
from .timing import Clock, clip_shape, header, recipes, release_memory

RANK = 16
# These are parts of the names of each adapter's layers. NVIDIA's recipe trains the first set.
_TARGETS = {"attention": ("self_attn.add_", "to_add_out"), "everything": ("",)}
# NVIDIA's policy runs the first three of these in 16 bits, and the others in FP8.
_STEPS_TIMED = 6


class _Variant(NamedTuple):
    name: str
    engine: Engine
    recipe: Recipe


def measure(
    plan: GroupPlan, size: str | None, fields: dict[str, Any], say: Callable[[str], None]
) -> WeightsResults:
    """Time each variant. `plan` is for a `random:` model, as no checkpoint has both forms."""
    device = take_device(plan)
    with tempfile.TemporaryDirectory() as folder:
        adapters = (random_adapter(name, plan.card.architecture, folder) for name in _TARGETS)
        card = plan.card.model_copy(update={"adapters": tuple(adapters), "speedup": "none"})

        def recipe(name: str, **more: Any) -> Recipe:
            """Give each variant its own prompt, so that none finds it in the text cache."""
            return recipes(card, [size], fields | more | {"prompt": f"A robot, {name}."})[0]

        say("Loading the FP8 checkpoint")
        fp8 = Engine(replace(plan, card=card.in_fp8()), None, device)
        warm_up(fp8)
        decode, peak = _decode_seconds_and_peak(fp8, recipe("alone"))
        say("Loading the plain checkpoint")
        plain = Engine(replace(plan, card=card), None, device)
        warm_up(plain)

    def variant(name: str, engine: Engine, **more: Any) -> _Variant:
        return _Variant(name, engine, recipe(name, **more))

    say("Timing steps")
    variants = [
        variant("exact", plain),
        variant("adapter on attention", plain, lora={"name": "attention"}),
        variant("adapter on everything", plain, lora={"name": "everything"}),
        variant("speedup fp8", plain, speedup="fp8"),
        variant("FP8 checkpoint", fp8),
        variant("FP8 checkpoint, adapter on attention", fp8, lora={"name": "attention"}),
    ]
    return {
        **header("weights", plan, device),
        **clip_shape(variants[0].recipe),
        "rank": RANK,
        "decode_seconds": decode,
        "fp8_checkpoint_peak_memory_bytes": peak,
        "runs": _time(variants, decode),
    }


def random_adapter(name: str, architecture: Architecture, folder: str | Path) -> Adapter:
    """Write an adapter with random weights for the layers that `name` stands for."""
    tensors, path = {}, Path(folder, f"{name}.safetensors")
    for layer, (outputs, inputs) in layer_shapes(architecture).items():
        if any(part in layer for part in _TARGETS[name]):
            tensors[f"{layer}.lora_A.weight"] = torch.randn(RANK, inputs) * inputs**-0.5
            tensors[f"{layer}.lora_B.weight"] = torch.randn(outputs, RANK) * 0.02
    save_file(tensors, path)
    return describe_adapter(name, str(path), architecture)


def _decode_seconds_and_peak(engine: Engine, recipe: Recipe) -> tuple[float, int]:
    """Return the decode's seconds, and the peak memory of both kinds of step and the decode.

    The two adapters are loaded meanwhile.
    """
    release_memory(engine.device)
    generation = engine.begin(recipe, {})
    while generation.step < 4 and not generation.done:
        engine.step(generation)
    clock = Clock(engine.device)
    for _ in engine.decode(generation, "video"):
        pass
    return clock.lap(), peak_memory(engine.device)


def _time(variants: list[_Variant], decode: float) -> list[WeightsRun]:
    clock, steps = Clock(variants[0].engine.device), variants[0].recipe.num_inference_steps
    begun = [(variant.engine.begin(variant.recipe, {}), clock.lap()) for variant in variants]
    laps: list[list[float]] = [[] for _ in variants]
    for _ in range(min(_STEPS_TIMED, steps)):
        for variant, (generation, _), own_laps in zip(variants, begun, laps, strict=True):
            variant.engine.step(generation)
            own_laps.append(clock.lap())
    inner_steps = sum(1 for step in range(steps) if StepPolicy().is_fp8(step, steps))
    runs: list[WeightsRun] = []
    for variant, (_, begin), own_laps in zip(variants, begun, laps, strict=True):
        outer, inner = statistics.median(own_laps[:3]), statistics.median(own_laps[3:] or own_laps)
        denoise = inner_steps * inner + (steps - inner_steps) * outer
        runs.append(
            {
                "variant": variant.name,
                "begin_seconds": begin,
                "first_step_seconds": own_laps[0],
                "outer_step_seconds": outer,
                "inner_step_seconds": inner,
                "total_seconds": begin + denoise + decode,
            }
        )
    return runs
