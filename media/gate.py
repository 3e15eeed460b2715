"""The validity gate: what a clip must pass before its job counts as succeeded.

A damaged or misshapen file fails. A blank or frozen one is only flagged, since it may be just
what the model drew.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import av
import numpy as np
from av.container import InputContainer
from av.sidedata.encparams import VideoEncParams
from av.sidedata.sidedata import Type as SideDataType
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter
from PIL import Image

from ..spec.errors import ReelqError
from .threads import THREADS

# Both verdicts are read from the means of 8x8 cells, in 8-bit levels of Y, U and V. Averaging
# removes grain and codec noise; taking the strongest cell keeps a small object visible.
_CELL = 8
_VISIBLE_LEVELS = 4
_GRAIN_LEVELS_AT_MOST = 8
# AAC comes in blocks of 1024 samples, and the last block is padded.
_AAC_PADDING_SECONDS = 0.15


class InvalidClip(ReelqError):
    """The file is not the clip that was asked for."""

    code = "invalid_clip"


class DamagedClip(InvalidClip):
    """The file does not decode. That may be the disk's fault, and not the request's."""


def check_clip(
    path: str | os.PathLike[str],
    width: int,
    height: int,
    num_frames: int,
    fps: float,
    early: "EarlyDecoder | None" = None,
) -> dict[str, Any]:
    """Check every frame of the file. Returns the job's `output.checks`, or raises InvalidClip.

    The file is decoded now, unless it holds exactly the packets that `early` has decoded.
    """
    if not Path(path).is_file() or Path(path).stat().st_size == 0:
        raise DamagedClip("the clip is empty")
    clip = early.finish(path) if early else None
    picture, rate, duration = clip or _decode(path, width, height)
    if picture.frames != num_frames:
        raise InvalidClip(f"the clip has {picture.frames} frames, not {num_frames}")
    if abs(rate - fps) > 1e-4 * fps:
        raise InvalidClip(f"the clip runs at {rate:g} fps, not {fps:g}")
    if abs(duration * fps - num_frames) > 0.5:
        raise InvalidClip(f"the clip lasts {duration:.3f} s, not {num_frames / fps:.3f} s")
    return {"duration": round(duration, 6)} | picture.verdicts()


def check_sound(path: Path, seconds: float) -> dict[str, Any]:
    """Decode a clip's soundtrack and return its checks, or raise `InvalidClip`."""
    try:
        with av.open(f"file:{path}", format="mp4") as container:
            if not container.streams.audio:
                raise InvalidClip("the clip has no sound")
            heard = sum(frame.samples / frame.sample_rate for frame in container.decode(audio=0))
    except av.FFmpegError as error:
        raise DamagedClip(f"the clip's sound does not decode: {error.strerror}") from error
    if abs(heard - seconds) > _AAC_PADDING_SECONDS:
        raise InvalidClip(f"the clip's sound lasts {heard:.3f} s, not {seconds:.3f} s")
    return {"sound_duration": round(seconds, 6)}


def check_image(path: Path, width: int, height: int) -> dict[str, Any]:
    """Decode a PNG and return its checks, or raise `InvalidClip`."""
    picture = _Picture(width, height)
    try:
        with Image.open(path, formats=["PNG"]) as image:
            picture.add(av.VideoFrame.from_ndarray(np.asarray(image), format="rgb24"))
    except OSError as error:
        raise DamagedClip(f"the image does not decode: {error}") from error
    return {"duration": 0.0} | picture.verdicts()


class EarlyDecoder:
    """Decodes a clip's packets as its encoder makes them, so that the gate has little left to do.

    It reports no fault. After one, the gate decodes the file, and reports what it finds there.
    """

    def __init__(self, width: int, height: int) -> None:
        self._size, self._picture = (width, height), _Picture(width, height)
        self._decoder = av.Codec("h264", "r").create("video")
        _configure(self._decoder)
        self._parameter_sets: bytes | None = None
        self._digest = hashlib.sha256()
        self._has_failed = self._is_flushed = False

    def add(self, packet: "av.Packet[av.VideoStream]") -> None:
        if not self._decoder.is_open:
            self._parameter_sets = self._decoder.extradata = packet.stream.codec_context.extradata
        self._digest.update(_digest_of(packet))
        self._feed(packet)

    def flush(self) -> None:
        """Take the frames that the decoder still holds, once the last packet has been added."""
        if not self._is_flushed:
            self._is_flushed = True
            self._feed(None)

    def finish(self, path: str | os.PathLike[str]) -> "_Clip | None":
        """Return the file's clip if it consists of the added packets, and all of them decoded."""
        # Without this option, opening the file would decode its first frame.
        options = {"skip_frame": "all"}
        with (
            suppress(av.FFmpegError),
            av.open(f"file:{path}", format="mp4", options=options) as container,
        ):
            if container.streams.video and self._has_seen(container):
                self.flush()
                if not self._has_failed:
                    return _Clip.of(container.streams.video[0], self._picture)
        return None

    def _has_seen(self, container: InputContainer) -> bool:
        """Return whether the file holds exactly what the decoder has been given here."""
        stream, digest = container.streams.video[0], hashlib.sha256()
        codec = stream.codec_context
        if codec is None or (codec.name, codec.extradata) != ("h264", self._parameter_sets):
            return False
        if (codec.width, codec.height) != self._size:  # A decoder may crop to this size.
            return False
        for packet in container.demux(stream):
            if packet.is_corrupt or packet.is_discard:
                return False
            if packet.size:  # The last packet is empty, and only marks the end.
                digest.update(_digest_of(packet))
        return digest.digest() == self._digest.digest()

    def _feed(self, packet: "av.Packet[av.VideoStream] | None") -> None:
        if self._has_failed:
            return
        try:
            for frame in self._decoder.decode(packet):
                self._picture.add(frame)
        except (av.FFmpegError, InvalidClip):
            self._has_failed = True


