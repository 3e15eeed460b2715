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
    *("queued", "input", "text", "denoise", "paused"),
    *("decode", "encode", "check", "upload", "total"),
)

# The bins run from 0.1 ms to ten years, each 5% above the last.
_LEAST, _RATIO, _BINS = 1e-4, 1.05, 592
_PAIR = np.dtype([("bin", "<u2"), ("count", "<u4")])
SECONDS = _LEAST * _RATIO ** np.arange(_BINS)
"""The middle of each bin."""


def of_job(timings: Mapping[str, float]) -> bytes:
    bins = (
        index * _BINS + min(round(math.log(max(timings[stage] / _LEAST, 1), _RATIO)), _BINS - 1)
        for index, stage in enumerate(STAGES)
        if stage in timings
    )
    return b"".join(struct.pack("<HI", each, 1) for each in bins)


def counts(parts: Iterable[bytes]) -> NDArray[np.float64]:
    """The merged histograms, as an array of `[stages, bins]`."""
    pairs = np.frombuffer(b"".join(parts), _PAIR)
    flat = np.bincount(pairs["bin"], pairs["count"], len(STAGES) * _BINS)
    return flat.astype(np.float64).reshape(-1, _BINS)


def compacted(parts: Iterable[bytes]) -> bytes:
    flat = counts(parts).ravel()
    bins = np.flatnonzero(flat)
    pairs = np.empty(len(bins), _PAIR)
    pairs["bin"], pairs["count"] = bins, flat[bins]
    return pairs.tobytes()


def percentiles(parts: Iterable[bytes]) -> dict[str, Percentiles]:
    found = {}
    for stage, below in zip(STAGES, counts(parts).cumsum(axis=1), strict=True):
        if jobs := below[-1]:
            bins = below.searchsorted([jobs * 0.5, jobs * 0.95, jobs * 0.99])
            p50, p95, p99 = (float(f"{seconds:.4g}") for seconds in SECONDS[bins])
            found[stage] = Percentiles(p50=p50, p95=p95, p99=p99)
    return found
