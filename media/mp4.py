"""Writes H.264 MP4s, a few frames at a time, while the rest are still being decoded."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from types import TracebackType
from typing import Self

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter
from numpy.typing import NDArray

# x264's output depends on its thread count, so that is fixed and not taken from the machine.
_THREADS = 16
_AAC_BITS_A_SPEAKER = 96_000
_BT709 = {"colorspace": "bt709", "color_primaries": "bt709", "color_trc": "bt709"}
EXACT_SCALING = Interpolation.AREA | Interpolation.ACCURATE_RND | Interpolation.BITEXACT
"""Without these flags swscale rounds differently on each CPU, and darkens the picture."""


@dataclass(frozen=True)
class Sound:
    samples: NDArray[np.float32]
    """`[speakers, samples]`, from -1 to 1. The first sample plays with the first frame."""
    rate: int


def frame_rate(fps: float) -> Fraction:
    """Return the rate as a fraction, which is exact both for 29.97 and for 30000/1001."""
    return Fraction(fps).limit_denominator(10_000)


class Mp4Writer:
    """Writes a clip. The same frames give the same bytes, in any chunks and on any core count.

    The file is complete once the `with` block ends, and removed if the block raises. `on_packet`
    gets each packet of the video, with the bytes that the file will hold.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        width: int,
        height: int,
        fps: float,
        crf: float = 18,
        lossless: bool = False,
        sound: Sound | None = None,
        on_packet: Callable[["av.Packet[av.VideoStream]"], None] = lambda _: None,
    ) -> None:
        self._path = Path(path)
        self._shape = (height, width, 3)
        self._lossless = lossless
        # Halving the colours' resolution needs even sides.
        self._yuv = "yuv444p" if width % 2 or height % 2 else "yuv420p"
        self._on_packet = on_packet
        self._count = 0
        self._to_yuv = VideoReformatter()
        self._container = av.open(
            f"file:{self._path}",
            "w",
            format="mp4",
            container_options={"movflags": "+faststart", "fflags": "+bitexact"},
        )
        # With annexb=0, x264 frames its packets as an MP4 does, so the muxer leaves them alone.
        options = _BT709 | {"preset": "veryfast", "x264-params": "cpu-independent=1:annexb=0"}
        if lossless:
            options |= {"qp": "0", "preset": "ultrafast", "colorspace": "rgb", "color_range": "pc"}
        else:
            options |= {"crf": str(crf), "color_range": "tv"}
        stream = self._container.add_stream(
            "libx264rgb" if lossless else "libx264", frame_rate(fps), options
        )
        assert isinstance(stream, av.VideoStream)
        stream.width, stream.height = width, height
        stream.pix_fmt = "rgb24" if lossless else self._yuv
        stream.thread_type, stream.thread_count = "FRAME", _THREADS
        self._stream = stream
        self._fps = frame_rate(fps)
        self._track = _SoundTrack(self._container, sound) if sound else None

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
                    format=self._yuv,
                    dst_colorspace=Colorspace.ITU709,
                    src_color_range=ColorRange.JPEG,
                    dst_color_range=ColorRange.MPEG,
                    interpolation=EXACT_SCALING,
                )
            frame.pts = self._count
            self._count += 1
            self._encode(frame)
            if self._track:
                self._track.write_until(self._count / self._fps)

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
            self._encode(None)
            if self._track:
                self._track.finish()
            self._container.close()
        except BaseException:
            self._discard()
            raise

    def _encode(self, frame: av.VideoFrame | None) -> None:
        """Encode a frame, or with None flush the encoder. Each packet is passed on at once."""
        for packet in self._stream.codec_context.encode_lazy(frame):
            packet.stream = self._stream
            self._container.mux(packet)
            self._on_packet(packet)

    def _discard(self) -> None:
        with contextlib.suppress(av.FFmpegError, OSError):
            self._container.close()
        self._path.unlink(missing_ok=True)


class _SoundTrack:
    """An AAC track. It is interleaved with the video, so the file plays while it downloads."""

    def __init__(self, container: OutputContainer, sound: Sound) -> None:
        self._container, self._sound, self._written = container, sound, 0
        speakers = len(sound.samples)
        self._layout = "mono" if speakers == 1 else "stereo"
        self._stream = container.add_stream("aac", sound.rate, layout=self._layout)
        self._stream.bit_rate = speakers * _AAC_BITS_A_SPEAKER

    def write_until(self, seconds: Fraction) -> None:
        self._write(self._sound.samples[:, self._written : int(seconds * self._sound.rate)])

    def finish(self) -> None:
        self._write(self._sound.samples[:, self._written :])
        self._container.mux(self._stream.encode(None))

    def _write(self, samples: NDArray[np.float32]) -> None:
        if samples.size:
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", self._layout)
            frame.sample_rate, frame.pts = self._sound.rate, self._written
            self._written += frame.samples
            self._container.mux(self._stream.encode(frame))