class _Clip(NamedTuple):
    picture: "_Picture"
    rate: float
    duration: float

    @classmethod
    def of(cls, stream: av.VideoStream, picture: "_Picture") -> Self:
        duration = float((stream.duration or 0) * (stream.time_base or 0))
        return cls(picture, float(stream.average_rate or 0), duration)


def _decode(path: str | os.PathLike[str], width: int, height: int) -> _Clip:
    picture = _Picture(width, height)
    try:
        with av.open(f"file:{path}", format="mp4") as container:
            if not container.streams.video:
                raise DamagedClip("the clip has no video stream")
            stream = container.streams.video[0]
            _configure(stream.codec_context)
            for packet in container.demux(stream):
                if packet.is_corrupt:
                    raise DamagedClip(f"the clip is cut short after {picture.frames} frames")
                for frame in packet.decode():
                    assert isinstance(frame, av.VideoFrame)
                    picture.add(frame)
            return _Clip.of(stream, picture)
    except av.FFmpegError as error:
        raise DamagedClip(
            f"the clip does not decode after {picture.frames} frames: {error.strerror}"
        ) from error


def _configure(decoder: av.VideoCodecContext) -> None:
    decoder.thread_type, decoder.thread_count = "AUTO", THREADS
    decoder.options = {
        "err_detect": "explode",  # By default the decoder paints over damage.
        "export_side_data": "venc_params",
    }


def _digest_of(packet: "av.Packet[av.VideoStream]") -> bytes:
    return hashlib.sha256(memoryview(packet)).digest()


class _Picture:
    """A summary of a clip's frames. It keeps only each cell's extremes, so its size is fixed."""

    def __init__(self, width: int, height: int) -> None:
        self.frames = 0
        self._size = (width, height)
        self._rows, self._columns = max(height // _CELL, 1), max(width // _CELL, 1)
        self._shrink = VideoReformatter()
        self._lowest = np.full((3, self._rows * self._columns), 255, np.uint8)
        self._highest = np.zeros_like(self._lowest)
        self._contrast = 0
        self._quantiser_step = 0.0

    def add(self, frame: av.VideoFrame) -> None:
        if (frame.width, frame.height) != self._size:
            wanted = "x".join(map(str, self._size))
            raise InvalidClip(f"the clip is {frame.width}x{frame.height}, not {wanted}")
        if frame.is_corrupt:
            raise DamagedClip(f"frame {self.frames} of the clip is damaged")
        if self.frames == 0:
            params = frame.side_data.get(SideDataType.VIDEO_ENC_PARAMS)
            if isinstance(params, VideoEncParams):
                self._quantiser_step = 2 ** ((params.qp - 4) / 6)  # H.264's definition.
        small = self._shrink.reformat(
            frame,
            self._columns,
            self._rows,
            "yuv444p",
            dst_colorspace=Colorspace.ITU709,
            interpolation=Interpolation.AREA,
            threads=1,
        )
        cells = small.to_ndarray().reshape(3, -1)
        np.minimum(self._lowest, cells, out=self._lowest)
        np.maximum(self._highest, cells, out=self._highest)
        self._contrast = max(self._contrast, int(np.ptp(cells, axis=1).max()))
        self.frames += 1

    def verdicts(self) -> dict[str, Any]:
        change = (self._highest - self._lowest).max(axis=0)
        # Grain changes every cell about equally, so the median cell tells how much to subtract.
        # A camera pan also changes every cell, and the cap keeps it from counting as grain.
        grain = min(2 * float(np.median(change)), _GRAIN_LEVELS_AT_MOST)
        # A coarse quantiser redraws a still picture differently from frame to frame. In a dim
        # scene neither kind of noise can be large, and real motion is small too.
        noise = min(grain + self._quantiser_step / 5, self._contrast / 4)
        motion = max(round(int(change.max()) - noise), 0)
        return {
            "blank": self._contrast <= _VISIBLE_LEVELS,
            "contrast": self._contrast,
            "frozen": self.frames > 1 and motion <= _VISIBLE_LEVELS,
            "motion": motion,
        }
