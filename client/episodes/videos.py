"""Cuts an episode out of a LeRobot video, and encodes one in such a video's format."""

import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import IO, Any, NamedTuple

import av
from av.container import InputContainer, OutputContainer

from .description import VideoFormat

# SVT-AV1 would print twenty lines for each video.
os.environ.setdefault("SVT_LOG", "1")

_COLOUR_TAGS = ("color_range", "colorspace", "color_primaries", "color_trc")
_UNSPECIFIED_MATRIX = 2
_MOST_REORDERED_FRAMES = 16


class _Encoder(NamedTuple):
    name: str
    options: dict[str, str]


# Each gives the same bytes on any processor, so an episode that is cut again keeps its id.
_ENCODERS = {
    "h264": _Encoder(
        "libx264",
        {"crf": "15", "preset": "veryfast", "x264-params": "cpu-independent=1:threads=1"},
    ),
    "av1": _Encoder("libsvtav1", {"crf": "18", "preset": "10", "svtav1-params": "lp=2"}),
    "hevc": _Encoder(
        "libx265",
        {
            "crf": "15",
            "preset": "veryfast",
            "x265-params": "log-level=error:info=0:frame-threads=1",
        },
    ),
    "vp9": _Encoder("libvpx-vp9", {"crf": "15", "b": "0", "cpu-used": "4"}),
}


class Span(NamedTuple):
    """An episode's place in a video that may hold many."""

    start: float
    length: int
    fps: float

    def number_at(self, seconds: float | Fraction) -> int:
        """Return the number in the episode of the frame at this time of the video."""
        return round((float(seconds) - self.start) * self.fps)


@contextmanager
def reading(file: IO[bytes]) -> Iterator[InputContainer]:
    with av.open(file, "r", format="mp4") as container:
        yield container


def format_of(video: InputContainer) -> VideoFormat:
    stream = video.streams.video[0]
    context = stream.codec_context
    return VideoFormat(
        codec=context.codec.canonical_name,
        pix_fmt=str(context.pix_fmt),
        timescale=stream.time_base.denominator if stream.time_base else None,
        has_b_frames=context.has_b_frames,
        tags={tag: int(getattr(context, tag)) for tag in _COLOUR_TAGS},
    )


def require_encoder(format: VideoFormat) -> None:
    """Raise ValueError unless `encode` can write this format."""
    encoder = _ENCODERS.get(format.codec)
    formats = av.Codec(encoder.name, "w").video_formats if encoder else None
    if format.pix_fmt not in [known.name for known in formats or ()]:
        raise ValueError(
            f"its video is {format.codec} in {format.pix_fmt}, which reelq cannot write; encode "
            "the dataset as AV1 or H.264 in yuv420p"
        )


def frames_of(video: InputContainer, span: Span) -> Iterator[av.VideoFrame]:
    """Yield each frame of an episode. Raise ValueError if the video lacks one."""
    _seek(video, span)
    wanted = 0
    for frame in video.decode(video=0):
        number = span.number_at(frame.time)
        if number > wanted:
            break
        if number == wanted:
            yield frame
            wanted += 1
            if wanted == span.length:
                return
    raise ValueError(f"has no frame at {span.start + wanted / span.fps:.3f} s")


def cut(video: InputContainer, span: Span, target: Path) -> None:
    """Save an episode as a video of its own, in the same format.

    LeRobot encodes each episode by itself, so its packets can usually be copied, with no loss.
    """
    format = format_of(video)
    if not _stands_alone(video, span):
        require_encoder(format)
        encode(frames_of(video, span), target, span.fps, format)
        return
    with _writing(target, format) as output:
        stream = output.add_stream_from_template(video.streams.video[0], opaque=True)
        start = None
        for packet in _packets(video, span):
            assert packet.pts is not None and packet.dts is not None
            start = packet.pts if start is None else start
            packet.pts, packet.dts, packet.stream = packet.pts - start, packet.dts - start, stream
            output.mux(packet)


def encode(frames: Iterable[av.VideoFrame], target: Path, fps: float, format: VideoFormat) -> None:
    """Write a video for training, which reads single frames from all over it."""
    encoder, rate = _ENCODERS[format.codec], Fraction(fps).limit_denominator(1001)
    # LeRobot's own videos have a keyframe every second frame.
    options = encoder.options | {"g": "2"}
    if not format.has_b_frames:
        options["bf"] = "0"
    if format.pix_fmt.startswith("gray") and format.codec == "hevc":  # LeRobot stores depth so.
        options["x265-params"] += ":lossless=1"
    with _writing(target, format) as output:
        stream = output.add_stream(encoder.name, rate=rate, options=options)
        assert isinstance(stream, av.VideoStream)
        stream.pix_fmt = format.pix_fmt
        for tag, value in format.tags.items():
            setattr(stream.codec_context, tag, value)
        for number, given in enumerate(frames):
            if number == 0:
                stream.width, stream.height = given.width, given.height
            frame = _converted(given, format)
            frame.pts, frame.time_base = number, 1 / rate
            frame.pict_type = av.video.frame.PictureType.NONE
            output.mux(stream.encode(frame))
        output.mux(stream.encode())


def _converted(frame: av.VideoFrame, format: VideoFormat) -> av.VideoFrame:
    """Return the frame with the format's pixels, matrix and range."""
    matrix = format.tags.get("colorspace", _UNSPECIFIED_MATRIX)
    levels = format.tags.get("color_range", 0)
    if (frame.format.name, frame.colorspace, frame.color_range) == (format.pix_fmt, matrix, levels):
        return frame
    rgb = av.VideoFrame.from_ndarray(frame.to_ndarray(format="rgb24"), format="rgb24")
    return rgb.reformat(format=format.pix_fmt, dst_colorspace=matrix, dst_color_range=levels)


def _stands_alone(video: InputContainer, span: Span) -> bool:
    """Whether the episode's frames start with a keyframe, and lie together in the file."""
    count = 0
    for packet in _packets(video, span):
        number = _number_of(packet, span)
        if count == 0 and (number != 0 or not packet.is_keyframe):
            return False
        if not 0 <= number < span.length:
            return False
        count += 1
    return count == span.length


def _packets(video: InputContainer, span: Span) -> Iterator["av.Packet[Any]"]:
    """Return as many packets as the episode has frames, from that of its first frame on."""
    _seek(video, span)
    timed = (packet for packet in video.demux(video=0) if packet.dts is not None)
    from_start = itertools.dropwhile(lambda packet: _number_of(packet, span) < 0, timed)
    return itertools.islice(from_start, span.length)


def _number_of(packet: "av.Packet[Any]", span: Span) -> int:
    assert packet.pts is not None and packet.time_base
    return span.number_at(packet.pts * packet.time_base)


def _seek(video: InputContainer, span: Span) -> None:
    # A frame may be stored behind the next keyframe, and still need the one before.
    video.seek(int(max(span.start - _MOST_REORDERED_FRAMES / span.fps, 0) * av.time_base))


def _writing(target: Path, format: VideoFormat) -> OutputContainer:
    options = {"fflags": "+bitexact"}  # Otherwise the file has FFmpeg's version in it.
    if format.timescale:
        # LeRobot adds up durations when it merges, so they must not be rounded to milliseconds.
        options["video_track_timescale"] = options["movie_timescale"] = str(format.timescale)
    return av.open(str(target), "w", "mp4", container_options=options)
