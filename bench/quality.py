"""Measures what each approximation costs in quality and saves in time, against the exact clip."""

import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from torch import Tensor

from ..engine.checkpoint.source import fetch
from ..engine.devices import take_device
from ..engine.engine import Engine
from ..engine.warm_up import warm_up
from ..spec.plan import GroupPlan
from ..spec.recipe import Recipe
from ..spec.speedups import COMBINED, Speedup, Speedups, approximations
from .timing import Clock, header

Frames = NDArray[np.uint8]

_LABEL_HEIGHT, _TILE_WIDTH = 16, 480
_GAIN = 8


def compare(
    plan: GroupPlan, recipes: list[Recipe], picture: Path, say: Callable[[str], None]
) -> dict[str, Any]:
    """Render each recipe with each `speedup`, and save the middle frames side by side.

    The recipes must be sparse, so that they have an `attention_tolerance`.
    """
    device = take_device(plan)
    engine, runs, rows = Engine(plan, fetch(plan.card), device), [], []
    warm_up(engine)
    # The first clip of a size is slower than later ones, so keep it out of the times.
    _render(engine, _with(recipes[0], "none").model_copy(update={"num_inference_steps": 1}))
    for recipe in recipes:
        say(recipe.prompt[:80])
        # This caches the prompt, so that no speedup's time includes it.
        for warning in engine.begin(recipe, {}).warnings:
            say(warning)
        clips = {}
        for speedup in (*get_args(Speedup), *COMBINED):
            name = speedup if isinstance(speedup, str) else ",".join(speedup)
            clips[name], run = _render(engine, _with(recipe, speedup))
            runs.append(run | {"speedup": name} | differences(clips[name], clips["none"], device))
        rows.append(_tiles({name: clip[len(clip) // 2] for name, clip in clips.items()}))
    _sheet(rows).save(picture, "PNG")
    return header("quality", plan, device) | {"runs": runs}


def differences(clip: Frames, exact: Frames, device: torch.device) -> dict[str, float | None]:
    """PSNR in dB (None for no difference), SSIM, and flicker.

    Flicker is how much the error changes from frame to frame, in 8-bit levels. A steady error,
    such as a slightly different colour, has no flicker.
    """
    squares, likeness, flicker, before = [], [], [], None
    for pair in zip(clip, exact, strict=True):
        a, b = (torch.from_numpy(frame).to(device).movedim(-1, 0).float() for frame in pair)
        squares.append((a - b).square().mean().item())
        likeness.append(_ssim(a, b))
        if before is not None:
            flicker.append((a - b - before).abs().mean().item())
        before = a - b
    squared = statistics.mean(squares)
    return {
        "psnr": 10 * math.log10(255**2 / squared) if squared else None,
        "ssim": statistics.mean(likeness),
        "flicker": statistics.mean(flicker or [0.0]),
    }


def _ssim(a: Tensor, b: Tensor) -> float:
    """SSIM (Wang et al. 2004) over each colour of `[3, height, width]`, with a flat 7x7 window."""
    a, b = a.double(), b.double()
    mean_a, mean_b, aa, bb, ab = (F.avg_pool2d(x, 7, 1) for x in (a, b, a * a, b * b, a * b))
    squares, product = mean_a**2 + mean_b**2, mean_a * mean_b
    c1, c2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
    structure = (2 * (ab - product) + c2) / (aa + bb - squares + c2)
    return float(((2 * product + c1) / (squares + c1) * structure).mean())


def _with(recipe: Recipe, speedup: Speedups) -> Recipe:
    tolerance = recipe.attention_tolerance if "sparse" in approximations(speedup) else None
    return recipe.model_copy(update={"speedup": speedup, "attention_tolerance": tolerance})


def _render(engine: Engine, recipe: Recipe) -> tuple[Frames, dict[str, Any]]:
    clock = Clock(engine.device)
    generation = engine.begin(recipe, {})
    while not generation.done:
        engine.step(generation)
    frames = np.concatenate(list(engine.decode(generation, "video")))
    run = recipe.model_dump(include={"prompt", "num_inference_steps", "attention_tolerance"})
    run["sparse_attention"] = generation.sparse and generation.sparse.tally.report(None)
    return frames, run | {"computed_steps": generation.computed_steps, "seconds": clock.lap()}


def _tiles(frames: dict[str, Frames]) -> dict[str, Frames]:
    exact = frames.pop("none")
    errors = {
        f"{name}: error x{_GAIN}": (_GAIN * abs(frame.astype(int) - exact)).clip(0, 255)
        for name, frame in frames.items()
    }
    return {"exact": exact} | frames | {name: x.astype(np.uint8) for name, x in errors.items()}


def _sheet(rows: list[dict[str, Frames]]) -> Image.Image:
    height, width, _ = rows[0]["exact"].shape
    scale = min(1, _TILE_WIDTH / width)
    width, height = round(width * scale), round(height * scale)
    size = (width + 2) * len(rows[0]), _LABEL_HEIGHT + (height + 2) * len(rows)
    sheet = Image.new("RGB", size, "white")
    for column, label in enumerate(rows[0]):
        left = column * (width + 2)
        ImageDraw.Draw(sheet).text((left + 2, 2), label, "black")
        for index, row in enumerate(rows):
            tile = Image.fromarray(row[label]).resize((width, height))
            sheet.paste(tile, (left, _LABEL_HEIGHT + index * (height + 2)))
    return sheet
