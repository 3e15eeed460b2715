"""Sets the same rows of two batches side by side: their time, cost, scores and pixel error."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from ..spec.batch import Batch, BatchRow, RowFilter
from ..spec.errors import InvalidRequest
from ..spec.job import Job
from .frames import clip_of, pictures
from .review import Review
from .session import Session

_WORST_SHOWN = 5
_RENDERED = ("succeeded", "flagged", "deleted")


@dataclass
class Means:
    """One measure of the pairs in which both clips have it."""

    a: float = 0
    b: float = 0
    pairs: int = 0
    lower: int = 0
    """The pairs in which the second clip has the lower value."""
    higher: int = 0

    def add(self, a: float, b: float) -> None:
        self.pairs += 1
        self.a += (a - self.a) / self.pairs
        self.b += (b - self.b) / self.pairs
        if b < a:
            self.lower += 1
        elif b > a:
            self.higher += 1


@dataclass(frozen=True)
class UnequalPair:
    id: str
    output_index: int
    job_ids: tuple[str, str]
    psnr: float


@dataclass(frozen=True)
class PixelError:
    """How far apart the clips are, in the pairs that share their seed, size and length."""

    pairs: int
    identical: int
    psnr: float | None
    """In dB, from the mean squared error of all those pairs. None if all are identical."""
    worst: list[UnequalPair]


@dataclass(frozen=True)
class Comparison:
    """How the second batch differs from the first, in the rows that have a clip in both."""

    a: str
    b: str
    pairs: int
    differences: dict[str, int]
    """The request fields that differ, and `model`, each with the number of pairs."""
    seconds: Means
    """The time that a clip took, without waiting."""
    gpu_seconds: Means
    flagged: Means
    """The share of blank and frozen clips."""
    scores: dict[str, Means]
    """By name. A pair counts only if both clips were asked the same question by the same model."""
    pixels: PixelError | None


class Comparer:
    """One comparison. It holds only sums, so that memory does not grow with the rows."""

    def __init__(self, session: Session, a: Batch, b: Batch, with_pixels: bool) -> None:
        self._session, self._a, self._b, self._with_pixels = session, a, b, with_pixels
        self._differences = Counter[str]()
        self._seconds, self._gpu_seconds, self._flagged = Means(), Means(), Means()
        self._scores = defaultdict[str, Means](Means)
        self._measured = self._identical = 0
        self._squared_errors = 0.0
        self._worst: list[UnequalPair] = []

    def run(self, limit: int | None, on_progress: Callable[[int], None]) -> Comparison:
        a, b = self._a.name, self._b.name
        rows = Review(self._session, a).rows(RowFilter())
        found = ((row, self._counterpart(row)) for row in rows if row.status in _RENDERED)
        pairs = 0
        for row, other in islice(((row, other) for row, other in found if other), limit):
            self._add(row, other)
            pairs += 1
            on_progress(pairs)
        if not pairs:
            raise InvalidRequest(
                f"No row has a clip in both {a} and {b}. Rows are paired by their id and "
                "output_index, so submit the same file to both, and wait for some clips"
            )
        return Comparison(
            a=a,
            b=b,
            pairs=pairs,
            differences=dict(self._differences.most_common()),
            seconds=self._seconds,
            gpu_seconds=self._gpu_seconds,
            flagged=self._flagged,
            scores=dict(sorted(self._scores.items())),
            pixels=self._pixel_error(),
        )

    def _counterpart(self, row: BatchRow) -> BatchRow | None:
        for other in Review(self._session, self._b.name).rows(RowFilter(id=row.id)):
            if other.output_index == row.output_index and other.status in _RENDERED:
                return other
        return None

    def _add(self, row: BatchRow, other: BatchRow) -> None:
        for name in row.scores.keys() & other.scores.keys():
            ours, theirs = row.scores[name], other.scores[name]
            if (ours.question, ours.model) == (theirs.question, theirs.model):
                self._scores[name].add(ours.score, theirs.score)
        if (self._a.model, self._a.revision) != (self._b.model, self._b.revision):
            self._differences["model"] += 1
        a, b = row.job, other.job
        if a is None or b is None:  # Only the scores outlive a job.
            return
        fields = sorted((a.request.keys() | b.request.keys()) - {"metadata"})
        self._differences.update(key for key in fields if a.request.get(key) != b.request.get(key))
        self._seconds.add(_seconds_of(a), _seconds_of(b))
        self._gpu_seconds.add(a.gpu_seconds, b.gpu_seconds)
        self._flagged.add(*(1 if one.status == "flagged" else 0 for one in (row, other)))
        if self._with_pixels and _are_aligned(a, b):
            self._add_pixels(row, a, b)

    def _add_pixels(self, row: BatchRow, a: Job, b: Job) -> None:
        error = _mean_squared_error(self._session, a, b)
        self._measured += 1
        self._squared_errors += error
        if error == 0:
            self._identical += 1
            return
        self._worst.append(UnequalPair(row.id, row.output_index, (a.id, b.id), _psnr(error)))
        self._worst = sorted(self._worst, key=lambda pair: pair.psnr)[:_WORST_SHOWN]

    def _pixel_error(self) -> PixelError | None:
        if not self._with_pixels:
            return None
        psnr = _psnr(self._squared_errors / self._measured) if self._squared_errors else None
        return PixelError(self._measured, self._identical, psnr, self._worst)


def _seconds_of(job: Job) -> float:
    timings = job.timings
    return (timings.total or 0) - (timings.queued or 0) - (timings.paused or 0)


def _are_aligned(a: Job, b: Job) -> bool:
    """Whether the clips' pixels can be compared. Another seed gives another clip altogether."""
    if a.output is None or b.output is None or a.request["seed"] != b.request["seed"]:
        return False
    shape = {"width", "height", "num_frames"}
    return a.output.model_dump(include=shape) == b.output.model_dump(include=shape)


def _mean_squared_error(session: Session, a: Job, b: Job) -> float:
    from PIL import ImageChops, ImageStat

    assert a.output and b.output
    if a.output.sha256 == b.output.sha256:
        return 0
    squares, values = 0.0, 0
    with clip_of(session, a) as first, clip_of(session, b) as second:
        for ours, theirs in zip(pictures(first), pictures(second), strict=True):
            difference = ImageStat.Stat(ImageChops.difference(ours, theirs))
            squares += sum(difference.sum2)
            values += sum(difference.count)
    return squares / values


def _psnr(mean_squared_error: float) -> float:
    return 10 * math.log10(255**2 / mean_squared_error)
