"""Compares the planner's estimates with published times. The planner was not fitted to them.

All of the times are vLLM-Omni's, for text to video with 189 frames and 35 steps in BF16.
"""

from dataclasses import dataclass

from ...spec.layout import layout_named
from ...spec.presets import PUBLISHED_MODELS
from ...spec.request import JobRequest
from ...spec.resolve import resolve
from .estimate import LatencyEstimate
from .hardware import GPUS

# From inference_benchmarks.md of github.com/NVIDIA/cosmos, in a version that listed 4 and 8 GPUs.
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
    ("Nano", "rtx-pro-6000", "256p"): {"tp4": 5.06, "tp8": 3.78},
    ("Nano", "rtx-pro-6000", "480p"): {"tp4": 35.93, "tp8": 23.76},
    ("Nano", "rtx-pro-6000", "720p"): {"tp4": 114.30, "tp8": 68.66},
    ("Super", "h200", "256p"): {"tp8": 5.87},
    ("Super", "h200", "480p"): {"tp8": 35.26},
    ("Super", "h200", "720p"): {"tp4": 212.30, "tp8": 111.94},
    ("Super", "b200", "256p"): {"tp8": 4.76},
    ("Super", "b200", "480p"): {"tp8": 22.09},
    ("Super", "b200", "720p"): {"tp4": 113.31, "tp8": 62.11},
}
# From BENCHMARKS.md of github.com/stewtong/cosmos3-super-serving: mean latency on a full node.
_STUDY = {
    ("Super", "h200", "720p"): {"tp2": 416.5, "tp4": 230.0, "cfg2-ulysses4-hsdp8": 123.3},
    ("Super", "b200", "720p"): {"tp2": 212.4, "tp4": 121.5, "cfg2-ulysses4-hsdp8": 68.5},
}
# vLLM-Omni decodes with diffusers' VAE on one rank, and encodes afterwards. We measured these
# decode times on an H100. The encoding time is from vLLM-Omni's pull request 4615.
_ONE_RANK_DECODE = {"256p": 0.89, "480p": 4.43, "720p": 9.98}
_ENCODE_SECONDS_PER_PIXEL = 1.9 / (1280 * 720)


@dataclass(frozen=True)
class Prediction:
    source: str
    model: str
    gpu: str
    size: str
    layout: str
    published_seconds: float
    estimated_seconds: float
    """The planner's estimate for reelq."""
    like_for_like_seconds: float
    """The estimated denoising time, plus the time that vLLM-Omni takes to decode and encode."""


def compare() -> list[Prediction]:
    """Return every published time beside the planner's estimate."""
    comparisons = []
    for source, table in (("NVIDIA", _NVIDIA), ("study", _STUDY)):
        for (model, gpu, size), times in table.items():
            for label, seconds in times.items():
                comparisons.append(_comparison(source, model, gpu, size, label, seconds))
    return comparisons


def _comparison(
    source: str, model: str, gpu: str, size: str, label: str, published: float
) -> Prediction:
    card, layout = PUBLISHED_MODELS[f"nvidia/Cosmos3-{model}"], layout_named(label)
    assert layout
    recipe = resolve(JobRequest(prompt="A clip", size=size), card)
    estimate = LatencyEstimate(card, recipe, layout, GPUS[gpu])
    decode_and_encode = _ONE_RANK_DECODE[size] / GPUS[gpu].speed
    decode_and_encode += recipe.width * recipe.height * _ENCODE_SECONDS_PER_PIXEL
    like_for_like = estimate.denoise_seconds + decode_and_encode
    return Prediction(source, model, gpu, size, label, published, estimate.latency, like_for_like)
