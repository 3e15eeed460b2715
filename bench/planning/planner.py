"""Lists the ways to divide a node's GPUs into replicas, with the best one first."""

import math
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from ...spec.card import ModelCard
from ...spec.errors import CannotServe, InvalidRequest
from ...spec.jsontext import brief
from ...spec.layout import Layout, layouts
from ...spec.memory import GIB, Footprint, gib, outside_torch
from ...spec.presets import PUBLISHED_MODELS, RANDOM_MODELS
from ...spec.recipe import Recipe
from ..serving.figures import Figures, derive
from ..serving.record import ServeRecord, Workload, read
from .estimate import DATA, LatencyEstimate
from .hardware import GpuSpec

_MODELS = PUBLISHED_MODELS | RANDOM_MODELS
# These request fields change what a clip costs. The planner assumes that they have these values.
_PLAIN = {"speedup": "none", "generate_sound": False, "guidance_interval": None, "input": None}


@dataclass(frozen=True)
class SourcedValue:
    """A number, and how the planner came by it."""

    value: float
    source: Literal["measured", "estimated", "simulated"] = "estimated"


@dataclass(frozen=True)
class LayoutChoice:
    """One way to divide the node, and what it would achieve."""

    replicas: int
    layout: str
    """A label, the value of `--mix`, or `elastic`. The next two fields are of the widest layout."""
    gpus_per_replica: int
    latency_seconds: SourcedValue
    video_seconds_per_node_hour: SourcedValue
    """The throughput when each replica gets one request at a time, as in `reelq bench serve`."""
    cost_per_video_second: SourcedValue | None
    memory_gib: SourcedValue
    """The peak GPU memory that PyTorch reserves, without the CUDA context and NCCL's buffers."""
    meets_latency: bool
    launch: str
    interactive_p95_seconds: SourcedValue | None = None
    """None without a rate of interactive jobs, or if the node cannot keep up with it."""


@dataclass(frozen=True)
class Bill:
    """The estimated time and cost of a number of clips."""

    clips: int
    node_hours: float
    gpu_hours: float
    cost: float | None


def best_first(choices: Sequence[LayoutChoice]) -> list[LayoutChoice]:
    """Sort those that meet the latency first, by throughput, and the rest by latency."""

    def order(choice: LayoutChoice) -> tuple[bool, float]:
        if choice.meets_latency:
            return False, -choice.video_seconds_per_node_hour.value
        p95 = choice.interactive_p95_seconds
        return p95 is None, (p95 or choice.latency_seconds).value

    return sorted(choices, key=order)


def card_named(model: str, *, guardrails: bool) -> ModelCard:
    """Return the card of a published model or a folder. A random model gets no guardrails."""
    if Path(model).is_dir():
        from ...engine.checkpoint.source import describe

        card = describe(model, None)
        return card.model_copy(update={"guardrails": card.guardrails and guardrails})
    for name, card in _MODELS.items():
        if name.lower() in (model.lower(), f"nvidia/cosmos3-{model.lower()}"):
            return card.model_copy(update={"guardrails": guardrails and name in PUBLISHED_MODELS})
    raise InvalidRequest(
        f"--model: the shape of {brief(model)} is not known without a download; name its folder, "
        f"or the model that it was tuned from: {', '.join(PUBLISHED_MODELS)}"
    )


