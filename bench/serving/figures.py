"""Derives latency, throughput and cost from a run's recorded attempts."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from .record import Run, ServeRecord, Workload


@dataclass(frozen=True)
class Figures:
    """One run's results. Only valid clips count for latency, so quick failures cannot lower it."""

    label: str
    model: str | None
    device: str | None
    size: str
    num_frames: int
    replicas: int
    layout: str | None
    concurrency: int
    rerun: bool
    attempts: int
    valid: int
    failures: dict[str, int]
    window_seconds: float
    video_seconds: float
    mean_latency_seconds: float | None
    p50_latency_seconds: float | None
    p95_latency_seconds: float | None
    video_seconds_per_node_hour: float
    cost_per_video_second: float | None
    peak_memory_mb: float | None
    drift: float | None = None
    """For a rerun, the relative change in throughput since the first run of its layout."""

    @property
    def name(self) -> str:
        parts = [self.label]
        if self.concurrency > 1:
            parts.append(f"concurrency {self.concurrency}")
        if self.rerun:
            parts.append("rerun")
        return ", ".join(parts)


def derive(record: ServeRecord, node_price: float | None = None) -> list[Figures]:
    """Return the figures of each run. `node_price` is what the node costs for an hour."""
    found = []
    first_throughputs: dict[tuple[str, int], float] = {}
    for run in record.runs:
        figures = _figures(run, record.workload, node_price)
        throughput = figures.video_seconds_per_node_hour
        before = first_throughputs.setdefault((run.label, run.concurrency), throughput)
        drift = throughput / before - 1 if run.rerun and before else None
        found.append(replace(figures, drift=drift))
    return found


def _figures(run: Run, work: Workload, node_price: float | None) -> Figures:
    attempts = run.attempts
    valid = [attempt for attempt in attempts if attempt.verdict == "valid"]
    failures = [attempt.verdict for attempt in attempts if attempt.verdict != "valid"]
    latencies = [attempt.finished - attempt.sent for attempt in valid]
    peaks = [attempt.peak_memory_mb for attempt in attempts if attempt.peak_memory_mb]
    start = min(attempt.sent for attempt in attempts)
    window = max(attempt.finished for attempt in attempts) - start
    video_seconds = len(valid) * work.num_frames / work.fps
    throughput = video_seconds / window * 3600 if window > 0 else 0.0
    cost = node_price / throughput if node_price is not None and throughput else None
    device = run.environment.device or None
    if device is None and run.environment.gpus:
        device = run.environment.gpus[0].name
    return Figures(
        label=run.label,
        model=run.environment.model,
        device=device,
        size=f"{work.width}x{work.height}",
        num_frames=work.num_frames,
        replicas=run.replicas,
        layout=run.layout,
        concurrency=run.concurrency,
        rerun=run.rerun,
        attempts=len(attempts),
        valid=len(valid),
        failures=dict(Counter(failures)),
        window_seconds=window,
        video_seconds=video_seconds,
        mean_latency_seconds=float(np.mean(latencies)) if latencies else None,
        p50_latency_seconds=float(np.percentile(latencies, 50)) if latencies else None,
        p95_latency_seconds=float(np.percentile(latencies, 95)) if latencies else None,
        video_seconds_per_node_hour=throughput,
        cost_per_video_second=cost,
        peak_memory_mb=max(peaks, default=None),
    )
