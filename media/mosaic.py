"""Shows finished clips side by side, a frame at a time."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter
from numpy.typing import NDArray

from ..spec.mosaic import Mosaic
from .mp4 import EXACT_SCALING
from .threads import map_frames

Frames = Generator[NDArray[np.uint8], None, None]

# Each thread of a decoder holds a frame, and there is a decoder for every clip.
_DECODER_THREADS = 2


def side_by_side(clips: Sequence[Path], mosaic: Mosaic) -> Frames:
    """Yield `[1, height, width, 3]` for each frame of clips that `Mp4Writer` wrote."""
    width, height = mosaic.tile
    with ExitStack() as stack:
        readers = [stack.enter_context(closing(_tiles_of(path, mosaic))) for path in clips]
        while True:
            tiles = list(map_frames(_next_of, readers, lambda _: width * height))
            canvas = np.zeros((1, *mosaic.size[::-1], 3), np.uint8)
            for index, tile in enumerate(tiles):
                if tile is None:
                    return
                left, top = mosaic.corner(index)
                canvas[0, top : top + height, left : left + width] = tile
            yield canvas


def _next_of(reader: Frames) -> NDArray[np.uint8] | None:
    return next(reader, None)


def _tiles_of(path: Path, mosaic: Mosaic) -> Frames:
    to_tile = VideoReformatter()
    with av.open(f"file:{path}", format="mp4") as container:
        stream = container.streams.video[0]
        stream.thread_type, stream.thread_count = "AUTO", _DECODER_THREADS
        for frame in container.decode(stream):
            tile = to_tile.reformat(
                frame,
                *mosaic.tile,
                "rgb24",
                src_colorspace=Colorspace.ITU709,
                src_color_range=ColorRange.JPEG if frame.format.is_rgb else ColorRange.MPEG,
                dst_color_range=ColorRange.JPEG,
                interpolation=EXACT_SCALING | Interpolation.FULL_CHR_H_INT,
                threads=1,
            )
            yield np.asarray(tile.to_ndarray(), np.uint8)
