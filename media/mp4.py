"""Writes H.264 MP4s, a few frames at a time, while the rest are still being decoded."""

import contextlib
import os
from fractions import Fraction
from pathlib import Path
from types import TracebackType
from typing import Self

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter
from numpy.typing import NDArray

# x264's output depends on its thread count, so that is fixed and not taken from the machine.
_THREADS = 16
_BT709 = {"colorspace": "bt709", "color_primaries": "bt709", "color_trc": "bt709"}
# Without these flags swscale rounds differently on each CPU, and darkens the picture.
_EXACT = Interpolation.AREA | Interpolation.ACCURATE_RND | Interpolation.BITEXACT


def frame_rate(fps: float) -> Fraction:
    """The rate that a file carries: exact for 29.97 and for 30000/1001 alike."""
    return Fraction(fps).limit_denominator(10_000)


class Mp4Writer:
    """The same frames give the same bytes, however they are chunked and on any core count.

    The file is complete once the `with` block ends, and removed if the block raises.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        width: int,
        height: int,
        fps: float,
        crf: float = 18,
        lossless: bool = False,
    ) -> None:
        self._path = Path(path)
        self._shape = (height, width, 3)
        self._lossless = lossless
        self._count = 0
        self._to_yuv = VideoReformatter()
        self._container = av.open(
            f"file:{self._path}",
            "w",
            format="mp4",
            container_options={"movflags": "+faststart", "fflags": "+bitexact"},
        )
        options = _BT709 | {"preset": "veryfast", "x264-params": "cpu-independent=1"}
        if lossless:
            options |= {"qp": "0", "preset": "ultrafast", "colorspace": "rgb", "color_range": "pc"}
        else:
            options |= {"crf": str(crf), "color_range": "tv"}
        stream = self._container.add_stream(
            "libx264rgb" if lossless else "libx264", frame_rate(fps), options
        )
        assert isinstance(stream, av.VideoStream)
        stream.width, stream.height = width, height
        stream.pix_fmt = "rgb24" if lossless else "yuv420p"
        stream.thread_type, stream.thread_count = "FRAME", _THREADS
        self._stream = stream

    def write(self, frames: NDArray[np.uint8]) -> None:
        """Appends RGB frames, [n, height, width, 3]. The array may be reused afterwards."""
        if frames.dtype != np.uint8 or frames.shape[1:] != self._shape:
            raise ValueError(
                f"expected uint8 frames of shape {self._shape}, "
                f"got {frames.dtype} of shape {frames.shape[1:]}"
            )
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            if not self._lossless:
                frame = self._to_yuv.reformat(
                    frame,
                    format="yuv420p",
                    dst_colorspace=Colorspace.ITU709,
                    src_color_range=ColorRange.JPEG,
                    dst_color_range=ColorRange.MPEG,
                    interpolation=_EXACT,
                )
            frame.pts = self._count
            self._count += 1
            self._container.mux(self._stream.encode(frame))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is not None:
            return self._discard()
        try:
            self._container.mux(self._stream.encode(None))
            self._container.close()
        except BaseException:
            self._discard()
            raise

    def _discard(self) -> None:
        with contextlib.suppress(av.FFmpegError, OSError):
            self._container.close()
        self._path.unlink(missing_ok=True)
