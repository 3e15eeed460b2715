"""The statistics that LeRobot keeps of each feature, gathered in bounded memory."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....episodes.description import Figures

_PERCENTILES = (1, 10, 50, 90, 99)
_MOST_ROWS_KEPT, _MOST_VALUES_KEPT = 20_000, 1_000_000
_SAMPLED_COLUMNS = 128


class Numbers:
    """The statistics of a feature of numbers.

    Percentiles are exact up to 20,000 steps, and beyond that come from a random sample of them.
    """

    def __init__(self) -> None:
        self._summary = Summary()
        self._random = np.random.default_rng(0)
        self._share_kept = 1.0
        self._kept: NDArray[np.float64] | None = None

    def add(self, values: NDArray[np.float64]) -> None:
        """Add some steps, which lie along the first axis."""
        figures = {"min": values.min(0), "max": values.max(0), "count": [len(values)]}
        self._summary.add(figures | {"mean": values.mean(0), "std": values.std(0)})
        kept = self._thinned(values, self._share_kept)
        if self._kept is not None:
            kept = np.concatenate([self._kept, kept])
        while len(kept) > _MOST_ROWS_KEPT or (kept.size > _MOST_VALUES_KEPT and len(kept) > 100):
            kept = self._thinned(kept, 0.5)
            self._share_kept /= 2
        self._kept = kept

    def figures(self) -> Figures:
        assert self._kept is not None
        found = np.percentile(self._kept, _PERCENTILES, axis=0).tolist()
        names = [f"q{percent:02d}" for percent in _PERCENTILES]
        return self._summary.figures() | dict(zip(names, found, strict=True))

    def _thinned(self, values: NDArray[np.float64], share: float) -> NDArray[np.float64]:
        return values[self._random.random(len(values)) < share]


class Summary:
    """Combines the statistics of parts. A percentile is only the mean of theirs."""

    def __init__(self) -> None:
        self._count = 0
        self._figures: dict[str, NDArray[np.float64]] = {}

    def add(self, figures: Figures) -> None:
        part = {name: np.array(figure, np.float64) for name, figure in figures.items()}
        count = int(part.pop("count")[0])
        self._count += count
        share, old = count / self._count, self._figures or part
        new = {name: old[name] + share * (part[name] - old[name]) for name in old}
        between = share * (1 - share) * (part["mean"] - old["mean"]) ** 2
        new["std"] = np.sqrt((1 - share) * old["std"] ** 2 + share * part["std"] ** 2 + between)
        new["min"] = np.minimum(old["min"], part["min"])
        new["max"] = np.maximum(old["max"], part["max"])
        self._figures = new

    def figures(self) -> Figures:
        lists = {name: figure.tolist() for name, figure in self._figures.items()}
        return lists | {"count": [self._count]}


class Levels:
    """A histogram of each colour channel's 256 levels, over a grid of a camera's pixels."""

    def __init__(self, counts: list[list[int]] | None = None) -> None:
        self.counts = np.zeros((3, 256), np.int64) if counts is None else np.array(counts, np.int64)

    def add(self, pixels: NDArray[Any]) -> None:
        step = max(pixels.shape[1] // _SAMPLED_COLUMNS, 1)
        for channel in range(3):
            self.counts[channel] += np.bincount(pixels[::step, ::step, channel].ravel(), None, 256)

    def figures(self, frames: int) -> Figures:
        """Return the statistics from 0 to 1, each shaped `[3, 1, 1]`."""
        counts, values = self.counts, np.arange(256) / 255
        shares = counts / counts.sum(1, keepdims=True)
        mean, cumulative = shares @ values, shares.cumsum(1)
        figures: dict[str, NDArray[Any]] = {
            "min": (counts > 0).argmax(1) / 255,
            "max": 1 - (counts > 0)[:, ::-1].argmax(1) / 255,
            "mean": mean,
            "std": np.sqrt((shares * (values - mean[:, None]) ** 2).sum(1)),
        }
        for percent in _PERCENTILES:
            figures[f"q{percent:02d}"] = (cumulative >= percent / 100).argmax(1) / 255
        lists = {name: figure.reshape(3, 1, 1).tolist() for name, figure in figures.items()}
        return lists | {"count": [frames]}
