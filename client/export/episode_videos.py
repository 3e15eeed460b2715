"""Encodes a clip again for LeRobot, whose training reads single frames from all over a video."""

from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import av
import numpy as np
from numpy.typing import NDArray

PIXEL_FORMAT = "yuv420p"
QUANTILES = (1, 10, 50, 90, 99)
# LeRobot's own videos have a keyframe every second frame.
_OPTIONS = {"g": "2", "bf": "0", "crf": "15", "preset": "veryfast"}
_COLOUR_TAGS = ("color_range", "colorspace", "color_primaries", "color_trc")
_SAMPLED_PIXELS = 128


def encode(clip: BinaryIO, target: Path, fps: int) -> NDArray[np.int64]:
    """Write the video. Returns how often each channel has each of its 256 levels, in a sample."""
    levels = np.zeros((3, 256), np.int64)
    with av.open(clip, "r", format="mp4") as source, av.open(str(target), "w", "mp4") as video:
        original = source.streams.video[0].codec_context
        stream = video.add_stream("libx264", rate=fps, options=_OPTIONS)
        stream.width, stream.height, stream.pix_fmt = original.width, original.height, PIXEL_FORMAT
        if original.pix_fmt == PIXEL_FORMAT:  # The pixels pass through, so their meaning must too.
            for tag in _COLOUR_TAGS:
                setattr(stream.codec_context, tag, getattr(original, tag))
        step = max(original.width // _SAMPLED_PIXELS, 1)
        for number, frame in enumerate(source.decode(video=0)):
            pixels = frame.to_ndarray(format="rgb24")
            for channel in range(3):
                levels[channel] += np.bincount(pixels[::step, ::step, channel].ravel(), None, 256)
            if original.pix_fmt != PIXEL_FORMAT:
                frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = number, 1 / Fraction(fps)
            frame.pict_type = av.video.frame.PictureType.NONE
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    return levels


def pixel_statistics(levels: NDArray[np.int64]) -> dict[str, Any]:
    """LeRobot's statistics of a camera, from 0 to 1 and shaped `[3, 1, 1]`."""
    values, shares = np.arange(256) / 255, levels / levels.sum(1, keepdims=True)
    mean, below = shares @ values, shares.cumsum(1)
    figures: Mapping[str, Any] = {
        "min": (levels > 0).argmax(1) / 255,
        "max": 1 - (levels > 0)[:, ::-1].argmax(1) / 255,
        "mean": mean,
        "std": np.sqrt((shares * (values - mean[:, None]) ** 2).sum(1)),
        **{f"q{percent:02d}": (below >= percent / 100).argmax(1) / 255 for percent in QUANTILES},
    }
    return {name: figure.reshape(3, 1, 1).tolist() for name, figure in figures.items()}
