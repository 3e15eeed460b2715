"""Measures one rank's compute time in each layout, and the bytes that it sends, for the planner.

Rank 0 runs alone on one device, and its collectives are faked. So the times leave out
communication, which the planner estimates from the bytes.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..engine.checkpoint.source import fetch
from ..engine.devices import take_device
from ..engine.engine import Engine
from ..engine.parallel.mesh import ALONE, Axis, Mesh
from ..spec.layout import Layout, layouts
from ..spec.memory import Footprint
from ..spec.plan import GroupPlan
from ..spec.recipe import Recipe
from .results import RankResults, RankRun
from .timing import Clock, decode_latents, enough, header, step_seconds

_STEP_SECONDS = 0.3


class _Decode(NamedTuple):
    seconds: float
    sent: int


@dataclass
class Traffic:
    """The bytes that a rank would have sent, and the reused results of its fake gathers."""

    sent: int = 0
    received: dict[tuple[torch.Size, torch.dtype], Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class FakeAxis(Axis):
    """A mesh axis that only counts the bytes that ring collectives would send.

    Its results hold real values, since a GPU multiplies zeros faster.
    """

    traffic: Traffic = field(default_factory=Traffic)

    def gather(self, x: Tensor) -> Tensor:
        self.traffic.sent += x.nbytes * (self.size - 1)
        received = self.traffic.received
        key = torch.Size((self.size, *x.shape)), x.dtype
        if key not in received:
            received[key] = torch.cat([x] * self.size)
        return received[key]

    def reduce_scatter(self, x: Tensor) -> Tensor:
        self.traffic.sent += x.nbytes * (self.size - 1) // self.size
        return x[: len(x) // self.size]

    def all_to_all(self, x: Tensor) -> Tensor:
        self.traffic.sent += x.nbytes * (self.size - 1) // self.size
        return x.contiguous()


def measure(
    plan: GroupPlan, recipes: list[Recipe], counts: list[int], say: Callable[[str], None]
) -> RankResults:
    """Time every layout for each number of GPUs in `counts`, and one GPU as the baseline."""
    device, folder = take_device(plan), fetch(plan.card)
    runs: list[RankRun] = []
    for gpus in sorted({1, *counts}):
        decodes: dict[str, _Decode] = {}  # A decode's time depends only on the GPU count.
        for layout in layouts(gpus, plan.card.architecture.transformer):
            say(layout.label)
            with _fake_mesh(layout) as (mesh, traffic):
                runs += _time(
                    replace(plan, layout=layout), folder, device, mesh, traffic, recipes, decodes
                )
            gc.collect()
    one_gpu = {run["size"]: run["step_seconds"] for run in runs if run["gpus"] == 1}
    for run in runs:
        run["over_perfect_split"] = run["step_seconds"] * run["gpus"] / one_gpu[run["size"]] - 1
    return {**header("ranks", plan, device), "runs": runs}


@contextmanager
def _fake_mesh(layout: Layout) -> Iterator[tuple[Mesh, Traffic]]:
    traffic = Traffic()

    def axis(size: int) -> Axis:
        return FakeAxis(0, size, None, traffic) if size > 1 else ALONE

    mesh = Mesh(
        axis(layout.tensor), axis(layout.ulysses), axis(layout.cfg), ALONE, axis(layout.gpus)
    )
    if layout.hsdp == 1:
        yield mesh, traffic
        return
    # FSDP2 makes its own collectives, so it gets PyTorch's fake process group.
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=layout.hsdp)
    try:
        yield replace(mesh, shard=FakeAxis(0, layout.hsdp, dist.group.WORLD, traffic)), traffic
    finally:
        dist.destroy_process_group()


def _time(
    plan: GroupPlan,
    folder: Path | None,
    device: torch.device,
    mesh: Mesh,
    traffic: Traffic,
    recipes: list[Recipe],
    decodes: dict[str, _Decode],
) -> Iterator[RankRun]:
    engine, layout = Engine(plan, folder, device, mesh), plan.layout
    layers = plan.card.architecture.transformer.num_hidden_layers
    shard_bytes = layers * Footprint(plan.card, layout, plan.dtype).block // layout.hsdp
    engine.step(engine.begin(recipes[0], {}))  # This compiles the kernels.
    for recipe in recipes:
        size = f"{recipe.width}x{recipe.height}"
        generation = engine.begin(recipe, {})
        clock, laps = Clock(device), list[float]()
        while not generation.done and not enough(laps, _STEP_SECONDS):
            traffic.sent = 0
            engine.step(generation)
            laps.append(clock.lap())
        step_bytes = traffic.sent + shard_bytes * (layout.hsdp - 1)
        if size not in decodes:
            # Two latent frames warm the decoder up.
            decode_latents(engine, generation, generation.streams["video"].latents[:, :2])
            traffic.sent = 0
            clock.lap()
            list(engine.decode(generation, "video"))
            decodes[size] = _Decode(clock.lap(), traffic.sent)
        traffic.received.clear()
        yield {
            "label": layout.label,
            "layout": layout.model_dump(),
            "gpus": layout.gpus,
            "size": size,
            "num_frames": recipe.num_frames,
            "step_seconds": step_seconds(laps),
            "step_bytes": step_bytes,
            "decode_seconds": decodes[size].seconds,
            "decode_bytes": decodes[size].sent,
        }
