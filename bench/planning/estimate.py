"""Estimates how long one request takes in a layout.

A rank is assumed to compute at the FLOP/s that `reelq bench ranks` measured for Nano on an H100,
in the same layout and at a similar number of tokens. Communication time is added to that, as if
the two never overlapped.
"""

import json
import math
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...spec.card import ModelCard
from ...spec.cost import (
    ENCODER_SHARE,
    codec_flops,
    decode_flops,
    flops,
    job_decode_flops,
    pass_flops,
    passes_a_step,
    step_flops,
)
from ...spec.layout import Layout
from ...spec.memory import Footprint, outside_torch
from ...spec.presets import DEFAULT_MODEL, PUBLISHED_MODELS
from ...spec.recipe import Recipe
from ...spec.sizes import frame_size
from ..results import RankResults
from .hardware import COLLECTIVE_SECONDS, LINK_EFFICIENCY, GpuSpec

DATA = Path(__file__).parents[1] / "data"

_NANO = PUBLISHED_MODELS[DEFAULT_MODEL].architecture
_BFLOAT16_BYTES = 2
# On an H100, `speedup: fp8` saves this share of the linear layers' time, from 256p to 720p.
_FP8_SAVES = 0.4
# Without a CUDA graph, launching a block's kernels takes this long, which limits a causal pass.
_LAUNCH_SECONDS_A_BLOCK = 0.0008
# These fit the times of random:sim-transfer on an H100. Short passes reach this share of the usual
# rate, and the GPU waits this long for the first frames to be read and the last to be written.
_SHORT_PASS_RATE, _CAUSAL_WAIT_SECONDS = 0.82, 0.5
# For 189 frames of 720p, x264 takes 1 s, and checking and delivering the file take half as long.
_ENCODE_SECONDS_PER_PIXEL = 1.0 / (189 * 1280 * 720)
_DELIVER_SECONDS_PER_PIXEL = _ENCODE_SECONDS_PER_PIXEL / 2


class _Rates(NamedTuple):
    """What one rank achieved on an H100, for a clip of this many tokens."""

    tokens: int
    step_flops: float
    """The FLOP/s of a step."""
    decode_flops: float
    """The FLOP/s of a decode."""
    decode_bytes_per_flop: float
    """The bytes that it sent for each FLOP of a decode."""


