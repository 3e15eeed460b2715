"""Brings a generated frame back onto its input: to that size, and with the pixels that it keeps."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

Frame = NDArray[Any]

# Each frame gets one thread, since `map_frames` works on several at once.
cv2.setNumThreads(1)

# The soft border is this share of the frame's longer side, which is 8 pixels at 480p.
_BORDER = 0.01


def resized(frame: Frame, size: tuple[int, int]) -> Frame:
    """Stretch a frame to a width and a height."""
    height, width = frame.shape[:2]
    if (width, height) == size:
        return frame
    shrinks = size[0] <= width and size[1] <= height
    return cv2.resize(frame, size, interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_CUBIC)


def with_kept_pixels(frame: Frame, source: Frame, mask: Frame, screened: Frame | None) -> Frame:
    """Put the source's pixels back where the mask is white, and fade them out around that.

    Pixels that the guardrails have changed are not zero in `screened`, and stay as they are.
    """
    border = max(_BORDER * max(frame.shape[:2]), 2)
    distance = cv2.distanceTransform(255 - mask[..., 0], cv2.DIST_L2, cv2.DIST_MASK_3)
    share = np.clip(1 - distance / border, 0, 1).astype(np.float32)
    if screened is not None:
        # A pixelated face has some pixels that happen to be unchanged.
        around = np.ones((2 * round(border) + 1,) * 2, np.uint8)
        share[cv2.dilate(screened, around) > 0] = 0
    return cv2.blendLinear(source, frame, share, 1 - share)
