"""Latency histograms for each stage, packed so that concatenating two of them merges them.

The bytes are pairs of a bin and a count. They are stored, so the constants here never change, and a
new stage goes last.
"""

import math
import struct
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from ...spec.admin import Percentiles

STAGES = (
    "queued",
    "input",
    "text",
    "denoise",
    "paused",
    "decode",
    "encode",
    "check",
    "upload",
    "total",
)

# The bins run from 0.1 ms to ten years, each 5% above the last.
_LEAST, _RATIO, _BINS = 1e-4, 1.05, 592
_PAIR = np.dtype([("bin", "<u2"), ("count", "<u4")])
SECONDS = _LEAST * _RATIO ** np.arange(_BINS)
"""The middle of each bin."""


def of_job(timings: Mapping[str, float]) -> bytes:
    """Return the packed histograms that count one job with these seconds for each stage."""
    pairs = []
    for index, stage in enumerate(STAGES):
        if stage in timings:
            pairs.append(struct.pack("<HI", index * _BINS + _bin_of(timings[stage]), 1))
    return b"".join(pairs)


def _bin_of(seconds: float) -> int:
    nearest = round(math.log(max(seconds / _LEAST, 1), _RATIO))
    return min(nearest, _BINS - 1)


def counts(parts: Iterable[bytes]) -> NDArray[np.float64]:
    """Return the merged histograms, as an array of `[stages, bins]`."""
    pairs = np.frombuffer(b"".join(parts), _PAIR)
    flat = np.bincount(pairs["bin"], pairs["count"], len(STAGES) * _BINS)
    return flat.astype(np.float64).reshape(-1, _BINS)


def compacted(parts: Iterable[bytes]) -> bytes:
    """Merge packed histograms into bytes that name each bin only once."""
    flat = counts(parts).ravel()
    bins = np.flatnonzero(flat)
    pairs = np.empty(len(bins), _PAIR)
    pairs["bin"], pairs["count"] = bins, flat[bins]
    return pairs.tobytes()


def percentiles(parts: Iterable[bytes]) -> dict[str, Percentiles]:
    """Return the percentiles of each stage that any job has been through."""
    found = {}
    for stage, cumulative in zip(STAGES, counts(parts).cumsum(axis=1), strict=True):
        if jobs := cumulative[-1]:
            bins = cumulative.searchsorted([jobs * 0.5, jobs * 0.95, jobs * 0.99])
            p50, p95, p99 = (float(f"{seconds:.4g}") for seconds in SECONDS[bins])
            found[stage] = Percentiles(p50=p50, p95=p95, p99=p99)
    return found
