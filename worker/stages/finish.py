"""The last stage: encode, check, upload and record the result, while the next job denoises."""

import hashlib
import logging
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ...jobs.db.tables import StoredArtifact
from ...jobs.fleet.pace import Pace
from ...jobs.queue.transitions import Result
from ...jobs.settings import Settings
from ...jobs.storage.store import Store
from ...spec.cost import flops
from ...spec.job import VIDEO
from ...spec.recipe import Recipe
from ..faults import FaultHandler
from ..hardware import return_freed_memory
from ..health import Health
from ..leases import Leases
from ..revocable import Revoked
from ..running_job import Attempt, Lease
from . import limits
from .artifacts import Writer, writers_for
from .pipe import Pipe

log = logging.getLogger(__name__)

# No job is claimed while this many batches are being finished. That bounds memory and temporary
# files, and how many jobs a slow store can hold up.
_MOST_BATCHES = 2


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
        max_batch: int,
    ) -> None:
        self._most_jobs = _MOST_BATCHES * max_batch
        self._settings, self._store, self._scratch = settings, store, scratch
        self._leases, self._health, self._faults = leases, health, faults
        self._finishing: set[Lease] = set()
        self._changed = threading.Condition()

    def has_room(self, within: float = 0) -> bool:
        # A thread that hangs after its job was given up must not take a place for ever.
        def room() -> bool:
            return sum(not lease.revoked.is_set() for lease in self._finishing) < self._most_jobs

        with self._changed:
            return self._changed.wait_for(room, within)

    def is_empty(self, within: float = 0) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._finishing, within)

    def start(self, attempt: Attempt, recipe: Recipe) -> Pipe:
        """Begin to write the job's files. Closing the pipe as complete then ends the job."""
        pipe = Pipe(attempt.lease, recipe.decoded_streams)
        with self._changed:
            arguments = attempt, recipe, pipe
            threading.Thread(
                target=self._run, args=arguments, name=attempt.key, daemon=True
            ).start()
            self._finishing.add(attempt.lease)
        return pipe

    def _run(self, attempt: Attempt, recipe: Recipe, pipe: Pipe) -> None:
        lease, succeeded = attempt.lease, False
        writers = writers_for(recipe, lease.claim.card, attempt.prepared_files)
        paths = {
            name: self._scratch / f"{attempt.key}.{_suffix(name, writers)}" for name in writers
        }
        try:
            checks = self._write(attempt, recipe, pipe, writers, paths)
            if pipe.wait_until_closed():
                succeeded = self._deliver(attempt, recipe, writers, paths, checks, pipe.sent_at)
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
            writers.clear()  # A clip's writer holds a decoder's frames.
            return_freed_memory()

    def _write(
        self,
        attempt: Attempt,
        recipe: Recipe,
        pipe: Pipe,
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
        attempt.timings["encode"] = max(attempt.timings["encode"] - pipe.idle_seconds, 0)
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
            output = None
            if video := stored.get(VIDEO):
                output = {"sha256": video["sha256"], "bytes": video["bytes"], "checks": checks}
                output |= recipe.model_dump(include={"width", "height", "num_frames", "fps"})
            timings = {stage: round(seconds, 6) for stage, seconds in attempt.timings.items()}
            record = timings, attempt.warnings, attempt.provenance
            work = flops(recipe, lease.claim.card)
            pace = Pace(work, lease.busy_seconds, time.perf_counter() - decoded_at)
            if self._leases.complete(lease, Result(stored, output, *record), pace):
                self._health.succeeded()
                log.info("%s: succeeded after %.2f s on the ranks", lease.job.id, pace.busy_seconds)
                return True
        self._leases.disown(lease)  # Even an upload that timed out may have landed.
        return False

    def _upload(self, lease: Lease, path: Path, key: str, content_type: str) -> StoredArtifact:
        size = path.stat().st_size
        seconds = limits.transfer_seconds(self._settings, self._store, size)
        with lease.deadline("upload", seconds), ThreadPoolExecutor(1) as hashing:
            digest = hashing.submit(_sha256_of, path)
            with path.open("rb") as file:
                self._store.put(key, file, content_type)
            sha256 = digest.result()
        return StoredArtifact(key=key, sha256=sha256, bytes=size, content_type=content_type)


def _sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _suffix(name: str, writers: dict[str, Writer]) -> str:
    extension = writers[name].extension
    return extension if name == VIDEO else f"{name}.{extension}"
