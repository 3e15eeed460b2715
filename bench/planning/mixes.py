"""Ranks mixed and elastic nodes beside the uniform layouts, for a rate of interactive jobs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

from ...spec.layout import Layout, label_of_mix, layout_named
from ...spec.memory import GIB
from ...spec.teams import outside_torch_in_teams, teams_of
from .planner import LayoutChoice, Planner, SourcedValue, best_first
from .simulation import Outcome, Times, simulate

# A simulation's time grows with the node's replicas, so a larger node gets fewer jobs.
JOBS_TIMES_GPUS = 16_000
_WIDE_COUNTS = 1, 2, 3, 4, 8, 16


class ReplicaGroup(NamedTuple):
    """The replicas of a node that have the same layout."""

    replicas: int
    choice: LayoutChoice


Node = Sequence[ReplicaGroup]
"""A node's replicas, the widest first."""


def rank_with_mixes(
    planner: Planner, uniform: Sequence[LayoutChoice], jobs_an_hour: float, jobs: int | None = None
) -> list[LayoutChoice]:
    """Simulate the planner's `uniform` layouts, their mixes and an elastic node, and rank them.

    The planner's latency limit then holds for the p95 of the interactive jobs.
    """
    nodes: list[Node] = [[ReplicaGroup(choice.replicas, choice)] for choice in uniform]
    nodes += _mixes(uniform, planner.gpus)
    jobs = jobs or JOBS_TIMES_GPUS // max(planner.gpus, 8)
    choices = [_simulated(planner, node, jobs_an_hour, jobs) for node in nodes]
    if elastic := _elastic(planner, uniform, jobs_an_hour, jobs):
        choices.append(elastic)
    return best_first(choices)


def _mixes(uniform: Sequence[LayoutChoice], gpus: int) -> Iterator[Node]:
    """Yield nodes with a few wide replicas and as many narrow ones as fit.

    Each width has its quickest layout.
    """
    slowest_first = sorted(uniform, key=lambda choice: -choice.latency_seconds.value)
    quickest = {choice.gpus_per_replica: choice for choice in slowest_first}
    for narrow, wide in combinations(sorted(quickest), 2):
        for count in _WIDE_COUNTS:
            rest = (gpus - count * wide) // narrow
            if rest > 0:
                yield [ReplicaGroup(count, quickest[wide]), ReplicaGroup(rest, quickest[narrow])]


def _simulated(planner: Planner, node: Node, jobs_an_hour: float, jobs: int) -> LayoutChoice:
    replicas: list[Times] = []
    for group in node:
        replicas += [times_of(planner, group.choice)] * group.replicas
    choice = _with_outcome(planner, node[0].choice, simulate(replicas, jobs_an_hour, jobs))
    if len(node) == 1:
        return choice
    label = label_of_mix((group.replicas, _layout(group.choice)) for group in node)
    memories = [group.choice.memory_gib for group in node]
    return replace(
        choice,
        replicas=len(replicas),
        layout=label,
        memory_gib=max(memories, key=lambda memory: memory.value),
        launch=planner.launch("--mix", label),
    )


def _elastic(
    planner: Planner, uniform: Sequence[LayoutChoice], jobs_an_hour: float, jobs: int
) -> LayoutChoice | None:
    """Simulate an elastic node, or return None if one GPU has no room for a whole job."""
    by_layout, model = {choice.layout: choice for choice in uniform}, planner.card.architecture
    teams = [team for team in teams_of(planner.gpus, model) if team.layout.label in by_layout]
    single = by_layout.get(Layout().label)
    if not (teams and single):
        return None
    needed = single.memory_gib.value * GIB + outside_torch_in_teams(planner.gpus, model)
    if needed > planner.gpu.memory:
        return None
    team_times = {team.ranks: times_of(planner, by_layout[team.layout.label]) for team in teams}
    node = [times_of(planner, single)] * planner.gpus
    outcome = simulate(node, jobs_an_hour, jobs, teams=team_times)
    return replace(
        _with_outcome(planner, by_layout[teams[-1].layout.label], outcome),
        replicas=planner.gpus,
        layout="elastic",
        memory_gib=single.memory_gib,
        launch=planner.launch("--replicas", str(planner.gpus), "--elastic"),
    )


def _with_outcome(planner: Planner, choice: LayoutChoice, outcome: Outcome) -> LayoutChoice:
    video_seconds = outcome.clips_an_hour * planner.recipe.num_frames / planner.recipe.fps
    throughput = SourcedValue(video_seconds, "simulated")
    p95 = outcome.p95_seconds
    keeps_up = p95 < math.inf
    return replace(
        choice,
        video_seconds_per_node_hour=throughput,
        cost_per_video_second=planner.cost_at(throughput),
        interactive_p95_seconds=SourcedValue(p95, "simulated") if keeps_up else None,
        meets_latency=keeps_up and p95 <= planner.max_latency,
    )


def times_of(planner: Planner, choice: LayoutChoice) -> Times:
    """Return the estimate's stages, stretched to the layout's latency if that was measured."""
    estimate, steps = planner.estimate(_layout(choice)), planner.recipe.num_inference_steps
    latency = choice.latency_seconds.value
    denoise, decode = (
        seconds * latency / estimate.latency
        for seconds in (estimate.denoise_seconds, estimate.decode_seconds)
    )
    finish = latency - denoise - decode
    return Times(choice.gpus_per_replica, steps, denoise / steps, decode, finish)


def _layout(choice: LayoutChoice) -> Layout:
    layout = layout_named(choice.layout)
    assert layout is not None
    return layout
