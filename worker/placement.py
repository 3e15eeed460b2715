"""Turns engine options into a plan for each replica, or a refusal that says what would work.

All of it is arithmetic on shapes, so it is over before any weights are downloaded or loaded.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..engine.checkpoint.adapter_files import describe_adapter
from ..engine.checkpoint.hub import is_on_hub
from ..engine.checkpoint.source import describe
from ..spec.card import ModelCard
from ..spec.errors import CannotServe
from ..spec.layout import Layout, label_of_mix, layouts
from ..spec.memory import GIB, Footprint, gib, outside_torch
from ..spec.options import Device, Dtype, EngineOptions
from ..spec.plan import GroupPlan
from ..spec.presets import PUBLISHED_MODELS
from ..spec.speedups import approximations
from ..spec.teams import outside_torch_in_teams, team_layouts
from .guardrails.policy import with_policy
from .hardware import Gpu, Machine

log = logging.getLogger(__name__)

SMALL_MODEL = "demo"
# Larger models take hours a clip on a CPU, so they run there only when asked to.
_SMALL_WEIGHTS = GIB


@dataclass(frozen=True)
class Placement:
    """The model that a worker serves, and a plan for each of its replicas."""

    card: ModelCard
    replicas: list[GroupPlan]


def place(options: EngineOptions, machine: Machine | None = None) -> Placement:
    """Plan a worker's replicas on this machine, or raise `CannotServe` with what would work."""
    machine = machine or Machine.detect(with_gpus=options.device != "cpu")
    device: Device = options.device or ("cuda" if machine.gpus else "cpu")
    dtype: Dtype = options.dtype or ("bfloat16" if device == "cuda" else "float32")
    site = Site(options, machine, device, dtype)
    if not machine.gpus and options.device == "cuda":
        raise CannotServe(
            f"--device cuda was given, but PyTorch sees no GPU here. {machine.why_no_gpu}. "
            f"{SMALL_MODEL} runs with --device cpu"
        )
    if is_on_hub(options.model):
        site.require_gpu()
        published = PUBLISHED_MODELS.get(options.model)
        # The published shape says nothing of another revision, such as `fp8`, which may be smaller.
        if published and options.revision is None:
            site.check(with_policy(published, options))
    card = describe(options.model, options.revision, options.base_model)
    if Footprint(card, Layout(), dtype).weights > _SMALL_WEIGHTS:
        site.require_gpu()
    card = _as_served(with_policy(card, options), options)
    site.check(card)
    return Placement(card, site.plans(card))


def _as_served(card: ModelCard, options: EngineOptions) -> ModelCard:
    """Add the operator's adapters and defaults to a card."""
    speedup = options.speedup
    if card.architecture.fp8:  # It multiplies in FP8 without being asked.
        speedup = "cache" if "cache" in approximations(speedup) else "none"
    adapters = [
        describe_adapter(name, source, card.architecture)
        for name, source in sorted(options.adapters)
    ]
    return card.model_copy(
        update={
            "served_names": options.served_names,
            "adapters": tuple(adapters),
            "speedup": speedup,
            "negative_prompt": options.negative_prompt,
        }
    )


