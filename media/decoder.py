"""The child process in which `inputs.py` decodes a file.

Its standard input is a socket, on which it gets the open file, a time limit and any `ReadTask`.
Without a task, it writes the file's `Probe` as JSON. With one, it writes raw RGB frames, each after
NumPy's letter for its type. A warning may come between them: `!`, its length in two bytes, and its
text.
"""

import json
import math
import os
import resource
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from typing import Any, BinaryIO, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ..spec.errors import InvalidRequest
from ..spec.sizes import GRID
from .conversions import converter_for, pixels_of
from .inputs import AHEAD, MEMORY_BYTES, REFUSED, Probe, ReadTask
from .sequences import open_sequence
from .stills import View, read_still
from .threads import map_frames

_RESAMPLING = {
    "crop": Image.Resampling.LANCZOS,
    "scene": Image.Resampling.BILINEAR,  # The model's controls were scaled in this way.
    "control": Image.Resampling.BILINEAR,
    "levels": Image.Resampling.NEAREST,
    "cubic_scene": Image.Resampling.BICUBIC,
}
_FITS_OF_CONTROLS = ("control", "levels", "blur", "depth")
_MOST_CROPPED = 0.34
_CPU_SECONDS_A_FRAME = 2
_MESSAGE_BYTES = 4096


def main() -> None:
    if AHEAD in sys.argv:
        import_module(".movies", __package__)
    with socket.socket(fileno=sys.stdin.fileno()) as parent:
        message, descriptors, _, _ = socket.recv_fds(parent, _MESSAGE_BYTES, 1)
    if not message:  # The parent has exited without a use for this child.
        return
    seconds, fields = json.loads(message)
    task = ReadTask(**fields) if fields else None
    # The limit on CPU time also ends a child whose server has died.
    frames = task.count if task else 0
    _limit(resource.RLIMIT_CPU, 4 * seconds + _CPU_SECONDS_A_FRAME * frames)
    _limit(resource.RLIMIT_AS, MEMORY_BYTES)
    _limit(resource.RLIMIT_CORE, 0)
    file = os.fdopen(descriptors[0], "rb")
    try:
        output = _frames(file, task) if task else [_probe(file)]
        for data in output:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
    except ImportError:
        raise  # This is a fault of the installation, and says nothing about the file.
    except Exception as error:
        print(f"\n{json.dumps(_explain(error))}", file=sys.stderr)
        sys.exit(REFUSED)


def _probe(file: BinaryIO) -> bytes:
    still = read_still(file)
    sequence = None if still else open_sequence(file)
    if still:
        found = Probe("image", *still.size)
    elif sequence:
        first, last = sequence.picture(0, "stored"), sequence.picture(-1, "stored")
        kind: Literal["image", "video"] = "video" if sequence.count > 1 else "image"
        pixels = pixels_of([first, last])
        found = Probe(kind, *sequence.picture(0, "shown").size, sequence.count, None, pixels)
    else:
        from .movies import read_movie
        from .tracks import measure_movie

        (first,) = read_movie(file, 1, from_end=False)
        (last,) = read_movie(file, 1, from_end=True, view="stored")  # This refuses a cut file.
        ends = [*read_movie(file, 1, from_end=False, view="stored"), last]
        found = Probe("video", *first.size, *measure_movie(file), pixels_of(ends))
    return json.dumps(asdict(found)).encode()


def _frames(file: BinaryIO, task: ReadTask) -> Iterator[bytes]:
    size = task.width, task.height
    view: View = "levels" if task.fit in _FITS_OF_CONTROLS else "shown"
    convert = None
    if task.conversion:
        view = "stored"
        convert = converter_for(task, lambda: _pictures(file, task, "stored"))
    pictures = _pictures(file, task, view)

    def fitted(picture: Image.Image) -> tuple[str | None, bytes]:
        warning = None
        if task.fit == "shrink":
            pixels = _shrunk(picture, size)
        elif task.fit == "depth":
            pixels = _unrounded(picture, size, Image.Resampling.BILINEAR)
        elif task.fit == "cubic_image":
            pixels = _unrounded(picture, size, Image.Resampling.BICUBIC).clip(0, 255)
        elif task.fit == "blur":  # Pillow would round between its two passes too.
            pixels = _unrounded(picture, size, Image.Resampling.BICUBIC)
            pixels = pixels.round().clip(0, 255).astype(np.uint8)
        elif task.whole:
            pixels = np.asarray(picture.resize(size, _RESAMPLING[task.fit]))
        else:
            warning = _crop_warning(picture.size, size)
            pixels = np.asarray(ImageOps.fit(picture, size, _RESAMPLING[task.fit]))
        if convert:
            pixels = convert(pixels)
        return warning, pixels.dtype.char.encode() + pixels.tobytes()

    def pixels_in(picture: Image.Image) -> int:
        return max(math.prod(picture.size), math.prod(size))

    for number, (warning, data) in enumerate(map_frames(fitted, pictures, pixels_in)):
        if warning and number == 0:
            yield _encode_warning(warning)
        yield data


def _encode_warning(text: str) -> bytes:
    data = text.encode()
    return b"!" + len(data).to_bytes(2) + data


def _crop_warning(own: tuple[int, int], wanted: tuple[int, int]) -> str | None:
    ratio = own[0] * wanted[1] / (own[1] * wanted[0])
    lost = 1 - min(ratio, 1 / ratio)
    if lost <= _MOST_CROPPED:
        return None
    return (
        f"is {own[0]}x{own[1]}, so cropping it to {wanted[0]}x{wanted[1]} loses {lost:.0%} of the "
        "picture; choose a size or aspect_ratio nearer to its shape"
    )


def _shrunk(picture: Image.Image, size: tuple[int, int]) -> NDArray[Any]:
    """Scale an action's input as diffusers does: onto the grid, then down without rounding."""
    width, height = (side // GRID * GRID or side for side in picture.size)
    picture = picture.resize((width, height), Image.Resampling.BILINEAR)
    return _unrounded(picture, size, Image.Resampling.BICUBIC)


def _unrounded(
    picture: Image.Image, size: tuple[int, int], method: Image.Resampling
) -> NDArray[Any]:
    """Stretch a picture in float32, unless it has that size already."""
    if picture.size == size:
        return np.asarray(picture)
    bands = (band.convert("F").resize(size, method) for band in picture.split())
    return np.stack([np.asarray(band) for band in bands], axis=-1)


def _pictures(file: BinaryIO, task: ReadTask, view: View) -> Iterator[Image.Image]:
    from_end = task.keep == "last"
    if still := read_still(file, view):
        return iter([still])
    if sequence := open_sequence(file):
        return sequence.pictures(task.count, from_end, view)
    from .movies import read_movie, sample_movie  # Images need no FFmpeg, which is slow to load.

    if task.fps:
        return sample_movie(file, task.count, task.fps, from_end=from_end, view=view)
    return read_movie(file, task.count, from_end=from_end, view=view)


def _limit(kind: int, most: int) -> None:
    with suppress(ValueError):  # A lower limit is in force already.
        resource.setrlimit(kind, (most, most))


def _explain(error: Exception) -> str:
    if isinstance(error, InvalidRequest):
        return error.message
    if isinstance(error, MemoryError):
        return f"The file takes over {MEMORY_BYTES >> 30} GiB to decode; send a smaller one"
    cause = getattr(error, "strerror", None) or str(error)
    return f"The file is damaged ({cause[:200]}); copy or export it again"


if __name__ == "__main__":
    main()
