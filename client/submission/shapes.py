"""Reads an input's size and length without decoding it, for the estimate of a dry run."""

import zipfile
from contextlib import suppress
from pathlib import Path
from typing import IO

from ...spec.batch import InputShape
from ...spec.errors import InvalidRequest
from ...spec.frames import frames_in_order
from ..folders import frames_in
from ..installation import has


def shape_of_input(path: Path) -> InputShape | None:
    """Return the shape, or None if it cannot be read. The server says what is wrong with a file."""
    with suppress(OSError, LookupError, ValueError, InvalidRequest, zipfile.BadZipFile):
        if path.is_dir():
            return _shape_of_frames(path, frames_in(path))
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                return _shape_of_frames(zipfile.Path(archive), frames_in_order(archive.namelist()))
        with path.open("rb") as file:
            if path.suffix.lower() == ".npy":
                count, height, width = _sides_of_array(file)[:3]
                return InputShape(width=width, height=height, num_frames=count)
            return _shape_of_media(file)
    return None


def _shape_of_frames(folder: Path | zipfile.Path, names: list[str]) -> InputShape | None:
    with (folder / names[0]).open("rb") as file:
        if names[0].lower().endswith(".npy"):
            height, width = _sides_of_array(file)[:2]
        elif first := _shape_of_media(file):
            height, width = first.height, first.width
        else:
            return None
    return InputShape(width=width, height=height, num_frames=len(names))


def _sides_of_array(file: IO[bytes]) -> tuple[int, ...]:
    """Return the shape of a .npy array, which is empty if NumPy is not installed."""
    if not has("npy"):
        return ()
    from numpy.lib import format as npy

    major, _ = npy.read_magic(file)
    read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
    return tuple(read_header(file)[0])


def _shape_of_media(file: IO[bytes]) -> InputShape | None:
    if not has("video"):
        return None
    import av

    # These options keep a file that is a playlist from naming other files or hosts.
    options = {"protocol_whitelist": "none"}
    with suppress(av.FFmpegError), av.open(file, "r", container_options=options) as container:
        stream = container.streams.video[0]
        frames = stream.frames or sum(1 for packet in container.demux(stream) if packet.size)
        rate = stream.guessed_rate or stream.average_rate
        return InputShape(
            width=stream.width,
            height=stream.height,
            num_frames=frames,
            fps=float(rate) if rate and frames > 1 else None,
        )
    return None
