"""Writes the frames that a job read from a file as an image or a clip that any browser shows."""

from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np

from ..spec.recipe import Input
from .inputs import stream_frames
from .png import write_png

_CRF = 20


def write_preview(
    path: Path, file: IO[bytes], source: Input, size: tuple[int, int], fps: float
) -> None:
    """Write `source.frames` frames of the file: as a PNG if that is one, and otherwise as an MP4.

    Each is cut to `size` from its top left corner, as the clip of a job with actions is.
    """
    from .mp4 import Mp4Writer  # FFmpeg is slow to load, and the API needs it for nothing else.

    stream = stream_frames(
        file,
        *source.size,
        source.frames,
        source.keep,
        source.fit,
        fps=source.fps,
        whole=source.whole,
        conversion=source.conversion,
        depth_range=source.depth_range,
    )
    with closing(stream):
        frames = (frame[None, : size[1], : size[0]].clip(0, 255) for frame in stream)
        first = next(frames)
        if source.frames == 1:
            write_png(path, first.astype(np.uint8))
            return
        # Most browsers play only 4:2:0 colour, which needs even sides.
        height, width = (side // 2 * 2 for side in first.shape[1:3])
        with Mp4Writer(path, width, height, fps, _CRF) as writer:
            for frame in chain([first], frames):
                writer.write(frame[:, :height, :width].astype(np.uint8))
