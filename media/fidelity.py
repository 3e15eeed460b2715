"""Measures how far a transfer has drifted from the video that it follows.

Edges are compared by their direction, and motion by where it happens. Each picture is measured
against its own contrast, and what is strong in one need only be faint in the other. So another
colour, light or weather changes little, while a shift, a delay or a missing object changes much.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import cv2
import numpy as np
from numpy.typing import NDArray

from ..spec.fidelity import Fidelity
from .matching import resized
from .threads import map_frames

T = TypeVar("T")
Frame = NDArray[Any]
Plane = NDArray[np.floating[Any]]

_LONGER_SIDE = 256
# A median filter of this width removes grain, rain and snow.
_SPECK = 5
# An edge or a movement counts from this share of the frame's contrast.
_STRONG = 0.35
# These are levels of 255 for each pixel. A frame with less contrast is taken to have this much.
_LEAST_CONTRAST = 2.0
# One object is small, so the worst window of this share of the frame counts as much as the whole.
_WINDOW = 1 / 5
# A window with less of its area in edges or motion is taken to have this much.
_LEAST_COVER = 0.08
# Motion is what has changed over this many frames, which makes a slow movement visible.
_LAG = 2


class _Leniency(NamedTuple):
    """What it takes for an edge or a movement to be found again in the other picture."""

    faintest: float
    """A share of that picture's contrast."""
    reach: int
    """How many pixels away it may be, beyond the width of the blurs."""

    def spread(self, found: Plane) -> Plane:
        window = np.ones((2 * self.reach + 1,) * 2, np.uint8)
        return np.asarray(cv2.dilate(found, window), np.float32)


_FOR_A_SCENE = _Leniency(0.08, 0)
# A control draws even the faintest edge at full strength, and as a line with two flanks.
_FOR_A_CONTROL = _Leniency(0.02, 1)


def thumbnail(frame: Frame) -> Frame:
    """Scale a frame down to the size at which it is compared."""
    height, width, _ = frame.shape
    scale = min(_LONGER_SIDE / max(height, width), 1)
    small = resized(frame, (max(round(width * scale), 1), max(round(height * scale), 1)))
    return small if small.dtype == np.uint8 else small.round().astype(np.uint8)


class _Features(NamedTuple):
    pixels: Plane
    contrast: float
    """The gradient of the frame's strongest edges."""
    edges: Plane
    """The gradient at each pixel, as a share of `contrast`."""
    coherence: Plane
    """How clearly the gradient has one direction: 1 on a line, and near 0 in a tangle."""
    direction: tuple[Plane, Plane]
    """The cosine and sine of twice the gradient's angle, so that light and dark may swap."""


class _Mismatch(NamedTuple):
    """What one picture shows, and how much of that the other lacks, for each pixel."""

    shown: Plane
    lacking: Plane


class _Motion(NamedTuple):
    """How much each pixel has changed, as a share of the change across a strong edge."""

    lasting: Plane
    """The smaller of two successive changes. Rain and flicker seldom hit one pixel twice."""
    fleeting: Plane
    """The larger of the two."""


class _MotionTracker:
    def __init__(self) -> None:
        self._recent = deque[_Features](maxlen=_LAG + 1)
        self._last_change: Plane | None = None

    def add(self, frame: _Features) -> _Motion | None:
        """Return the motion up to this frame, or None for a clip's first few."""
        self._recent.append(frame)
        if len(self._recent) <= _LAG:
            return None
        earlier, change = self._last_change, _change(self._recent[0], frame)
        self._last_change = change
        if earlier is None:
            return None
        return _Motion(np.minimum(earlier, change), np.maximum(earlier, change))


class _Average:
    def __init__(self) -> None:
        self._total, self._count = 0.0, 0

    def add(self, value: float | None) -> None:
        if value is not None:
            self._total += value
            self._count += 1

    def value(self) -> float | None:
        return round(self._total / self._count, 4) if self._count else None


