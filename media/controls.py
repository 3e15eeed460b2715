"""Derives an edge or a blur control from a frame, with OpenCV and NVIDIA's presets."""

from collections.abc import Generator, Iterable
from functools import partial
from typing import Any

import cv2
from numpy.typing import NDArray

from .threads import map_frames

# Each frame gets one thread. Split among 16, the bilateral filter does several times the work.
cv2.setNumThreads(1)

_CANNY_THRESHOLDS = {
    "none": (20, 50),
    "very_low": (20, 50),
    "low": (50, 100),
    "medium": (100, 200),
    "high": (200, 300),
    "very_high": (300, 400),
}
# The frame is shrunk by the first factor for the bilateral filter, and by the second afterwards.
_BLUR_FACTORS = {
    "very_low": (4, 4),
    "low": (1, 4),
    "medium": (2, 10),
    "high": (4, 16),
    "very_high": (1, 16),
}
# The filter's diameter and its sigmas of colour and space, for a longest side of 720 pixels.
_BILATERAL = 30, 150, 100


def derive_all(
    hint: str, preset: str, frames: Iterable[NDArray[Any]]
) -> Generator[NDArray[Any], None, None]:
    """Derive the control of each frame, several at a time."""
    return map_frames(partial(derive, hint, preset), frames, lambda frame: frame.size // 3)


def derive(hint: str, preset: str, frame: NDArray[Any]) -> NDArray[Any]:
    """Derive one frame's control. Both are uint8 `[height, width, 3]`."""
    if hint == "edge":
        return cv2.cvtColor(cv2.Canny(frame, *_CANNY_THRESHOLDS[preset]), cv2.COLOR_GRAY2RGB)
    return frame if preset == "none" else _blurred(frame, *_BLUR_FACTORS[preset])


def _blurred(frame: NDArray[Any], first: int, second: int) -> NDArray[Any]:
    height, width, _ = frame.shape

    def resized(pixels: NDArray[Any], factor: int, method: int) -> NDArray[Any]:
        size = max(width // factor, 1), max(height // factor, 1)
        return cv2.resize(pixels, size, interpolation=method)

    small = resized(frame, first, cv2.INTER_AREA)
    diameter, *sigmas = (max(value * (max(small.shape[:2]) / 720), 1) for value in _BILATERAL)
    filtered = cv2.bilateralFilter(small, round(diameter) | 1, sigmas[0], sigmas[1])
    smooth = resized(filtered, 1, cv2.INTER_LINEAR)
    return resized(resized(smooth, second, cv2.INTER_CUBIC), 1, cv2.INTER_CUBIC)
