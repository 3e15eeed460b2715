"""Reads the first or last frames of a video file, as a player shows them."""

import math
import struct
from collections import Counter, deque
from collections.abc import Container, Iterator
from contextlib import suppress
from itertools import chain, groupby, islice, repeat
from typing import Any, BinaryIO, NamedTuple

import av
import numpy as np
from av.filter import Graph
from av.sidedata.sidedata import Type as SideDataType
from av.video.reformatter import Interpolation
from numpy.typing import NDArray
from PIL import Image

from .colour import Colours, on_white, through_profile
from .inputs import BadInput
from .stills import BLENDED, View, picture_of_array, require_within_limit
from .threads import THREADS, map_frames
from .tracks import (
    DECODER_OPTIONS,
    Margins,
    cropped_margins,
    frames_at_rate,
    keyframe_before_last,
    opened,
)

_ACCURATE = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
# FFmpeg's own decoders of these codecs leave out the alpha channel.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_FIRST_FIELDS = {2: "tff", 3: "bff", 4: "tff", 5: "bff"}  # The keys are FFmpeg's field orders.
# swscale has no conversion from YCgCo, ICtCp and the other matrices after these.
_MATRICES = (*range(8), 9)
_DECODER_THREADS = 16
# Each of a decoder's threads holds a frame, and the child process has a limit on its memory.
_LARGE_PIXELS, _DECODER_THREADS_IF_LARGE = 4096 * 2304, 4


class _OrientedFrame(NamedTuple):
    frame: av.VideoFrame
    matrix: bytes
    """The display matrix, or nothing if the frame is upright."""


def read_movie(
    file: BinaryIO, count: int, *, from_end: bool, view: View = "shown"
) -> Iterator[Image.Image]:
    """Yield up to `count` consecutive frames, in the order in which they play."""
    return _pictures(file, count, range(count), from_end, view)


def sample_movie(
    file: BinaryIO, count: int, fps: float, *, from_end: bool, view: View
) -> Iterator[Image.Image]:
    """Yield up to `count` frames that are evenly spaced in time, whatever the video's own rate."""
    chosen = frames_at_rate(file, fps, count, from_end=from_end)
    span = max(chosen, default=0) + 1
    repeats = Counter(span - 1 - number if from_end else number for number in chosen)
    pictures = _pictures(file, span, repeats, from_end, view)
    for picture, number in zip(pictures, sorted(repeats), strict=False):
        yield from repeat(picture, repeats[number])


def _pictures(
    file: BinaryIO, count: int, wanted: Container[int], from_end: bool, view: View
) -> Iterator[Image.Image]:
    """Decode the first or last `count` frames, and convert those whose numbers are `wanted`."""
    start = keyframe_before_last(file, count) if from_end else 0
    with opened(file) as (container, stream):
        margins, aspect = cropped_margins(container, stream), float(stream.sample_aspect_ratio or 1)
        container_name = container.format.name

        def picture_of(oriented: _OrientedFrame) -> Image.Image:
            width = max(round(oriented.frame.width * aspect), 1)
            require_within_limit(width, oriented.frame.height)
            frame = oriented.frame
            if view == "shown":
                pixels = _in_srgb(frame, width, container_name)
            elif view == "levels":
                pixels = _converted(frame, width, "rgb24")
            else:
                pixels = _stored_values(frame, width)
            picture = picture_of_array(_upright(_cropped(pixels, margins, aspect), oriented.matrix))
            picture.info[BLENDED] = frame.format.name.startswith(("yuv", "nv"))
            return picture

        def pixels_in(oriented: _OrientedFrame) -> int:
            return oriented.frame.width * oriented.frame.height * math.ceil(aspect)

        decoder, packets = _decoder(stream), islice(container.demux(stream), start, None)
        decoded = (frame for packet in packets for frame in decoder.decode(packet))
        frames = _with_orientation(_progressive(decoded, stream.codec_context.field_order))
        kept = deque(frames, maxlen=count) if from_end else islice(frames, count)
        chosen = (oriented for number, oriented in enumerate(kept) if number in wanted)
        picture = None
        for picture in map_frames(picture_of, chosen, pixels_in):
            yield picture
    if picture is None:
        raise BadInput("The video has no frame that decodes; export it again")


def _decoder(stream: av.VideoStream) -> av.VideoCodecContext:
    decoder = own = stream.codec_context
    has_alpha = any(key.lower() == "alpha_mode" for key in stream.metadata)
    if has_alpha and own.name in _ALPHA_DECODERS:
        decoder = av.Codec(_ALPHA_DECODERS[own.name], "r").create("video")
        for tag in ("colorspace", "color_range", "color_primaries", "color_trc"):
            setattr(decoder, tag, getattr(own, tag))
    # Without this flag, a stream's crop on the left is rounded down for the sake of alignment.
    decoder.options = DECODER_OPTIONS | {"flags": "+unaligned"}
    is_large = stream.width * stream.height > _LARGE_PIXELS
    most_threads = _DECODER_THREADS_IF_LARGE if is_large else _DECODER_THREADS
    decoder.thread_type, decoder.thread_count = "AUTO", min(most_threads, THREADS)
    return decoder