@dataclass(frozen=True)
class Site:
    """The engine options, checked against this machine."""

    options: EngineOptions
    machine: Machine
    device: Device
    dtype: Dtype

    def require_gpu(self) -> None:
        """Refuse a machine with no GPU, unless the options ask for the CPU."""
        if self.device == "cpu" and self.options.device is None:
            raise CannotServe(
                f"{self.options.model} needs an NVIDIA GPU, and PyTorch sees none here. "
                f"{self.machine.why_no_gpu}. The model {SMALL_MODEL} runs on this machine; "
                "--device cpu insists on this one"
            )

    def check(self, card: ModelCard) -> None:
        """Raise `CannotServe` if the layouts that were asked for cannot run this model here."""
        if self.dtype == "bfloat16" and self.device == "cuda":
            for gpu in self.machine.gpus[: self.options.ranks]:
                if not gpu.has_bfloat16:
                    raise CannotServe(f"The {gpu.name} has no bfloat16; add --dtype float32")
        if problem := self._problem(card, self.options.groups):
            how = " with --elastic" if self.options.elastic else ""
            raise CannotServe(f"Cannot run {card.name}{how}: {problem}. {self._suggestion(card)}")

    def plans(self, card: ModelCard) -> list[GroupPlan]:
        """Return a plan for each replica. Each takes the next GPUs."""
        if self.options.elastic:
            ranks = self.options.replicas
            gpus = tuple(range(ranks)) if self.device == "cuda" else ()
            return [replace(self._plan(card, Layout()), gpus=gpus, elastic_ranks=ranks)] * ranks
        plans, first = [], 0
        for count, layout in self.options.groups:
            plan = self._plan(card, layout)
            for _ in range(count):
                gpus = tuple(range(first, first + layout.gpus))
                first += layout.gpus
                plans.append(replace(plan, gpus=gpus) if self.device == "cuda" else plan)
        return plans

    def _plan(self, card: ModelCard, layout: Layout) -> GroupPlan:
        footprint = self._footprint(card, layout)
        room = self._memory_per_rank(card, layout, self.options.ranks)
        if footprint.weights + footprint.work > room:
            log.warning(
                "%s loads, but its default clip needs about %s beside %s of weights and a rank has "
                "%s, so only smaller ones may fit. %s",
                card.name,
                gib(footprint.work),
                gib(footprint.weights),
                gib(room),
                self._suggestion(card),
            )
        cuda = self.device == "cuda"
        device_name = self.machine.gpus[0].name if cuda else "CPU"
        return GroupPlan(
            card=card,
            layout=layout,
            device=self.device,
            dtype=self.dtype,
            threads=max(1, min(8, self.machine.cores // self.options.ranks)),
            memory_limit=room if cuda and self.options.max_gpu_memory else None,
            resident=footprint.residency(room) if layout.offload else None,
            capacity=footprint.capacity(f"{layout.gpus} x {device_name}", room),
            max_batch=self.options.max_batch,
            init_timeout=self.options.init_timeout,
        )

    def _footprint(self, card: ModelCard, layout: Layout) -> Footprint:
        hopper = self.device == "cuda" and all(gpu.is_hopper for gpu in self.machine.gpus)
        return Footprint(card, layout, self.dtype, hopper)

    def _fullest_gpu(self, ranks: int) -> Gpu:
        return min(self.machine.gpus[:ranks], key=lambda gpu: gpu.free)

    def _memory_per_rank(self, card: ModelCard, layout: Layout, ranks: int) -> int:
        """Return the bytes that a rank of this layout can allocate, on a node with that many
        ranks."""
        if self.device == "cpu":
            memory, context = self.machine.memory // ranks, 0
        else:
            memory, context = self._fullest_gpu(ranks).free, outside_torch(layout)
            if self.options.elastic:
                context = outside_torch_in_teams(ranks, card.architecture)
        if self.options.max_gpu_memory:
            memory = min(memory, int(self.options.max_gpu_memory * GIB))
        return max(0, memory - context)

    def _problem(self, card: ModelCard, groups: Sequence[tuple[int, Layout]]) -> str | None:
        """Return why these counts of replicas and layouts cannot run, or None if they can."""
        for _, layout in groups:
            if misfit := layout.misfit(card.architecture.transformer):
                return misfit
            if layout.cfg > 1 and card.architecture.is_distilled:
                return "it is distilled and has no guidance, so CFG 2 would idle half of the GPUs"
        ranks = sum(count * layout.gpus for count, layout in groups)
        if self.options.elastic and not team_layouts(ranks, card.architecture):
            return "it has no guidance, and its attention heads cannot be split in two"
        if self.device == "cuda" and ranks > len(self.machine.gpus):
            count, layout = groups[0]
            degrees = f"tensor {layout.tensor} x CFG {layout.cfg} x Ulysses {layout.ulysses}"
            if len(groups) > 1:
                asked = f"--mix {label_of_mix(groups)}"
            else:
                asked = f"replicas {count} x {degrees}"
            return f"{asked} = {ranks} GPUs, and this machine shows {len(self.machine.gpus)}"
        pinned = []
        for count, layout in groups:
            footprint = self._footprint(card, layout)
            room = self._memory_per_rank(card, layout, ranks)
            if footprint.weights > room:
                return self._too_heavy(footprint.weights, room, ranks)
            if layout.offload:
                pinned.append((count * layout.gpus, footprint.host(footprint.residency(room))))
        if sum(count * host for count, host in pinned) > self.machine.memory:
            needed = " + ".join(f"{count} x {gib(host)}" for count, host in pinned)
            return (
                f"offload would pin {needed} of host memory, "
                f"and there is {gib(self.machine.memory)}"
            )
        return None

    def _too_heavy(self, weights: int, room: int, ranks: int) -> str:
        gpu = self._fullest_gpu(ranks) if self.device == "cuda" else None
        taken = f", of which other processes hold {gib(gpu.used)}" if gpu and gpu.is_shared else ""
        whole = "all " if self.options.elastic else ""
        return (
            f"each rank would hold {whole}{gib(weights)} of {self.dtype} weights, and has "
            f"{gib(room)} of the {gpu.name if gpu else 'host'}'s memory{taken}"
        )

    def _suggestion(self, card: ModelCard) -> str:
        """Return a sentence that names flags, or else a smaller model, that would work here."""
        if self.options.elastic:
            fixed = replace(self, options=replace(self.options, elastic=False))
            return f"Leave out --elastic. {fixed._suggestion(card)}"
        for candidate in (card, with_policy(PUBLISHED_MODELS["nvidia/Cosmos3-Edge"], self.options)):
            for layout, replicas in self._alternatives(candidate):
                footprint = self._footprint(candidate, layout)
                room = self._memory_per_rank(candidate, layout, replicas * layout.gpus)
                fits = footprint.weights + footprint.work <= room
                if fits and not self._problem(candidate, [(replicas, layout)]):
                    model = "" if candidate is card else f"the model {candidate.name} with "
                    flags = f"{layout.flags} --replicas {replicas}".strip()
                    return f"This would work: {model}{flags}"
            if self.device == "cpu":
                break
        return f"The model {SMALL_MODEL} runs on this machine"

    def _alternatives(self, card: ModelCard) -> Iterator[tuple[Layout, int]]:
        """Yield layouts with their replica counts, those nearest to what was asked first."""
        asked = max(layout.gpus for _, layout in self.options.groups)
        most = len(self.machine.gpus) if self.device == "cuda" else self.options.ranks
        sizes = sorted(range(1, min(most, 64) + 1), key=lambda gpus: abs(gpus - asked))
        for offload in (False, True):
            for gpus in sizes:
                for layout in layouts(gpus, card.architecture.transformer):
                    if not (offload and layout.hsdp > 1):
                        replicas = min(self.options.ranks // asked, most // gpus)
                        yield layout.model_copy(update={"offload": offload}), replicas
