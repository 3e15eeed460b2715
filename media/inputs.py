"""Users' images and videos, decoded in a child process.

A file may crash a decoder, hang it or unpack to gigabytes. So the child has limits on time and
memory, and is given the open file and no path.
"""

import json
import os
import signal
import subprocess
from dataclasses import dataclass
from typing import IO, Literal

import numpy as np
from numpy.typing import NDArray

from ..processes import python_command, python_path
from ..spec.errors import InvalidRequest

MAX_PIXELS = 80_000_000
MEMORY_BYTES = 4 << 30
PROBE_SECONDS = 60
READ_SECONDS = 600
REFUSED = 3
"""The child's exit status when it has written why it will not take the file."""
# Other signals come from outside, as when the node shuts down, and say nothing of the file.
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)

Keep = Literal["first", "last"]


class BadInput(InvalidRequest):
    code = "invalid_input"


@dataclass(frozen=True)
class Probe:
    kind: Literal["image", "video"]
    width: int
    """The width that a player shows: after any rotation, and in square pixels."""
    height: int


def probe(file: IO[bytes]) -> Probe:
    """The file's kind and size. Raises `BadInput` unless the image, or both ends, decode."""
    return Probe(**json.loads(_in_child(file, PROBE_SECONDS)))


def read_frames(
    file: IO[bytes], width: int, height: int, count: int, keep: Keep = "first"
) -> NDArray[np.uint8]:
    """Frames cropped to fit, as `[count, height, width, 3]`. A short file gives fewer."""
    pixels = _in_child(file, READ_SECONDS, width, height, count, keep)
    return np.frombuffer(pixels, np.uint8).reshape(-1, height, width, 3)


def _in_child(file: IO[bytes], seconds: int, *task: object) -> bytes:
    os.lseek(file.fileno(), 0, os.SEEK_SET)
    try:
        child = subprocess.run(
            python_command(f"{__package__}.decoder", seconds, *task),
            stdin=file,
            capture_output=True,
            timeout=seconds,
            env=_environment(),
            start_new_session=True,  # Ctrl-C is for the server to handle.
        )
    except subprocess.TimeoutExpired:
        raise BadInput(
            f"The file takes over {seconds} s to decode; send a shorter or smaller one"
        ) from None
    if child.returncode == REFUSED:
        raise BadInput(child.stdout.decode())
    if -child.returncode in _CRASHES:
        raise BadInput("The file crashed its decoder; save it again as PNG, JPEG or H.264 MP4")
    if child.returncode:
        log = child.stderr.decode(errors="replace")
        raise RuntimeError(f"The decoder ended with status {child.returncode}: {log}")
    return child.stdout


def _environment() -> dict[str, str]:
    """The child's environment, which holds none of the server's keys and URLs."""
    kept = {name: value for name, value in os.environ.items() if name.startswith(("LD_", "DYLD_"))}
    return kept | python_path() | {"OPENBLAS_NUM_THREADS": "1"}
