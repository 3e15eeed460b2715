"""Opens the track that a player would show, and reads what its packets tell without decoding."""

import math
import os
import re
from bisect import bisect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import BinaryIO, NamedTuple

import av
import av.logging
from av.container import InputContainer

from .inputs import MAX_PIXELS, BadInput
from .stills import require_within_limit

# Playlists and scripts are FFmpeg formats too, and may name any file or address.
_SELF_CONTAINED = {"format_whitelist": "mov,matroska,avi", "protocol_whitelist": "none"}
_ACCEPTED = (
    "send a JPEG, PNG, HEIC, WebP, AVIF, GIF, BMP or TIFF image, an MP4, MOV, WebM, MKV or AVI "
    "video, a .npy array, or a ZIP of numbered frames"
)
DECODER_OPTIONS = {"max_pixels": str(MAX_PIXELS)}
# Frames just after a keyframe may refer to those before it.
_REORDERED_AT_MOST = 16
_MATROSKA, _MATROSKA_SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"


class Margins(NamedTuple):
    left: int = 0
    right: int = 0
    top: int = 0
    bottom: int = 0


@contextmanager
def opened(file: BinaryIO) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Open a video file, and yield it with the track that a player would show."""
    file.seek(0)
    try:
        container = av.open(
            file,
            "r",
            options=DECODER_OPTIONS,
            container_options=_SELF_CONTAINED,
            metadata_errors="ignore",
        )
    except (av.FFmpegError, OSError):
        raise BadInput(f"The file is cut short, or no image or video; {_ACCEPTED}") from None
    with container:
        marks = av.stream.Disposition
        streams = [
            track for track in container.streams.video if not track.disposition & marks.attached_pic
        ]
        if not streams:
            raise BadInput(f"The file holds no picture; {_ACCEPTED}")
        stream = next((track for track in streams if track.disposition & marks.default), streams[0])
        if stream.codec_context is None:
            raise BadInput("The video's codec is unknown; export it as H.264")
        require_within_limit(stream.width, stream.height)
        yield container, stream


def cropped_margins(container: InputContainer, stream: av.VideoStream) -> Margins:
    """Read what the container says to crop. PyAV shows that only in FFmpeg's summary."""
    level, repeats = av.logging.get_level(), av.logging.get_skip_repeated()
    av.logging.set_level(av.logging.INFO)
    av.logging.set_skip_repeated(False)
    try:
        summary = container.dumps_format()  # type: ignore[attr-defined]
    finally:
        av.logging.set_level(level)
        av.logging.set_skip_repeated(repeats)
    own = rf"^  Stream #0:{stream.index}\D.*\n(?:    .*\n)*?"
    found = re.search(own + r" +Frame cropping: (\d+)/(\d+)/(\d+)/(\d+)", summary, re.I | re.M)
    return Margins(*map(int, found.groups())) if found else Margins()


def measure_movie(file: BinaryIO) -> tuple[int, float | None]:
    """Return the number of frames, and their average rate."""
    with opened(file) as (container, stream):
        times, stated = _times(container, stream), float(stream.average_rate or 0)
    if len(times) < 2 or times[-1] <= times[0]:
        return len(times), stated or None
    span = times[-1] - times[0]
    # The stated rate is exact if it is true. Matroska states only that of the first frames.
    is_true = abs(stated * span - (len(times) - 1)) < 0.5
    return len(times), stated if is_true else (len(times) - 1) / span