@dataclass(frozen=True)
class Planner:
    """Ranks the layouts of one node for one clip."""

    card: ModelCard
    recipe: Recipe
    gpu: GpuSpec
    gpus: int
    max_latency: float = math.inf
    node_price: float | None = None

    def rank(self, records: Sequence[ServeRecord] = ()) -> list[LayoutChoice]:
        """Rank the layouts in which all replicas are alike, using any measurements of them."""
        shipped = [read(path) for path in sorted(DATA.glob("serve-*.json"))]
        runs = [run for record in (*shipped, *records) for run in self.matching_runs(record)]
        return best_first([self._choice(layout, runs) for layout in self._fitting()])

    def estimate(self, layout: Layout) -> LatencyEstimate:
        return LatencyEstimate(self._sized_card, self.recipe, layout, self.gpu)

    def cost_at(self, throughput: SourcedValue) -> SourcedValue | None:
        """Return the cost of a second of video, or None if the node has no price."""
        price = self.node_price
        return None if price is None else replace(throughput, value=price / throughput.value)

    def bill_for(self, clips: int, choice: LayoutChoice) -> Bill:
        """Return what that many clips take in a layout. A replica cannot share its last clip."""
        clip_seconds = self.recipe.num_frames / self.recipe.fps
        rounds = math.ceil(clips / choice.replicas)
        hours = rounds * choice.replicas * clip_seconds / choice.video_seconds_per_node_hour.value
        cost = None if self.node_price is None else hours * self.node_price
        return Bill(clips, node_hours=hours, gpu_hours=hours * self.gpus, cost=cost)

    def launch(self, *flags: str) -> str:
        """Return the command that serves the model with these flags."""
        words = ["reelq", "serve", self.card.name, *flags]
        if self.card.name in PUBLISHED_MODELS and not self.card.guardrails:
            words.append("--no-guardrails")
        return shlex.join(words)

    def matching_runs(self, record: ServeRecord) -> list[Figures]:
        """Return the record's runs of reelq that have the planned model, GPU and clip."""
        if not self._is_planned_clip(record.workload):
            return []
        matching = []
        for figures, run in zip(derive(record), record.runs, strict=True):
            usable = figures.valid and figures.layout and figures.concurrency == 1
            same_gpu = re.search(rf"\b{self.gpu.name}\b", figures.device or "")
            same_model = self._is_planned(figures.model) and run.environment.dtype == "bfloat16"
            if usable and same_gpu and same_model:
                matching.append(figures)
        return matching

    def _is_planned_clip(self, workload: Workload) -> bool:
        if self.recipe.transfer or self.recipe.speedups:
            return False
        for name in ("width", "height", "num_frames", "fps", "num_inference_steps"):
            if getattr(workload, name) != getattr(self.recipe, name):
                return False
        if any(workload.fields.get(name, value) != value for name, value in _PLAIN.items()):
            return False
        guidance = workload.fields.get("guidance_scale", self.card.defaults.guidance_scale)
        return bool(guidance > 1) == self.recipe.guided

    def _is_planned(self, model: str | None) -> bool:
        """Return whether a model is the planned one, or has its shape and so its speed."""
        if model == self.card.name:
            return True
        known = _MODELS.get(model or "")
        return known is not None and known.architecture == self.card.architecture

    def _fitting(self) -> list[Layout]:
        resident = list(self._layouts())
        offloaded = [
            layout.model_copy(update={"offload": True}) for layout in resident if layout.hsdp == 1
        ]
        for candidates in (resident, offloaded):  # Offload is offered only if nothing else fits.
            fitting = [layout for layout in candidates if self._needed(layout) <= self.gpu.memory]
            if fitting:
                return fitting
        least = min(self._needed(layout) for layout in resident + offloaded)
        raise CannotServe(
            f"No layout of {self.card.name} fits {self.gpus} x {self.gpu.name}: the leanest needs "
            f"{gib(least)} of each. Plan for a smaller clip"
        )

    def _layouts(self) -> Iterator[Layout]:
        for gpus in range(1, self.gpus + 1):
            for layout in layouts(gpus, self.card.architecture.transformer):
                if layout.cfg == 1 or not self.card.architecture.is_distilled:
                    yield layout

    @property
    def _sized_card(self) -> ModelCard:
        """The card with the planned clip as its default, since `Footprint` sizes that clip."""
        recipe = self.recipe
        # A control takes as much memory as the video does.
        frames = recipe.chunk_shape[2] * (1 + len(recipe.controls))
        clip = {"size": f"{recipe.width}x{recipe.height}", "num_frames": frames}
        return self.card.model_copy(update={"defaults": self.card.defaults.model_copy(update=clip)})

    def _memory(self, layout: Layout) -> int:
        footprint = Footprint(
            self._sized_card, layout, "bfloat16", self.gpu.hopper, self.recipe.cameras
        )
        return footprint.weights + footprint.work

    def _needed(self, layout: Layout) -> int:
        return self._memory(layout) + outside_torch(layout)

    def _choice(self, layout: Layout, runs: list[Figures]) -> LayoutChoice:
        replicas = self.gpus // layout.gpus
        clip_seconds = self.recipe.num_frames / self.recipe.fps
        latency = SourcedValue(self.estimate(layout).latency)
        throughput = SourcedValue(replicas * clip_seconds * 3600 / latency.value)
        memory = SourcedValue(self._memory(layout) / GIB)
        # The latest run of this layout wins, preferring one with the same number of replicas.
        same_layout = [run for run in runs if run.layout == layout.label]
        same_replicas = [run for run in same_layout if run.replicas == replicas]
        if same_layout:
            run = same_replicas[-1] if same_replicas else same_layout[-1]
            latency = SourcedValue(run.mean_latency_seconds or 0, "measured")
            throughput = SourcedValue(run.video_seconds_per_node_hour * replicas / run.replicas)
            if run.replicas == replicas:
                throughput = replace(throughput, source="measured")
            if run.peak_memory_mb and not self.card.guardrails:  # Benchmarks run without them.
                memory = SourcedValue(run.peak_memory_mb / 1024, "measured")
        count = ["--replicas", str(replicas)] if replicas > 1 else []
        return LayoutChoice(
            replicas=replicas,
            layout=layout.label,
            gpus_per_replica=layout.gpus,
            latency_seconds=latency,
            video_seconds_per_node_hour=throughput,
            cost_per_video_second=self.cost_at(throughput),
            memory_gib=memory,
            meets_latency=latency.value <= self.max_latency,
            launch=self.launch(*count, *layout.flags.split()),
        )
