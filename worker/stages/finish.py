"""The last stage: encode, check, upload and record the result, while the next job denoises."""

import hashlib
import logging
import math
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ...jobs.db.tables import StoredArtifact
from ...jobs.fleet.pace import Pace
from ...jobs.queue.transitions import Result
from ...jobs.settings import Settings
from ...jobs.storage.store import Store
from ...spec.cost import flops
from ...spec.job import VIDEO
from ...spec.recipe import Recipe
from ..attempt import Attempt, Lease, Revoked
from ..faults import FaultHandler
from ..hardware import return_freed_memory
from ..health import Health
from ..leases import Leases
from . import limits
from .artifacts import Writer, writers_for

log = logging.getLogger(__name__)

Chunk = NDArray[Any]

# No job is claimed while this many are being finished. That bounds memory and temporary files, and
# how many jobs a slow store can hold up.
_MOST_JOBS = 2


class _Pipe:
    """Carries decoded chunks to the encoder. It may hold a whole clip, so the GPUs never wait."""

    def __init__(self, lease: Lease, streams: Iterable[str]) -> None:
        self._lease = lease
        self._queues = {name: queue.SimpleQueue[Chunk | None]() for name in streams}
        self._whole: set[str] = set()
        self._closed = threading.Event()
        self.streams = {name: self._read(name) for name in self._queues}
        self.complete = False
        self.closed_at = 0.0

    def send(self, stream: str, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            self._lease.require_held()
            self._queues[stream].put(chunk)
        self._whole.add(stream)
        self._queues[stream].put(None)

    def close(self) -> None:
        self.closed_at = time.perf_counter()
        self._closed.set()
        for chunks in self._queues.values():
            chunks.put(None)

    def wait_until_closed(self) -> bool:
        """True if the decoding ended well, and so left the attempt to the finishing stage."""
        self._closed.wait()
        return self.complete

    def _read(self, stream: str) -> Iterator[Chunk]:
        while True:
            with self._lease.deadline("decode", math.inf):  # The rank group times the decoding.
                chunk = self._queues[stream].get()
            if chunk is None:
                break
            self._lease.require_held()
            yield chunk
        if stream not in self._whole:
            raise Revoked


class Finisher:
    """Gives each job a thread, so that a short clip need not wait for a long one's upload."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        leases: Leases,
        health: Health,
        faults: FaultHandler,
        scratch: Path,
    ) -> None:
        self._settings, self._store, self._scratch = settings, store, scratch
        self._leases, self._health, self._faults = leases, health, faults
        self._finishing: set[Lease] = set()
        self._changed = threading.Condition()

    def has_room(self, within: float = 0) -> bool:
        # A thread that hangs after its job was given up must not take a place for ever.
        def room() -> bool:
            return sum(not lease.revoked.is_set() for lease in self._finishing) < _MOST_JOBS

        with self._changed:
            return self._changed.wait_for(room, within)

    def is_empty(self, within: float = 0) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._finishing, within)

    @contextmanager
    def receiving(
        self, attempt: Attempt, recipe: Recipe
    ) -> Iterator[Callable[[str, Iterable[Chunk]], None]]:
        """Yields a function that takes one stream. Unless the block raises, this ends the job."""
        pipe = _Pipe(attempt.lease, recipe.decoded_streams)
        with self._changed:
            arguments = attempt, recipe, pipe
            threading.Thread(
                target=self._run, args=arguments, name=attempt.key, daemon=True
            ).start()
            self._finishing.add(attempt.lease)
        try:
            yield pipe.send
            pipe.complete = True
        finally:
            pipe.close()

    def _run(self, attempt: Attempt, recipe: Recipe, pipe: _Pipe) -> None:
        lease, succeeded = attempt.lease, False
        writers = writers_for(recipe, lease.claim.card)
        paths = {
            name: self._scratch / f"{attempt.key}.{_suffix(name, writers)}" for name in writers
        }
        try:
            checks = self._write(attempt, recipe, pipe, writers, paths)
            if pipe.wait_until_closed():
                succeeded = self._deliver(attempt, recipe, writers, paths, checks, pipe.closed_at)
        except Revoked:
            pass
        except Exception as error:
            self._faults.handle(lease, error, attempt.provenance)
        finally:
            for path in paths.values():
                with suppress(OSError):
                    path.unlink()
            if not succeeded and pipe.wait_until_closed():
                self._leases.charge_rest(lease)
            with self._changed:
                self._finishing.remove(lease)
                self._changed.notify_all()
            return_freed_memory()

    def _write(
        self,
        attempt: Attempt,
        recipe: Recipe,
        pipe: _Pipe,
        writers: dict[str, Writer],
        paths: dict[str, Path],
    ) -> dict[str, Any]:
        """Write and check every file, and return the job's `output.checks`."""
        seconds = limits.encoding_seconds(self._settings, math.prod(recipe.shape))
        checks: dict[str, Any] = {}
        for name, writer in writers.items():
            with attempt.timing("encode"), attempt.lease.deadline("encode", seconds):
                writer.write(paths[name], pipe.streams)
            with attempt.timing("check"), attempt.lease.deadline("check", seconds):
                checks |= writer.check(paths[name])
        return checks

    def _deliver(
        self,
        attempt: Attempt,
        recipe: Recipe,
        writers: dict[str, Writer],
        paths: dict[str, Path],
        checks: dict[str, Any],
        decoded_at: float,
    ) -> bool:
        lease, stored = attempt.lease, {}
        attempt.checked("validity")
        lease.require_held()
        with suppress(Revoked):
            for name, writer in writers.items():
                key = lease.ticket.prefix + _suffix(name, writers)
                upload = partial(self._upload, lease, paths[name], key, writer.content_type)
                with attempt.timing("upload"):
                    stored[name] = lease.retrying(upload, limits.STORE_PATIENCE_SECONDS)
            output = {"sha256": stored[VIDEO]["sha256"], "bytes": stored[VIDEO]["bytes"]}
            output |= recipe.model_dump(include={"width", "height", "num_frames", "fps"})
            timings = {stage: round(seconds, 6) for stage, seconds in attempt.timings.items()}
            record = timings, attempt.warnings, attempt.provenance
            work = flops(recipe, lease.claim.card)
            pace = Pace(work, lease.busy_seconds, time.perf_counter() - decoded_at)
            if self._leases.complete(
                lease, Result(stored, output | {"checks": checks}, *record), pace
            ):
                self._health.succeeded()
                log.info("%s: succeeded after %.2f s on the ranks", lease.job.id, pace.busy_seconds)
                return True
        self._leases.disown(lease)  # Even an upload that timed out may have landed.
        return False

    def _upload(self, lease: Lease, path: Path, key: str, content_type: str) -> StoredArtifact:
        size = path.stat().st_size
        seconds = limits.transfer_seconds(self._settings, self._store, size)
        with lease.deadline("upload", seconds), path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            file.seek(0)
            self._store.put(key, file, content_type)
        return StoredArtifact(key=key, sha256=sha256, bytes=size, content_type=content_type)


def _suffix(name: str, writers: dict[str, Writer]) -> str:
    extension = writers[name].extension
    return extension if name == VIDEO else f"{name}.{extension}"
