"""Measures what each approximation costs in quality and saves in time, against the exact clip."""

import statistics
from collections.abc import Callable, Mapping
from pathlib import Path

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
from ..spec.speedups import Speedups, has_tolerance
from .results import Differences, QualityResults, QualityRun, Rendering
from .timing import Clock, header, psnr, speedup_reports

Frames = NDArray[np.uint8]

_LABEL_HEIGHT, _TILE_WIDTH = 16, 480
_ERROR_GAIN = 8
_EXACT: dict[str, Speedups] = {"none": "none"}


def compare(
    plan: GroupPlan,
    recipes: list[Recipe],
    speedups: Mapping[str, Speedups],
    picture: Path,
    say: Callable[[str], None],
) -> QualityResults:
    """Render each recipe exactly and with each named `speedup`, and save the middle frames.

    The recipes must be sparse, so that they have an `attention_tolerance`.
    """
    device = take_device(plan)
    engine = Engine(plan, fetch(plan.card), device)
    middle_frames = []
    runs: list[QualityRun] = []
    warm_up(engine)
    # The first clip of a size is slower than later ones, so keep it out of the times.
    _render(engine, _with_speedup(recipes[0], "none").model_copy(update={"num_inference_steps": 1}))
    for recipe in recipes:
        say(recipe.prompt[:80])
        # This caches the prompt, so that no speedup's time includes it.
        engine.begin(recipe, {})
        clips = {}
        for name, speedup in {**_EXACT, **speedups}.items():
            clips[name], run = _render(engine, _with_speedup(recipe, speedup))
            runs.append({**run, "speedup": name, **differences(clips[name], clips["none"], device)})
        middle_frames.append({name: clip[len(clip) // 2] for name, clip in clips.items()})
    for warning in dict.fromkeys(warning for run in runs for warning in run["warnings"]):
        say(warning)
    _contact_sheet(middle_frames).save(picture, "PNG")
    return {**header("quality", plan, device), "runs": runs}


def differences(clip: Frames, exact: Frames, device: torch.device) -> Differences:
    """Compare a clip with the exact one, frame by frame."""
    squared_errors, ssims, flickers = [], [], []
    last_error = None
    for pair in zip(clip, exact, strict=True):
        ours, truth = (torch.from_numpy(frame).to(device).movedim(-1, 0).float() for frame in pair)
        error = ours - truth
        squared_errors.append(error.square().mean().item())
        ssims.append(_ssim(ours, truth))
        if last_error is not None:
            flickers.append((error - last_error).abs().mean().item())
        last_error = error
    return {
        "psnr": psnr(statistics.mean(squared_errors)),
        "ssim": statistics.mean(ssims),
        "flicker": statistics.mean(flickers) if flickers else 0.0,
    }


def _ssim(a: Tensor, b: Tensor) -> float:
    """Return the SSIM (Wang et al. 2004) of `[3, height, width]`, with a flat 7x7 window."""
    a, b = a.double(), b.double()
    mean_a, mean_b, aa, bb, ab = (F.avg_pool2d(x, 7, 1) for x in (a, b, a * a, b * b, a * b))
    squares, product = mean_a**2 + mean_b**2, mean_a * mean_b
    c1, c2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
    structure = (2 * (ab - product) + c2) / (aa + bb - squares + c2)
    return float(((2 * product + c1) / (squares + c1) * structure).mean())


def _with_speedup(recipe: Recipe, speedup: Speedups) -> Recipe:
    tolerance = recipe.attention_tolerance if has_tolerance(speedup) else None
    return recipe.model_copy(update={"speedup": speedup, "attention_tolerance": tolerance})


def _render(engine: Engine, recipe: Recipe) -> tuple[Frames, Rendering]:
    clock = Clock(engine.device)
    generation = engine.begin(recipe, {})
    while not generation.done:
        engine.step(generation)
    frames = np.concatenate(list(engine.decode(generation, "video")))
    return frames, {
        "prompt": recipe.prompt,
        "num_inference_steps": recipe.num_inference_steps,
        "attention_tolerance": recipe.attention_tolerance,
        "warnings": generation.warnings,
        **speedup_reports(engine, generation),
        "computed_steps": generation.computed_steps,
        "seconds": clock.lap(),
    }


def _contact_sheet(prompts: list[dict[str, Frames]]) -> Image.Image:
    """Draw a column for each speedup. Each prompt has a row of frames, and one of their errors."""
    rows = []
    for frames in prompts:
        errors = (
            _ERROR_GAIN * abs(frame.astype(int) - frames["none"]) for frame in frames.values()
        )
        rows += [list(frames.values()), [error.clip(0, 255).astype(np.uint8) for error in errors]]
    height, width, _ = rows[0][0].shape
    scale = min(1, _TILE_WIDTH / width)
    width, height = round(width * scale), round(height * scale)
    size = (width + 2) * len(rows[0]), _LABEL_HEIGHT + (height + 2) * len(rows)
    sheet = Image.new("RGB", size, "white")
    for column, label in enumerate(prompts[0]):
        left = column * (width + 2)
        ImageDraw.Draw(sheet).text((left + 2, 2), label, "black")
        for index, row in enumerate(rows):
            tile = Image.fromarray(row[column]).resize((width, height))
            sheet.paste(tile, (left, _LABEL_HEIGHT + index * (height + 2)))
    return sheet