def _progressive(frames: Iterator[av.VideoFrame], field_order: int) -> Iterator[av.VideoFrame]:
    """Deinterlace from the first frame that needs it on. Each frame still gives one."""
    for first in frames:
        if first.interlaced_frame:
            options = "deint=interlaced"
        elif field_order in _FIRST_FIELDS:  # Some codecs leave it to the container to say so.
            options = f"deint=all:parity={_FIRST_FIELDS[field_order]}"
        else:
            yield first
            continue
        for form, alike in groupby(chain([first], frames), _buffer_options):
            graph = _deinterlacer(form, options)
            for frame in chain(alike, [None]):
                graph.vpush(frame)
                with suppress(BlockingIOError, EOFError):
                    while True:
                        yield graph.vpull()


def _with_orientation(frames: Iterator[av.VideoFrame]) -> Iterator[_OrientedFrame]:
    """Pair each frame with its display matrix, which a stream may state only at keyframes."""
    matrix = b""
    for frame in frames:
        matrix = bytes(frame.side_data.get(SideDataType.DISPLAYMATRIX) or matrix)
        yield _OrientedFrame(frame, matrix)


def _buffer_options(frame: av.VideoFrame) -> str:
    size, colours = f"{frame.width}x{frame.height}", f"colorspace={frame.colorspace}"
    return f"video_size={size}:pix_fmt={frame.format.name}:{colours}:range={frame.color_range}"


def _deinterlacer(form: str, options: str) -> Graph:
    graph = Graph()
    graph.threads = 1
    source = graph.add("buffer", f"{form}:time_base=1/1000")
    bwdif = graph.add("bwdif", f"mode=send_frame:{options}")
    graph.link_nodes(source, bwdif, graph.add("buffersink")).configure()
    return graph


def _in_srgb(frame: av.VideoFrame, width: int, container: str) -> NDArray[Any]:
    colours = Colours.coded(frame.color_primaries, frame.color_trc)
    if colours.is_srgb:
        pixels = _converted(frame, width, "rgb24")
        if profile := frame.side_data.get(SideDataType.ICC_PROFILE):
            pixels = np.asarray(through_profile(Image.fromarray(pixels), bytes(profile)))
    else:
        pixels = colours.in_srgb(_converted(frame, width, "rgb48le"))
    if frame.format.has_palette or any(component.is_alpha for component in frame.format.components):
        alpha = _converted(frame, width, "rgba")[..., 3]
        # An AVI of 32 bits a pixel often leaves the fourth byte at zero, and means no alpha by it.
        if alpha.any() or container != "avi":
            pixels = np.asarray(on_white(Image.fromarray(pixels), Image.fromarray(alpha)))
    return pixels


def _stored_values(frame: av.VideoFrame, width: int) -> NDArray[Any]:
    """Return a frame's own numbers: a palette's indexes, or all the bits of a deep grey."""
    name, bits = frame.format.name, frame.format.components[0].bits
    if frame.format.has_palette:
        indexes: NDArray[Any] = frame.to_ndarray()[0]
        return indexes
    if name.startswith("gray"):
        plane, order = frame.planes[0], ">" if frame.format.is_big_endian else "<"
        kind = f"f{bits // 8}" if name.startswith("grayf") else f"u{math.ceil(bits / 8)}"
        rows = np.frombuffer(memoryview(plane), order + kind).reshape(frame.height, -1)
        return rows[:, : frame.width].astype(kind)
    return _converted(frame, width, "rgb48le" if frame.format.is_rgb and bits > 8 else "rgb24")


def _converted(frame: av.VideoFrame, width: int, format: str) -> NDArray[Any]:
    """Convert a frame by its matrix and range. Without any, they are BT.601 and limited."""
    if frame.colorspace not in _MATRICES:
        raise BadInput(
            f"The video has colour matrix {frame.colorspace} of ITU-T H.273, which FFmpeg cannot "
            "convert; export it as BT.709"
        )
    if format == "rgb24" and frame.format.name.startswith("gray1"):
        # FFmpeg's own conversion of a deep grey is a level too high in the upper half.
        grey = (_converted(frame, width, "gray16le") / 257).round().astype(np.uint8)
        return np.dstack([grey] * 3)
    return frame.reformat(width, format=format, interpolation=_ACCURATE, threads=1).to_ndarray()


def _cropped(pixels: NDArray[Any], margins: Margins, aspect: float) -> NDArray[Any]:
    height, width = pixels.shape[:2]
    columns = slice(round(margins.left * aspect), max(width - round(margins.right * aspect), 0))
    inside = pixels[margins.top : max(height - margins.bottom, 0), columns]
    return inside if inside.size else pixels


def _upright(pixels: NDArray[Any], matrix: bytes) -> NDArray[Any]:
    if not matrix:
        return pixels
    # The display matrix moves the pixel (x, y) to (ax + cy, bx + dy).
    a, b, _, c, d = struct.unpack_from("5i", matrix)
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    if d < 0:
        pixels = pixels[::-1]
    if a < 0:
        pixels = pixels[:, ::-1]
    return pixels
