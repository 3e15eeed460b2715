"""Simulates eight H100s with interactive jobs beside a bulk backlog, and draws images/mix.svg."""

from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt

from reelq.bench.planning.hardware import GPUS
from reelq.bench.planning.mixes import rank_with_mixes
from reelq.bench.planning.planner import Planner, card_named
from reelq.spec.request import JobRequest
from reelq.spec.resolve import resolve

RATES, JOBS = (6, 30), 10_000
NAMED = {"single": "8x1", "cfg2-ulysses4-hsdp8": "1x8"}
ALSO_SHOWN = {"cfg2": "4xcfg2", "cfg2-ulysses2": "2xcfg2-ulysses2"}
WIDEST_TEAM = "cfg2-ulysses4"


def points(planner: Planner, rate: float) -> dict[str, tuple[float, float]]:
    """The p95 and throughput of uniform layouts, then the best mix's and an elastic node's.

    The best mix is the one that `reelq plan` ranks first, for a target of half of 8x1's latency.
    """
    uniform = [
        choice for choice in planner.rank() if choice.layout in {*NAMED, *ALSO_SHOWN, WIDEST_TEAM}
    ]
    planner = replace(
        planner, max_latency=max(choice.latency_seconds.value for choice in uniform) / 2
    )
    found = {
        choice.layout: (
            choice.interactive_p95_seconds.value,
            choice.video_seconds_per_node_hour.value,
        )
        for choice in rank_with_mixes(planner, uniform, rate, JOBS)
        if choice.interactive_p95_seconds
    }
    best = next(name for name in found if "," in name)
    shown = NAMED | ALSO_SHOWN | {best: best, "elastic": "elastic"}
    return {name: found[key] for key, name in shown.items()}


def main() -> None:
    card = card_named("nano", guardrails=False)
    planner = Planner(card, resolve(JobRequest(prompt="A clip"), card), GPUS["h100"], 8)
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "reelq", "font.size": 10})
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.8), sharey=True, layout="constrained")
    colours = ["#333a48"] * len(NAMED) + ["#9aa0ad"] * len(ALSO_SHOWN) + ["#2f5fe0", "#12805c"]
    for panel, rate in zip(panels, RATES, strict=True):
        for (name, point), colour in zip(points(planner, rate).items(), colours, strict=True):
            print(f"{rate} an hour, {name}: p95 {point[0]:.1f} s, {point[1]:,.0f} video-seconds")
            panel.plot(*point, "o", color=colour, markersize=7)
            panel.annotate(name, point, (0, -15), textcoords="offset points", ha="center", c=colour)
        panel.set_title(f"{rate} interactive jobs an hour", loc="left", size=10)
        panel.set(xlabel="Interactive p95, seconds", xlim=(0, 200), ylim=(1090, 1270))
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
    panels[0].set_ylabel("Video-seconds per node-hour")
    figure.suptitle("Simulation, not a measurement: Nano at 720p on eight H100s, with a backlog")
    figure.savefig(Path(__file__).parents[1] / "images/mix.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
