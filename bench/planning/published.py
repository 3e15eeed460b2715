"""The planner's estimates beside published times. No estimate is derived from these.

All are of vLLM-Omni: text to video, 189 frames, 35 steps, BF16.
"""

from dataclasses import dataclass

from ...spec.presets import PUBLISHED_MODELS
from ...spec.request import JobRequest
from ...spec.resolve import resolve
from ..serving.layouts import layout_named
from .estimate import Estimate
from .hardware import GPUS

# github.com/NVIDIA/cosmos, inference_benchmarks.md, as it was while it listed 4 and 8 GPUs.
_NVIDIA = {
    ("Nano", "h100", "256p"): {"tp4": 3.45, "tp8": 3.49},
    ("Nano", "h100", "480p"): {"tp4": 19.95, "tp8": 13.46},
    ("Nano", "h100", "720p"): {"tp4": 62.82, "tp8": 37.80},
    ("Nano", "h200", "256p"): {"tp4": 3.25, "tp8": 3.42},
    ("Nano", "h200", "480p"): {"tp4": 19.77, "tp8": 12.97},
    ("Nano", "h200", "720p"): {"tp4": 63.27, "tp8": 37.49},
    ("Nano", "b200", "256p"): {"tp4": 2.43, "tp8": 3.49},
    ("Nano", "b200", "480p"): {"tp4": 12.63, "tp8": 10.09},
    ("Nano", "b200", "720p"): {"tp4": 35.29, "tp8": 22.87},
    ("Super", "h200", "256p"): {"tp8": 5.87},
    ("Super", "h200", "480p"): {"tp8": 35.26},
    ("Super", "h200", "720p"): {"tp4": 212.30, "tp8": 111.94},
    ("Super", "b200", "256p"): {"tp8": 4.76},
    ("Super", "b200", "480p"): {"tp8": 22.09},
    ("Super", "b200", "720p"): {"tp4": 113.31, "tp8": 62.11},
}
# github.com/stewtong/cosmos3-super-serving, BENCHMARKS.md: mean latency, on a full node.
_STUDY = {
    ("Super", "h200", "720p"): {"tp2": 416.5, "tp4": 230.0, "cfg2-ulysses4-hsdp8": 123.3},
    ("Super", "b200", "720p"): {"tp2": 212.4, "tp4": 121.5, "cfg2-ulysses4-hsdp8": 68.5},
}
# vLLM-Omni decodes with diffusers' VAE on one rank, and encodes afterwards. These are that VAE's
# seconds as we measured them on an H100, and those of its encoder from its pull request 4615.
_ONE_RANK_DECODE = {"256p": 0.89, "480p": 4.43, "720p": 9.98}
_ENCODE_SECONDS_A_PIXEL = 1.9 / (1280 * 720)


@dataclass(frozen=True)
class Comparison:
    source: str
    model: str
    gpu: str
    size: str
    layout: str
    published_seconds: float
    estimated_seconds: float
    """For reelq."""
    like_for_like_seconds: float
    """The same denoising, followed by vLLM-Omni's decode and encode."""


def compare() -> list[Comparison]:
    return [
        _comparison(source, *case, label, seconds)
        for source, table in (("NVIDIA", _NVIDIA), ("study", _STUDY))
        for case, times in table.items()
        for label, seconds in times.items()
    ]


def _comparison(
    source: str, model: str, gpu: str, size: str, label: str, published: float
) -> Comparison:
    card, layout = PUBLISHED_MODELS[f"nvidia/Cosmos3-{model}"], layout_named(label)
    assert layout
    recipe = resolve(JobRequest(prompt="A clip", size=size), card)
    estimate = Estimate(card, recipe, layout, GPUS[gpu])
    theirs = _ONE_RANK_DECODE[size] / GPUS[gpu].speed
    theirs += recipe.width * recipe.height * _ENCODE_SECONDS_A_PIXEL
    seconds = published, estimate.latency, estimate.denoise_seconds + theirs
    return Comparison(source, model, gpu, size, label, *seconds)
