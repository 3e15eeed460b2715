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
from .timing import Clock, header, recipes, release_memory

RANK = 16
# The first is what NVIDIA's recipe trains.
_TARGETS = {"attention": ("self_attn.add_", "to_add_out"), "everything": ("",)}
# NVIDIA's policy runs the first three of these in 16 bits, and the others in FP8.
_STEPS_TIMED = 6


class _Variant(NamedTuple):
    name: str
    engine: Engine
    recipe: Recipe


def measure(
    plan: GroupPlan, size: str | None, fields: dict[str, Any], say: Callable[[str], None]
) -> dict[str, Any]:
    """`plan` is for a `random:` model, since no checkpoint holds both forms of its weights."""
    device = take_device(plan)
    with tempfile.TemporaryDirectory() as folder:
        adapters = (random_adapter(name, plan.card.architecture, folder) for name in _TARGETS)
        card = plan.card.model_copy(update={"adapters": tuple(adapters), "speedup": "none"})

        def recipe(name: str, **more: Any) -> Recipe:
            """Each variant has its own prompt, so that none finds it in the text cache."""
            return recipes(card, [size], fields | more | {"prompt": f"A robot, {name}."})[0]

        say("Loading the FP8 checkpoint")
        narrow = Engine(replace(plan, card=card.in_fp8()), None, device)
        warm_up(narrow)
        decode, peak = _decode_seconds_and_peak(narrow, recipe("alone"))
        say("Loading the plain checkpoint")
        wide = Engine(replace(plan, card=card), None, device)
        warm_up(wide)
    cases: list[tuple[str, Engine, dict[str, Any]]] = [
        ("exact", wide, {}),
        *((f"adapter on {name}", wide, {"lora": {"name": name}}) for name in _TARGETS),
        ("speedup fp8", wide, {"speedup": "fp8"}),
        ("FP8 checkpoint", narrow, {}),
        ("FP8 checkpoint, adapter on attention", narrow, {"lora": {"name": "attention"}}),
    ]
    say("Timing steps")
    variants = [_Variant(name, engine, recipe(name, **more)) for name, engine, more in cases]
    clip = variants[0].recipe.model_dump(include={"width", "height", "num_frames"})
    figures = {"rank": RANK, "decode_seconds": decode, "fp8_checkpoint_peak_memory_bytes": peak}
    return header("weights", plan, device) | clip | figures | {"runs": _time(variants, decode)}


def random_adapter(name: str, architecture: Architecture, folder: str | Path) -> Adapter:
    tensors, path = {}, Path(folder, f"{name}.safetensors")
    for layer, (outputs, inputs) in layer_shapes(architecture).items():
        if any(part in layer for part in _TARGETS[name]):
            tensors[f"{layer}.lora_A.weight"] = torch.randn(RANK, inputs) * inputs**-0.5
            tensors[f"{layer}.lora_B.weight"] = torch.randn(outputs, RANK) * 0.02
    save_file(tensors, path)
    return describe_adapter(name, str(path), architecture)


def _decode_seconds_and_peak(engine: Engine, recipe: Recipe) -> tuple[float, int]:
    """The peak covers both kinds of step and the decoder, with the two adapters loaded."""
    release_memory(engine.device)
    generation = engine.begin(recipe, {})
    while generation.step < 4 and not generation.done:
        engine.step(generation)
    clock = Clock(engine.device)
    for _ in engine.decode(generation, "video"):
        pass
    return clock.lap(), peak_memory(engine.device)


def _time(variants: list[_Variant], decode: float) -> list[dict[str, Any]]:
    clock, steps = Clock(variants[0].engine.device), variants[0].recipe.num_inference_steps
    begun = [(variant.engine.begin(variant.recipe, {}), clock.lap()) for variant in variants]
    laps: list[list[float]] = [[] for _ in variants]
    for _ in range(min(_STEPS_TIMED, steps)):
        for variant, (generation, _), own in zip(variants, begun, laps, strict=True):
            variant.engine.step(generation)
            own.append(clock.lap())
    inner_steps = sum(StepPolicy().is_fp8(step, steps) for step in range(steps))
    runs = []
    for variant, (_, begin), own in zip(variants, begun, laps, strict=True):
        outer, inner = statistics.median(own[:3]), statistics.median(own[3:] or own)
        denoise = inner_steps * inner + (steps - inner_steps) * outer
        runs.append(
            {
                "variant": variant.name,
                "begin_seconds": begin,
                "first_step_seconds": own[0],
                "outer_step_seconds": outer,
                "inner_step_seconds": inner,
                "total_seconds": begin + denoise + decode,
            }
        )
    return runs