class FidelityMeter:
    """Scores a clip frame by frame, in memory that does not grow with its length.

    A reference that `is_scene` shows all that the clip should, so what the clip adds counts too.
    Any other is a control, which leaves textures for the model to invent.
    """

    def __init__(self, *, is_scene: bool) -> None:
        self._is_scene = is_scene
        self._wanted_motion, self._made_motion = _MotionTracker(), _MotionTracker()
        self._edges, self._motion = _Average(), _Average()
        self._frames = 0
        self._worst: tuple[float, int] | None = None

    def add(self, references: Iterable[Frame], frames: Iterable[Frame]) -> None:
        """Compare the clip's next frames with theirs of the reference."""
        pairs = zip(references, frames, strict=True)
        for wanted, made in map_frames(self._features_of, pairs, lambda pair: pair[1].size // 3):
            self._compare(wanted, made)

    def result(self) -> Fidelity:
        edges, motion = self._edges.value(), self._motion.value()
        score = _combined(edges, motion)
        return Fidelity(
            score=None if score is None else round(score, 4),
            edges=edges,
            motion=motion,
            worst_frame=self._worst[1] if self._worst else None,
        )

    def _features_of(self, pair: tuple[Frame, Frame]) -> tuple[_Features, _Features]:
        reference = thumbnail(pair[0])
        frame = resized(pair[1], (reference.shape[1], reference.shape[0]))
        # A control's thin lines would not survive the removal of specks.
        return (
            _features(reference, remove_specks=self._is_scene),
            _features(frame, remove_specks=self._is_scene),
        )

    def _compare(self, wanted: _Features, made: _Features) -> None:
        edges = self._agreement(_edge_mismatch, wanted, made)
        motion = None
        wanted_motion, made_motion = self._wanted_motion.add(wanted), self._made_motion.add(made)
        if wanted_motion is not None and made_motion is not None:
            motion = self._agreement(_motion_mismatch, wanted_motion, made_motion)
        self._edges.add(edges)
        self._motion.add(motion)
        score = _combined(edges, motion)
        if score is not None and (self._worst is None or score < self._worst[0]):
            self._worst = score, self._frames
        self._frames += 1

    def _agreement(
        self, mismatch: Callable[[T, T, _Leniency], _Mismatch], wanted: T, made: T
    ) -> float | None:
        if self._is_scene:
            mismatches = [
                mismatch(wanted, made, _FOR_A_SCENE),
                mismatch(made, wanted, _FOR_A_SCENE),
            ]
        else:
            mismatches = [mismatch(wanted, made, _FOR_A_CONTROL)]
        shares = [share for share in map(_share_lacking, mismatches) if share is not None]
        return 1 - max(shares) if shares else None


def _combined(edges: float | None, motion: float | None) -> float | None:
    """Return the geometric mean, which is low if either is."""
    if edges is None or motion is None:
        return motion if edges is None else edges
    return float(np.sqrt(edges * motion))


def _features(frame: Frame, *, remove_specks: bool) -> _Features:
    if remove_specks:
        frame = cv2.medianBlur(frame, _SPECK)
    pixels = _blurred(frame.astype(np.float32), 1)
    across = cv2.Sobel(pixels, cv2.CV_32F, 1, 0, scale=1 / 8)
    down = cv2.Sobel(pixels, cv2.CV_32F, 0, 1, scale=1 / 8)
    # This is the structure tensor, which also sees an edge between colours of equal brightness.
    xx, yy, xy = (
        _blurred(_mean_of_channels(first * second), 1.2)
        for first, second in ((across, across), (down, down), (across, down))
    )
    gradient = np.sqrt(xx + yy)
    contrast = max(float(np.percentile(gradient[::2, ::2], 99)), _LEAST_CONTRAST)
    length = np.sqrt((xx - yy) ** 2 + 4 * xy**2) + 1e-6
    return _Features(
        pixels,
        contrast,
        edges=gradient / contrast,
        coherence=length / (xx + yy + 1e-6),
        direction=((xx - yy) / length, 2 * xy / length),
    )


def _edge_mismatch(shown: _Features, other: _Features, leniency: _Leniency) -> _Mismatch:
    strong = _ramp(shown.edges, _STRONG) * _ramp(shown.coherence, 0.8)
    cosine = shown.direction[0] * other.direction[0] + shown.direction[1] * other.direction[1]
    found = _ramp(other.edges, leniency.faintest) * _ramp(cosine, 0.7)
    return _Mismatch(strong, strong * (1 - leniency.spread(found)))


def _change(before: _Features, after: _Features) -> Plane:
    difference = after.pixels - before.pixels
    difference -= np.array(cv2.mean(difference)[:3], np.float32)  # New exposure is no motion.
    size = np.sqrt(_blurred(_mean_of_channels(difference**2), 1.2))
    change: Plane = size / (2 * max(before.contrast, after.contrast))
    return change


def _motion_mismatch(shown: _Motion, other: _Motion, leniency: _Leniency) -> _Mismatch:
    strong = _ramp(shown.lasting, _STRONG)
    return _Mismatch(
        strong, strong * (1 - leniency.spread(_ramp(other.fleeting, leniency.faintest)))
    )


def _share_lacking(mismatch: _Mismatch) -> float | None:
    """Average the share over the whole frame with that in its worst window."""
    side = max(round(max(mismatch.shown.shape) * _WINDOW), 1)
    if mismatch.shown.sum() < side:  # Less than one short line is too little to go by.
        return None
    shown, lacking = (cv2.blur(plane, (side, side)) for plane in mismatch)
    worst = (lacking / np.maximum(shown, _LEAST_COVER)).max()
    return min(float(mismatch.lacking.sum() / mismatch.shown.sum() + worst) / 2, 1)


def _ramp(values: Plane, full: float) -> Plane:
    """Rise from 0 at half of `full` to 1 at `full`."""
    return np.clip(values * np.float32(2 / full) - 1, 0, 1)


def _blurred(plane: NDArray[Any], sigma: float) -> Plane:
    return np.asarray(cv2.GaussianBlur(plane, (0, 0), sigma), np.float32)


def _mean_of_channels(pixels: NDArray[Any]) -> NDArray[Any]:
    return cv2.transform(pixels, np.full((1, 3), 1 / 3, np.float32))
