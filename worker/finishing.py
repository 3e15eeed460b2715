"""From frames to a recorded result: encode, check, upload. The GPU has moved on meanwhile."""

import errno
import hashlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..jobs.errors import StoreAway
from ..jobs.pools import Pace
from ..jobs.storage import Store
from ..jobs.transitions import Result
from ..media.gate import check_clip
from ..media.mp4 import Mp4Writer
from ..spec.recipe import Recipe
from .attempt import Attempt, Revoked
from .health import Health, failure_of
from .leases import Leases, persist

log = logging.getLogger(__name__)

Frames = NDArray[np.uint8]

CHECKS = ["validity"]
"""What every clip passes, by the names that its provenance gives."""

# No job is claimed while this many clips are unfinished. That bounds memory and temporary files,
# and how many jobs a slow store can hold up.
_MOST_CLIPS = 2
# After this long the fault may be ours alone, so another worker gets the job.
_STORE_PATIENCE_SECONDS = 600


def writer_for(recipe: Recipe, path: Path) -> Mp4Writer:
    return Mp4Writer(path, recipe.width, recipe.height, recipe.fps, recipe.crf, recipe.lossless)


def check(recipe: Recipe, path: Path) -> dict[str, Any]:
    return check_clip(path, recipe.width, recipe.height, recipe.num_frames, recipe.fps)


class _Stream:
    """Chunks on their way to the encoder. It may hold a whole clip, so the GPU never waits."""

    def __init__(self) -> None:
        self._chunks: queue.SimpleQueue[Frames | None] = queue.SimpleQueue()
        self.put: Callable[[Frames], None] = self._chunks.put
        self.whole = False
        self.ended_at = 0.0

    def end(self) -> None:
        self.ended_at = time.perf_counter()
        self._chunks.put(None)

    def __iter__(self) -> Iterator[Frames]:
        while (chunk := self._chunks.get()) is not None:
            yield chunk
        if not self.whole:
            raise Revoked


class Finisher:
    """Gives each clip a thread, so that a short one need not wait for a long one's upload."""

    def __init__(self, store: Store, leases: Leases, health: Health, scratch: Path) -> None:
        self._store, self._leases, self._health, self._scratch = store, leases, health, scratch
        self._clips = 0
        self._changed = threading.Condition()

    def has_room(self, within: float = 0) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self._clips < _MOST_CLIPS, within)

    def is_empty(self, within: float = 0) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._clips, within)

    @contextmanager
    def receiving(
        self, attempt: Attempt, recipe: Recipe, work: float
    ) -> Iterator[Callable[[Frames], None]]:
        """Takes frames and later ends the attempt, unless the block raises."""
        stream = _Stream()
        arguments = attempt, recipe, work, stream
        threading.Thread(target=self._run, args=arguments, name=attempt.key, daemon=True).start()
        self._count(+1)
        try:
            yield stream.put
            stream.whole = True
        finally:
            stream.end()

    def _count(self, change: int) -> None:
        with self._changed:
            self._clips += change
            self._changed.notify_all()

    def _run(self, attempt: Attempt, recipe: Recipe, work: float, stream: _Stream) -> None:
        path = self._scratch / f"{attempt.key}.mp4"
        try:
            output = _make_clip(attempt, recipe, stream, path)
            self._deliver(attempt, path, output, work, stream.ended_at)
        except Revoked:
            pass
        except Exception as error:
            if cause := _no_fault_of_the_job(error):
                self._health.doubt(cause)
                self._leases.hand_back(attempt, cause)
            else:
                self._health.failed(attempt.job.id)
                self._leases.fail(attempt, failure_of(error), retry=True)
        finally:
            path.unlink(missing_ok=True)
            self._count(-1)

    def _deliver(
        self, attempt: Attempt, path: Path, output: dict[str, Any], work: float, decoded_at: float
    ) -> None:
        key = f"{attempt.ticket.prefix}mp4"

        def upload() -> None:
            with path.open("rb") as file:
                self._store.put(key, file, "video/mp4")

        attempt.require_held()
        try:
            with attempt.timing("upload"):
                persist(attempt, upload, _STORE_PATIENCE_SECONDS)
        except Revoked:
            return self._leases.disown(attempt)  # A request that timed out may still have landed.
        timings = {stage: round(seconds, 6) for stage, seconds in attempt.timings.items()}
        result = Result(key, output, timings, attempt.warnings, attempt.provenance)
        pace = Pace(work, attempt.busy_seconds, time.perf_counter() - decoded_at)
        if self._leases.complete(attempt, result, pace):
            self._health.succeeded()
            log.info("%s: succeeded after %.2f s on the ranks", attempt.job.id, pace.busy_seconds)
        else:
            self._leases.disown(attempt)


def _make_clip(
    attempt: Attempt, recipe: Recipe, chunks: Iterable[Frames], path: Path
) -> dict[str, Any]:
    """Write and check the file, and return the job's `output`."""
    with attempt.timing("encode"), writer_for(recipe, path) as writer:
        for chunk in chunks:
            attempt.require_held()
            writer.write(chunk)
    with attempt.timing("check"), path.open("rb") as file:
        checks = check(recipe, path)
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    shape = recipe.model_dump(include={"width", "height", "num_frames", "fps"})
    return {"sha256": sha256, "bytes": path.stat().st_size, **shape, "checks": checks}


def _no_fault_of_the_job(error: Exception) -> str | None:
    if isinstance(error, StoreAway):
        return error.message
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "The disk for temporary files is full"
    return None