@dataclass(frozen=True)
class LatencyEstimate:
    """The estimated times of one request in one layout."""

    card: ModelCard
    recipe: Recipe
    layout: Layout
    gpu: GpuSpec

    @property
    def latency(self) -> float:
        """Seconds from request to downloaded file. Decoding and MP4 encoding overlap."""
        pixels = self.recipe.cameras * math.prod(self.recipe.shape)
        frames_out = max(self.decode_seconds, pixels * _ENCODE_SECONDS_PER_PIXEL)
        on_the_gpus = self._control_seconds + self.denoise_seconds + frames_out
        around = (
            _CAUSAL_WAIT_SECONDS if self.recipe.is_causal else pixels * _DELIVER_SECONDS_PER_PIXEL
        )
        return on_the_gpus + around

    @property
    def denoise_seconds(self) -> float:
        layout, layers = self.layout, self.card.architecture.transformer.num_hidden_layers
        collectives = 0
        if layout.tensor > 1:
            collectives += 4 * layers
        if layout.ulysses > 1:
            collectives += 2 * layers
        sending = (
            self.activation_bytes / self._link + self._passes * collectives * COLLECTIVE_SECONDS
        )
        # Weights are prefetched, so they delay a step only if fetching is slower than computing.
        step = max(self._compute_seconds, self._passes * self._weight_fetch_seconds) + sending
        return self.recipe.steps * step * self._share_left({"cache", "guidance_cache"})

    @property
    def decode_seconds(self) -> float:
        work = job_decode_flops(self.card.architecture, self.recipe) / self.layout.gpus
        rates = self._rates
        computing = work / (rates.decode_flops * self.gpu.speed)
        return computing + work * rates.decode_bytes_per_flop / self._link

    @property
    def activation_bytes(self) -> float:
        """The bytes that one rank sends in one step, for tensor and Ulysses parallelism."""
        config = self.card.architecture.transformer
        tensor, ulysses = self.layout.tensor, self.layout.ulysses
        keys = max(config.num_key_value_heads // tensor, ulysses)
        heads = 2 * (config.num_attention_heads // tensor + keys)
        row = 4 * config.hidden_size * (1 - 1 / tensor)
        row += heads * config.head_dim * (1 - 1 / ulysses)
        rows = self._tokens_of_a_step / ulysses
        return config.num_hidden_layers * rows * row * _BFLOAT16_BYTES

    @property
    def _compute_seconds(self) -> float:
        model, recipe = self.card.architecture, self.recipe
        if self.layout.cfg == 2:  # The negative branch is another rank's.
            recipe = recipe.model_copy(update={"guidance_scale": 1})
        work = step_flops(model, recipe) - self._fp8_saving
        work *= self._share_left({"fp8", "fp8_attention"})
        work /= self.layout.tensor * self.layout.ulysses
        arithmetic = work / (self._rates.step_flops * self.gpu.speed)
        if recipe.is_causal:
            arithmetic /= _SHORT_PASS_RATE
        least = self._tower_bytes / self.gpu.memory_bandwidth
        if recipe.is_causal and (self.layout.gpus > 1 or not self.gpu.hopper):
            least = max(least, model.transformer.num_hidden_layers * _LAUNCH_SECONDS_A_BLOCK)
        return max(arithmetic, self._passes * least)

    @property
    def _passes(self) -> float:
        return passes_a_step(self.card.architecture, self.recipe)

    @property
    def _fp8_saving(self) -> float:
        """The work whose time an FP8 checkpoint saves in one step, as a mean over all steps."""
        model, steps = self.card.architecture, self.recipe.num_inference_steps
        if not (model.fp8 and self.gpu.fp8):
            return 0
        share = sum(1 for step in range(steps) if model.fp8.is_fp8(step, steps)) / steps
        weights = model.transformer.num_hidden_layers * model.transformer.block_parameters()
        return _FP8_SAVES * share * 2 * weights * self._tokens_of_a_step

    @property
    def _control_seconds(self) -> float:
        """The time to encode the controls, which every rank does whole."""
        alone = replace(self, layout=Layout())
        return self.recipe.controls_a_camera * ENCODER_SHARE * alone.decode_seconds

    def _share_left(self, kinds: set[str]) -> float:
        """Return the share of the steps' time that approximations of these kinds leave."""
        model, usable = self.card.architecture, self.recipe.speedups & kinds
        if model.fp8 or not self.gpu.fp8:
            usable.discard("fp8")
        if not self.gpu.hopper:
            usable.discard("fp8_attention")
        if self.layout.cfg == 2 or not self.recipe.guided:
            usable.discard("guidance_cache")
        codecs = codec_flops(model, self.recipe)
        approximate, exact = (
            flops(self.recipe.model_copy(update={"speedup": tuple(names)}), self.card) - codecs
            for names in (usable, set())
        )
        return approximate / exact

    @property
    def _tokens_of_a_step(self) -> int:
        """The tokens of all the passes that one rank takes part in."""
        if self.recipe.is_causal:
            return round(self.recipe.cameras * self._passes * self._tokens)
        transfer = self.recipe.transfer
        tokens = self._branches * (1 + self.recipe.controls_a_camera) * self._tokens
        if transfer and transfer.guidance != 1:
            tokens += self._tokens
        return self.recipe.cameras * tokens

    @property
    def _weight_fetch_seconds(self) -> float:
        if not self.layout.offload:
            return self._tower_bytes * (1 - 1 / self.layout.hsdp) / self._link
        footprint = Footprint(self.card, self.layout, "bfloat16")
        resident = footprint.residency(self.gpu.memory - outside_torch(self.layout)).generation
        return (self._tower_bytes - resident * footprint.block) / self.gpu.host_link

    @property
    def _tower_bytes(self) -> int:
        layers = self.card.architecture.transformer.num_hidden_layers
        return layers * Footprint(self.card, self.layout, "bfloat16").block

    @property
    def _branches(self) -> int:
        """The number of guidance branches that one rank computes."""
        return 2 // self.layout.cfg if self.recipe.guided else 1

    @property
    def _shape(self) -> tuple[int, int, int]:
        return self.recipe.chunk_shape

    @property
    def _tokens(self) -> int:
        return self.card.architecture.video_tokens(*self._shape)

    @property
    def _link(self) -> float:
        return self.gpu.link * LINK_EFFICIENCY

    @property
    def _rates(self) -> _Rates:
        """The rates of the most similar measured layout, interpolated to this number of tokens."""
        measured = _measured_rates()
        nearest = min(measured, key=lambda other: _layout_distance(self.layout, other))
        runs = sorted(measured[nearest])
        log_tokens = np.log([run.tokens for run in runs])

        def interpolate(values: list[float]) -> float:
            return float(np.interp(math.log(self._tokens), log_tokens, values))

        return _Rates(
            self._tokens,
            interpolate([run.step_flops for run in runs]),
            interpolate([run.decode_flops for run in runs]),
            interpolate([run.decode_bytes_per_flop for run in runs]),
        )


def _layout_distance(a: Layout, b: Layout) -> float:
    """Return how different two layouts are. Doubling any degree counts the same."""
    pairs = (a.gpus, b.gpus), (a.tensor, b.tensor), (a.cfg, b.cfg), (a.hsdp, b.hsdp)
    return sum(abs(math.log(one / other)) for one, other in pairs)


@cache
def _measured_rates() -> dict[Layout, list[_Rates]]:
    results: RankResults = json.loads((DATA / "ranks-nano-h100.json").read_text())
    measured: dict[Layout, list[_Rates]] = {}
    for run in results["runs"]:
        shape = *frame_size(run["size"]), run["num_frames"]
        tokens = _NANO.video_tokens(*shape)
        decode_work = decode_flops(_NANO, *shape) / run["gpus"]
        rates = _Rates(
            tokens,
            step_flops=2 * pass_flops(_NANO, tokens) / run["gpus"] / run["step_seconds"],
            decode_flops=decode_work / run["decode_seconds"],
            decode_bytes_per_flop=run["decode_bytes"] / decode_work,
        )
        measured.setdefault(Layout(**run["layout"]), []).append(rates)
    return measured
