"""The child process in which `inputs.py` decodes a file. The file is its standard input.

With the argument `SECONDS`, it writes the file's kind and size as JSON. With
`SECONDS WIDTH HEIGHT COUNT KEEP FIT FPS`, it writes raw RGB frames, each after NumPy's letter for
its type. A warning may come between them: `!`, its length in two bytes, and its text.
"""

import json
import math
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ..spec.sizes import GRID
from .inputs import MEMORY_BYTES, REFUSED, BadInput
from .stills import read_still
from .threads import map_frames

_RESAMPLING = {
    "crop": Image.Resampling.LANCZOS,
    "scene": Image.Resampling.BILINEAR,  # The model's controls were scaled in this way.
    "control": Image.Resampling.BILINEAR,
    "levels": Image.Resampling.NEAREST,
}
_MOST_CROPPED = 0.34
_CPU_SECONDS_A_FRAME = 2


def main(seconds: str, *task: str) -> None:
    # The limit on CPU time also ends a child whose server has died.
    frames = int(task[2]) if task else 0
    _limit(resource.RLIMIT_CPU, 4 * int(seconds) + _CPU_SECONDS_A_FRAME * frames)
    _limit(resource.RLIMIT_AS, MEMORY_BYTES)
    _limit(resource.RLIMIT_CORE, 0)
    file = sys.stdin.buffer
    try:
        output = _frames(file, *task) if task else [_probe(file)]
        for data in output:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
    except ImportError:
        raise  # This is a fault of the installation, and says nothing about the file.
    except Exception as error:
        print(f"\n{json.dumps(_explain(error))}", file=sys.stderr)
        sys.exit(REFUSED)


def _probe(file: BinaryIO) -> bytes:
    found: dict[str, Any] = {"kind": "image"}
    picture = read_still(file)
    if picture is None:
        from .tracks import measure_movie

        (picture,) = _video(file, 1, "first")
        list(_video(file, 1, "last"))  # This refuses a file whose end is missing.
        num_frames, fps = measure_movie(file)
        found = {"kind": "video", "num_frames": num_frames, "fps": fps}
    return json.dumps(found | {"width": picture.width, "height": picture.height}).encode()


def _frames(
    file: BinaryIO, width: str, height: str, count: str, keep: str, fit: str, fps: str
) -> Iterator[bytes]:
    still, size = read_still(file), (int(width), int(height))
    as_data = fit in ("control", "levels")
    pictures = [still] if still else _video(file, int(count), keep, as_data, float(fps))

    def fitted(picture: Image.Image) -> tuple[str | None, bytes]:
        if fit == "shrink":
            warning, pixels = None, _shrunk(picture, size)
        else:
            warning = _crop_warning(picture.size, size)
            pixels = np.asarray(ImageOps.fit(picture, size, _RESAMPLING[fit]))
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
    if picture.size == size:
        return np.asarray(picture)
    bands = (band.convert("F").resize(size, Image.Resampling.BICUBIC) for band in picture.split())
    return np.stack([np.asarray(band) for band in bands], axis=-1)


def _video(
    file: BinaryIO, count: int, keep: str, as_data: bool = False, fps: float = 0
) -> Iterator[Image.Image]:
    from .movies import read_movie, sample_movie  # Images need no FFmpeg, which is slow to load.

    if fps:
        return sample_movie(file, count, fps, from_end=keep == "last", as_data=as_data)
    return read_movie(file, count, from_end=keep == "last", as_data=as_data)


def _limit(kind: int, most: int) -> None:
    with suppress(ValueError):  # A lower limit is in force already.
        resource.setrlimit(kind, (most, most))


def _explain(error: Exception) -> str:
    if isinstance(error, BadInput):
        return error.message
    if isinstance(error, MemoryError):
        return f"The file takes over {MEMORY_BYTES >> 30} GiB to decode; send a smaller one"
    cause = getattr(error, "strerror", None) or str(error)
    return f"The file is damaged ({cause[:200]}); copy or export it again"


if __name__ == "__main__":
    main(*sys.argv[1:])
