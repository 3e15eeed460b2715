"""Plots throughput against latency, with one point for each run. The top left is best."""

from collections import defaultdict
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from .figures import Figures


def draw(runs: list[Figures], path: Path) -> None:
    """Write the chart as SVG. A run without a valid clip has no latency, and is left out."""
    lines = defaultdict[str, list[Figures]](list)
    subjects = {_subject(run) for run in runs}
    for run in runs:
        if run.valid:
            name = run.label if len(subjects) == 1 else f"{run.label}: {_subject(run)}"
            lines[name].append(run)
    # These settings keep labels as plain text, and make the file's bytes reproducible.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "reelq", "text.parse_math": False}):
        figure = Figure(figsize=(7.2, 4.4), layout="constrained")
        axes = figure.add_subplot()
        for number, (name, line) in enumerate(lines.items()):
            colour = f"C{number}"
            firsts = [run for run in line if not run.rerun]
            axes.plot(*_points(firsts), "o-", color=colour, label=_printable(name), markersize=7)
            reruns = _points([run for run in line if run.rerun])
            axes.plot(*reruns, "o", color=colour, markersize=12, fillstyle="none")
            for run, x, y in zip(firsts, *_points(firsts), strict=True):
                if run.concurrency > 1:
                    note = f"{run.concurrency} at once"
                    axes.annotate(note, (x, y), (6, -12), textcoords="offset points", size=8)
        axes.update_datalim([(0, 0)])
        axes.margins(0.12)
        axes.set(xlabel="Mean latency, seconds", ylabel="Valid video-seconds per node-hour")
        axes.set(xlim=(0, None), ylim=(0, None))
        axes.set_title(subjects.pop() if len(subjects) == 1 else "", loc="left", size=11)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        if lines:
            rings = "A ring is a rerun" if any(run.rerun for run in runs) else None
            axes.legend(loc="lower right", frameon=False, title=rings, alignment="left")
        figure.savefig(path, format="svg", metadata={"Date": None, "Creator": None})


def _points(runs: list[Figures]) -> tuple[list[float], list[float]]:
    latencies = [run.mean_latency_seconds or 0 for run in runs]
    return latencies, [run.video_seconds_per_node_hour for run in runs]


def _subject(run: Figures) -> str:
    """Name what a run measured: its model, device and clip."""
    parts = run.model, run.device, run.size, f"{run.num_frames} frames"
    return _printable(", ".join(filter(None, parts)))


def _printable(text: str) -> str:
    return "".join(filter(str.isprintable, text))
