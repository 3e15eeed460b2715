"""Users' images and videos, decoded in a child process.

A file may crash a decoder, hang it or unpack to gigabytes. So the child has limits on time and
memory, and is given the open file and no path.
"""

import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from typing import IO, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ..processes import python_command, python_path
from ..spec.errors import InvalidRequest
from ..spec.frames import Conversion, Pixels
from ..spec.sizes import Fit

MAX_PIXELS = 80_000_000
MEMORY_BYTES = 4 << 30
PROBE_SECONDS = 60
READ_SECONDS = 600
REFUSED = 3
"""The child's exit status when the last line of its log says why it will not take the file."""
AHEAD = "--ahead"
"""The flag of a child that has time to load its libraries before it gets a file."""
# Other signals come from outside, as when the node shuts down, and say nothing of the file.
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)
_PIPE_BYTES = 1 << 20

Keep = Literal["first", "last"]


class BadInput(InvalidRequest):
    code = "invalid_input"


@dataclass(frozen=True)
class Probe:
    kind: Literal["image", "video"]
    width: int
    """The width that a player shows: after any rotation, and in square pixels."""
    height: int
    num_frames: int = field(default=1, compare=False)
    """Counted from the container's packets, so decoding may give a few less."""
    fps: float | None = field(default=None, compare=False)
    """None for an image, and for numbered frames, which have no rate of their own."""
    pixels: Pixels = field(default="color", compare=False)


@dataclass(frozen=True)
class ReadTask:
    """What the child is asked to read. `stream_frames` explains the fields."""

    width: int
    height: int
    count: int
    keep: Keep
    fit: Fit
    fps: float | None
    whole: bool
    conversion: Conversion | None
    depth_range: tuple[float, float] | None


class _Child(NamedTuple):
    """A decoder that waits for its one task and file, which it gets through `socket`."""

    process: subprocess.Popen[bytes]
    socket: socket.socket
    log: IO[bytes]

    @classmethod
    def start(cls, *flags: str) -> Self:
        log = tempfile.TemporaryFile()  # noqa: SIM115, as whoever uses the child closes it
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                python_command(f"{__package__}.decoder", *flags),
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE,
                stderr=log,
                env=_environment(),
                start_new_session=True,  # Ctrl-C is for the server to handle.
            )
        return cls(process, ours, log)


class SpareDecoder:
    """Starts each decoder ahead of its file, which saves a quarter of a second of imports.

    It is off until `keep_ready`. A spare exits by itself once this process has.
    """

    def __init__(self) -> None:
        self._child: _Child | None = None
        self._lock = threading.Lock()

    def keep_ready(self) -> None:
        with self._lock:
            self._child = self._child or _Child.start(AHEAD)

    def take(self) -> _Child | None:
        """Return the spare if there is a live one, and start the next."""
        with self._lock:
            taken = self._child
            if taken is None:
                return None
            self._child = _Child.start(AHEAD)
        return taken if taken.process.poll() is None else None


SPARE = SpareDecoder()


def probe(file: IO[bytes]) -> Probe:
    """Return the file's kind and size. Raises `BadInput` unless the image, or both ends, decode."""
    with _child(file, PROBE_SECONDS) as read:
        return Probe(**json.loads(read(-1)))


def read_frames(
    file: IO[bytes], width: int, height: int, count: int, keep: Keep = "first"
) -> NDArray[np.uint8]:
    """Return frames cropped to fit, as `[count, height, width, 3]`. A short file gives fewer."""
    return np.stack(list(stream_frames(file, width, height, count, keep)))


def stream_frames(
    file: IO[bytes],
    width: int,
    height: int,
    count: int,
    keep: Keep = "first",
    fit: Fit = "crop",
    warn: Callable[[str], None] = lambda _: None,
    fps: float | None = None,
    *,
    whole: bool = False,
    conversion: Conversion | None = None,
    depth_range: tuple[float, float] | None = None,
) -> Generator[NDArray[Any], None, None]:
    """Yield up to `count` frames of `[height, width, 3]`, decoding each when it is asked for.

    They are uint8, or float32 from 0 to 255 if `shrink`, `cubic_image` or `depth` scaled them.
    `warn` gets the rest of a sentence that starts with the input's name. With `fps`, a video is
    sampled at that rate. Otherwise its frames come as they are stored. With `whole`, the picture is
    stretched and not cropped. A `conversion` turns the file's own numbers into a control or a mask.
    """
    task = ReadTask(width, height, count, keep, fit, fps, whole, conversion, depth_range)
    with _child(file, READ_SECONDS, task) as read:
        while code := read(1):
            if code == b"!":
                warn(read(int.from_bytes(read(2))).decode())
                continue
            dtype = np.dtype({b"B": np.uint8, b"f": np.float32}[code])
            pixels = read(height * width * 3 * dtype.itemsize)
            yield np.frombuffer(pixels, dtype).reshape(height, width, 3)


@contextmanager
def _child(
    file: IO[bytes], seconds: int, task: ReadTask | None = None
) -> Iterator[Callable[[int], bytes]]:
    """Yields a function that reads that many bytes of the child's output, or all of it for -1.

    Each read may take `seconds`. One that meets the end raises the child's error, if it had one.
    """
    os.lseek(file.fileno(), 0, os.SEEK_SET)
    child, socket_to_child, log = (SPARE.take() if task else None) or _Child.start()
    with log, child:
        # If the child has died, reading its output reports that.
        with socket_to_child, suppress(ConnectionError):
            socket.send_fds(
                socket_to_child,
                [json.dumps([seconds, task and asdict(task)]).encode()],
                [file.fileno()],
            )
        assert child.stdout is not None
        _widen(child.stdout)

        def read(size: int) -> bytes:
            assert child.stdout is not None
            started, timer = time.monotonic(), threading.Timer(seconds, child.kill)
            timer.daemon = True
            timer.start()
            data = child.stdout.read(size)
            status = 0 if len(data) == size else child.wait()
            timer.cancel()
            if status and time.monotonic() - started >= seconds:
                raise BadInput(
                    f"The file takes over {seconds} s to decode; send a shorter or smaller one"
                )
            if status:
                log.seek(0)
                raise _error(status, log.read().decode(errors="replace"))
            return data

        try:
            yield read
        finally:
            child.kill()


def _widen(pipe: IO[bytes]) -> None:
    """Let a pipe hold more than 64 KiB, so that a frame passes in a few turns of each process."""
    if sys.platform == "linux":
        with suppress(PermissionError):  # The system limits the size of a user's pipes.
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


def _error(status: int, log: str) -> Exception:
    if status == REFUSED:
        return BadInput(json.loads(log.splitlines()[-1]))
    if -status in _CRASHES:
        return BadInput("The file crashed its decoder; save it again as PNG, JPEG or H.264 MP4")
    return RuntimeError(f"The decoder ended with status {status}: {log}")


def _environment() -> dict[str, str]:
    """Return the child's environment, which holds none of the server's keys and URLs."""
    kept = {name: value for name, value in os.environ.items() if name.startswith(("LD_", "DYLD_"))}
    # An arena for each thread would take a quarter of the child's limit on memory.
    return kept | python_path() | {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
