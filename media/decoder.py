"""The child process in which `inputs.py` decodes a file. The file is its standard input.

With the argument `SECONDS`, it writes the file's kind and size as JSON. With
`SECONDS WIDTH HEIGHT COUNT KEEP`, it writes raw RGB frames.
"""

import json
import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

from PIL import Image, ImageOps

from .inputs import MEMORY_BYTES, REFUSED, BadInput
from .stills import read_still


def main(seconds: str, *task: str) -> None:
    # The limit on CPU time also ends a child whose server has died.
    _limit(resource.RLIMIT_CPU, 4 * int(seconds))
    _limit(resource.RLIMIT_AS, MEMORY_BYTES)
    _limit(resource.RLIMIT_CORE, 0)
    file = sys.stdin.buffer
    try:
        sys.stdout.buffer.write(_frames(file, *task) if task else _probe(file))
    except ImportError:
        raise  # This is a fault of the installation, and says nothing about the file.
    except Exception as error:
        print(_explain(error), end="")
        sys.exit(REFUSED)


def _probe(file: BinaryIO) -> bytes:
    kind, picture = "image", read_still(file)
    if picture is None:
        kind, (picture,) = "video", _video(file, 1, "first")
        list(_video(file, 1, "last"))
    return json.dumps({"kind": kind, "width": picture.width, "height": picture.height}).encode()


def _frames(file: BinaryIO, width: str, height: str, count: str, keep: str) -> bytearray:
    still, pixels = read_still(file), bytearray()
    for picture in [still] if still else _video(file, int(count), keep):
        size = int(width), int(height)
        pixels += ImageOps.fit(picture, size, Image.Resampling.LANCZOS).tobytes()
    return pixels


def _video(file: BinaryIO, count: int, keep: str) -> Iterator[Image.Image]:
    from .movies import read_movie  # Images need no FFmpeg, which is slow to load.

    return read_movie(file, count, from_end=keep == "last")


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
