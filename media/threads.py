"""Spreads the work on a clip's frames over the cores that this process may use."""

import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

from . import cgroup

Frame = TypeVar("Frame")
Result = TypeVar("Result")

_PIXELS_AHEAD = 16 * 1920 * 1080


def usable_cores() -> int:
    """Count the cores that this process is bound to, within its cgroup's CPU limit."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    for quota, period in cgroup.limits("cpu.max"):
        cores = min(cores, math.ceil(quota / period))
    return cores


THREADS = min(usable_cores(), 16)
# A process has one pool, so clips that are read at the same time share its cores.
_POOL = ThreadPoolExecutor(THREADS, "frames")


def map_frames(
    work: Callable[[Frame], Result], frames: Iterable[Frame], pixels: Callable[[Frame], int]
) -> Generator[Result, None, None]:
    """Apply `work` to several frames at once, and yield the results in order.

    It takes at most one frame ahead for each thread, and fewer if they have many `pixels`.
    """
    pending = deque[Future[Result]]()
    try:
        for frame in frames:
            most_ahead = min(THREADS, _PIXELS_AHEAD // pixels(frame))
            pending.append(_POOL.submit(work, frame))
            while pending and (len(pending) > most_ahead or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # Work that has begun must end, since the caller may next read the same file itself.
        wait([unwanted for unwanted in pending if not unwanted.cancel()])