def frames_at_rate(file: BinaryIO, fps: float, count: int, *, from_end: bool) -> list[int]:
    """Choose the frames that are showing at up to `count` evenly spaced times.

    They are numbered from the first frame, or with `from_end` backwards from the last.
    """
    with opened(file) as (container, stream):
        times = _times(container, stream)
    if len(times) < 2 or times[-1] <= times[0]:
        return list(range(min(count, len(times))))
    gap = (times[-1] - times[0]) / (len(times) - 1)
    offsets = sorted(abs(time - times[-1 if from_end else 0]) for time in times)
    if len(set(times)) < len(times):  # Times that repeat cannot be true.
        offsets = [number * gap for number in range(len(times))]
    # A clock wavers and a container rounds, so a frame also counts a little before its time.
    changes = [later - min(later - earlier, 1 / fps) / 2 for earlier, later in pairwise(offsets)]
    count = min(count, math.ceil(len(times) * gap * fps))
    return [bisect(changes, number / fps) for number in range(count)]


def keyframe_before_last(file: BinaryIO, count: int) -> int:
    """Find the packet at which to start decoding the last `count` frames. Refuses a cut file."""
    keyframes, shown, lacks_end = [0], [], _lacks_end(file)
    with opened(file) as (container, stream):
        end, seconds = 0.0, _clock_of(stream)
        for number, packet in enumerate(container.demux(stream)):
            if packet.is_corrupt:
                raise BadInput(f"The video is cut short after {number} frames; copy it again")
            if packet.is_keyframe:
                keyframes.append(number)
            if _is_shown(packet):
                shown.append(number)
                end = max(end, seconds(_start_of(packet)) + seconds(packet.duration or 0))
        if lacks_end:
            _require_whole(stream, end)
    # Twice the count, since a packet may hold a frame that is never shown.
    needed = min(shown[-2 * count - _REORDERED_AT_MOST :], default=0)
    return max(number for number in keyframes if number <= needed)


def _times(container: InputContainer, stream: av.VideoStream) -> list[float]:
    packets, seconds = filter(_is_shown, container.demux(stream)), _clock_of(stream)
    if container.format.name == "avi":  # It stores no times of display, and FFmpeg's are guesses.
        return [seconds(packet.dts or 0) for packet in packets]
    return sorted(seconds(_start_of(packet)) for packet in packets)


def _clock_of(stream: av.VideoStream) -> Callable[[int], float]:
    """Return a function from the stream's ticks to seconds. Fractions would be far slower."""
    assert stream.time_base is not None
    numerator, denominator = stream.time_base.as_integer_ratio()
    return lambda ticks: ticks * numerator / denominator


def _is_shown(packet: "av.Packet[av.VideoStream]") -> bool:
    return bool(packet.size and not packet.is_discard)


def _start_of(packet: "av.Packet[av.VideoStream]") -> int:
    return (packet.dts or 0) if packet.pts is None else packet.pts


def _lacks_end(file: BinaryIO) -> bool:
    """Return whether the file is shorter than its header or index says. A recorder may not say."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    head = file.read(256)
    if head.startswith(b"RIFF"):
        stated = int.from_bytes(head[4:8], "little")
        if size < 8 + stated:
            return stated != 0xFFFFFFFF
    elif head.startswith(_MATROSKA) and _MATROSKA_SEGMENT in head:
        at = head.index(_MATROSKA_SEGMENT) + len(_MATROSKA_SEGMENT)
        # Matroska's segment has a size of variable width, in which all ones mean "unknown".
        width = 9 - head[at].bit_length()
        unknown = (1 << 7 * width) - 1
        stated = int.from_bytes(head[at : at + width]) & unknown
        return stated != unknown and size < at + width + stated
    with opened(file) as (_, stream):
        return any(entry.pos + entry.size > size for entry in stream.index_entries)


def _require_whole(stream: av.VideoStream, end: float) -> None:
    """Refuse a video that ends before the length in its header, and so lacks more than an index."""
    stated = float((stream.duration or 0) * (stream.time_base or 0))
    if tagged := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        hours, minutes, seconds = map(float, tagged.groups())
        stated = 3600 * hours + 60 * minutes + seconds
    if end < stated - max(2 / float(stream.average_rate or 1), 0.05 * stated):
        raise BadInput(f"The video is cut short at {end:.1f} of {stated:.1f} s; copy it again")
