"""Reads the first or last frames of a video file, as a player shows them."""

import struct
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import BinaryIO

import av
from av.container import InputContainer
from av.sidedata.sidedata import Type as SideDataType
from av.video.reformatter import Interpolation
from PIL import Image

from .inputs import MAX_PIXELS, BadInput
from .stills import require_within_limit

# Playlists and scripts are FFmpeg formats too, and may name any file or address.
_SELF_CONTAINED = {"format_whitelist": "mov,matroska,avi", "protocol_whitelist": "none"}
_ACCEPTED = "send a JPEG, PNG, WebP, AVIF, GIF, BMP or TIFF image, or an MP4, MOV, WebM, MKV or AVI"
_PHOTO_BRANDS = ("heic", "heix", "mif1")
_ACCURATE = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
# Frames just after a keyframe may refer to those before it.
_REORDERED_AT_MOST = 16


def read_movie(file: BinaryIO, count: int, *, from_end: bool) -> Iterator[Image.Image]:
    """Up to `count` consecutive frames, in the order in which they play."""
    start = _keyframe_before_last(file, count) if from_end else 0
    with _opened(file) as (container, stream):
        packets = islice(container.demux(stream), start, None)
        decoded = (frame for packet in packets for frame in stream.decode(packet))
        frames: Iterable[av.VideoFrame] = (
            deque(decoded, maxlen=count) if from_end else islice(decoded, count)
        )
        frame = None
        for frame in frames:
            yield _as_shown(frame, float(stream.sample_aspect_ratio or 1))
    if frame is None:
        raise BadInput("The video has no frame that decodes; export it again")


def measure_movie(file: BinaryIO) -> tuple[int, float | None]:
    """The number of frames, and their average rate. Nothing is decoded."""
    with _opened(file) as (container, stream):
        count = sum(bool(each.size and not each.is_discard) for each in container.demux(stream))
        return count, float(stream.average_rate or 0) or None


@contextmanager
def _opened(file: BinaryIO) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    file.seek(0)
    limit = {"max_pixels": str(MAX_PIXELS)}
    try:
        container = av.open(
            file, "r", options=limit, container_options=_SELF_CONTAINED, metadata_errors="ignore"
        )
    except (av.FFmpegError, OSError):
        raise BadInput(f"The file is cut short, or no image or video; {_ACCEPTED} video") from None
    with container:
        if container.metadata.get("major_brand") in _PHOTO_BRANDS:
            raise BadInput("The file is a HEIC photo; export it as JPEG")
        covers = av.stream.Disposition.attached_pic
        streams = [each for each in container.streams.video if not each.disposition & covers]
        if not streams:
            raise BadInput(f"The file holds no picture; {_ACCEPTED} video")
        stream = streams[0]
        if stream.codec_context is None:
            raise BadInput("The video's codec is unknown; export it as H.264")
        require_within_limit(stream.width, stream.height)
        stream.codec_context.options = limit
        stream.thread_type, stream.thread_count = "AUTO", 4
        yield container, stream


def _keyframe_before_last(file: BinaryIO, count: int) -> int:
    """The packet at which decoding the last `count` frames starts. Refuses a truncated file."""
    keyframes, shown = [0], []
    with _opened(file) as (container, stream):
        end = 0.0
        for number, packet in enumerate(container.demux(stream)):
            if packet.is_corrupt:
                raise BadInput(f"The video is cut short after {number} frames; copy it again")
            if packet.is_keyframe:
                keyframes.append(number)
            if packet.size and not packet.is_discard:
                shown.append(number)
                end = max(end, _end_of(packet))
        _require_whole(stream, end)
    # Twice the count, since a packet may hold a frame that is never shown.
    needed = min(shown[-2 * count - _REORDERED_AT_MOST :], default=0)
    return max(number for number in keyframes if number <= needed)


def _end_of(packet: "av.Packet[av.VideoStream]") -> float:
    return float(((packet.pts or packet.dts or 0) + (packet.duration or 0)) * packet.time_base)


def _require_whole(stream: av.VideoStream, end: float) -> None:
    """Refuse a video that ends before the length in its header. A live recording has none."""
    stated = float((stream.duration or 0) * (stream.time_base or 0))
    if tagged := stream.metadata.get("DURATION"):
        hours, minutes, seconds = map(float, tagged.split(":"))
        stated = 3600 * hours + 60 * minutes + seconds
    if end < stated - max(2 / float(stream.average_rate or 1), 0.05 * stated):
        raise BadInput(f"The video is cut short at {end:.1f} of {stated:.1f} s; copy it again")


def _as_shown(frame: av.VideoFrame, pixel_aspect: float) -> Image.Image:
    width = max(round(frame.width * pixel_aspect), 1)
    require_within_limit(width, frame.height)
    rgb = frame.reformat(width=width, format="rgb24", interpolation=_ACCURATE, threads=1)
    pixels = rgb.to_ndarray()
    if matrix := frame.side_data.get(SideDataType.DISPLAYMATRIX):
        # The display matrix moves the pixel (x, y) to (ax + cy, bx + dy).
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
        if abs(b) > abs(a):
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return Image.fromarray(pixels)
