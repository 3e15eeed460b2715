"""From frames to a recorded result: encode, check, upload. The GPU has moved on meanwhile."""

import errno
import hashlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...jobs.errors import StoreAway
from ...jobs.fleet.pace import Pace
from ...jobs.queue.transitions import Result
from ...jobs.storage.store import Store
from ...media.mp4 import Sound
from ...spec.recipe import Recipe
from ..attempt import Attempt, Revoked
from ..hardware import return_freed_memory
from ..health import Health, failure_of
from ..leases import Leases, persist
from . import clips
from .clips import Frames

log = logging.getLogger(__name__)

# No job is claimed while this many clips are unfinished. That bounds memory and temporary files,
# and how many jobs a slow store can hold up.
_MOST_CLIPS = 2
# After this long the fault may be ours alone, so another worker gets the job.
STORE_PATIENCE_SECONDS = 600


class _Stream:
    """Chunks on their way to the encoder. It may hold a whole clip, so the GPU never waits."""

    def __init__(self, attempt: Attempt, sound: Sound | None) -> None:
        self.sound, self._attempt = sound, attempt
        self._chunks: queue.SimpleQueue[Frames | None] = queue.SimpleQueue()
        self.put: Callable[[Frames], None] = self._chunks.put
        self.whole = False
        self.ended_at = 0.0

    def end(self) -> None:
        self.ended_at = time.perf_counter()
        self._chunks.put(None)

    def __iter__(self) -> Iterator[Frames]:
        while (chunk := self._chunks.get()) is not None:
            self._attempt.require_held()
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
        self, attempt: Attempt, recipe: Recipe, work: float, sound: Sound | None = None
    ) -> Iterator[Callable[[Frames], None]]:
        """Takes frames and later ends the attempt, unless the block raises."""
        stream = _Stream(attempt, sound)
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
        extension, media_type = clips.format_of(recipe)
        path = self._scratch / f"{attempt.key}.{extension}"
        try:
            output = _make_clip(attempt, recipe, stream, path)
            self._deliver(attempt, path, media_type, output, work, stream.ended_at)
        except Revoked:
            pass
        except Exception as error:
            if cause := no_fault_of_the_job(error):
                self._health.doubt(cause)
                self._leases.hand_back(attempt, cause)
            else:
                self._health.failed(attempt.job.id)
                self._leases.fail(attempt, failure_of(error, attempt.job.id), retry=True)
        finally:
            path.unlink(missing_ok=True)
            self._count(-1)
            return_freed_memory()

    def _deliver(
        self,
        attempt: Attempt,
        path: Path,
        media_type: str,
        output: dict[str, Any],
        work: float,
        decoded_at: float,
    ) -> None:
        key = attempt.ticket.prefix + path.suffix.lstrip(".")

        def upload() -> None:
            with path.open("rb") as file:
                self._store.put(key, file, media_type)

        attempt.require_held()
        try:
            with attempt.timing("upload"):
                persist(attempt, upload, STORE_PATIENCE_SECONDS)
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


def _make_clip(attempt: Attempt, recipe: Recipe, stream: _Stream, path: Path) -> dict[str, Any]:
    """Write and check the file, and return the job's `output`."""
    with attempt.timing("encode"):
        clips.write(recipe, path, stream, stream.sound)
    with attempt.timing("check"), path.open("rb") as file:
        checks = clips.check(recipe, path, stream.sound)
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    attempt.checked("validity")
    shape = recipe.model_dump(include={"width", "height", "num_frames", "fps"})
    return {"sha256": sha256, "bytes": path.stat().st_size, **shape, "checks": checks}


def no_fault_of_the_job(error: Exception) -> str | None:
    if isinstance(error, StoreAway):
        return error.message
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return "The disk for temporary files is full"
    return None
