"""The last stage: encode, check, upload and record the result, while the next job denoises."""

import hashlib
import logging
import math
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from numpy.typing import NDArray

from ...jobs.db.database import Database
from ...jobs.db.tables import StoredArtifact
from ...jobs.fleet.pace import Pace
from ...jobs.settings import Settings
from ...jobs.storage.store import Store
from ...spec.cost import flops
from ...spec.fidelity import Fidelity
from ...spec.job import VIDEO, Flag
from ...spec.recipe import Recipe
from ..billing import Billing
from ..faults import FaultHandler
from ..hardware import return_freed_memory
from ..health import ReplicaHealth
from ..leases import Leases
from ..revocable import Revoked
from ..running_job import RunningJob
from . import limits
from .artifacts import ArtifactWriter, writers_for
from .pipe import Pipe, clip_streams
from .uploads import UploadReader

if TYPE_CHECKING:
    from .restyling import Restyling

log = logging.getLogger(__name__)

# No job is claimed while this many times `--max-batch` jobs are being finished. That bounds memory
# and temporary files, and how many jobs a slow store can hold up.
_BACKLOG_FACTOR = 2

References = list[deque[NDArray[Any]]]
Checks = dict[str, Any]


@dataclass(frozen=True)
class _File:
    """One of a job's artifacts, on its way from the writer to the store."""

    writer: ArtifactWriter
    path: Path
    key: str
    """Its key in the store."""


class Finisher:
    """Finishes each job in its own thread, so that no clip waits for another's upload."""

    def __init__(
        self,
        settings: Settings,
        db: Database,
        store: Store,
        leases: Leases,
        billing: Billing,
        health: ReplicaHealth,
        faults: FaultHandler,
        scratch: Path,
        max_batch: int,
    ) -> None:
        self._most_jobs = _BACKLOG_FACTOR * max_batch
        self._settings, self._db, self._store, self._scratch = settings, db, store, scratch
        self._leases, self._billing = leases, billing
        self._health, self._faults = health, faults
        self._finishing: set[RunningJob] = set()
        self._changed = threading.Condition()

    def has_room(self, within: float = 0) -> bool:
        """Return whether another job may be claimed, waiting up to that many seconds for it."""

        def is_below_limit() -> bool:
            # A thread that hangs after its job was given up must not take a place for ever.
            held = [job for job in self._finishing if not job.revoked.is_set()]
            return len(held) < self._most_jobs

        with self._changed:
            return self._changed.wait_for(is_below_limit, within)

    def is_empty(self, within: float = 0) -> bool:
        """Return whether no job is being finished, waiting up to that many seconds for it."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._finishing, within)

    def start(self, job: RunningJob, recipe: Recipe, references: References) -> Pipe:
        """Begin to write the job's files. Closing the pipe as complete then ends the job."""
        pipe = Pipe(job, recipe)
        thread = threading.Thread(
            target=self._run, args=(job, recipe, pipe, references), name=job.key, daemon=True
        )
        with self._changed:
            thread.start()
            self._finishing.add(job)
        return pipe

    def _run(self, job: RunningJob, recipe: Recipe, pipe: Pipe, references: References) -> None:
        files, succeeded = self._files_of(job, recipe), False
        try:
            restylings = self._restylings(job, recipe, references)
            for name, restyling in restylings.items():
                pipe.streams[name] = restyling.finished(pipe.streams[name])
            of_cameras = self._write_cameras(job, recipe, pipe, files) if recipe.views else {}
            rest = [file for name, file in files.items() if name not in of_cameras]
            checks = self._write(job, recipe, pipe, rest)
            scores = [restyling.fidelity for restyling in restylings.values()]
            found = _findings(recipe, checks, list(of_cameras.values()), scores)
            if pipe.wait_until_closed():
                succeeded = self._deliver(job, recipe, files, found, pipe.sent_at)
        except Revoked:
            pass
        except Exception as error:
            self._faults.handle(job, error)
        finally:
            for name in files:
                with suppress(OSError):
                    files[name].path.unlink()
            if not succeeded and pipe.wait_until_closed():
                self._billing.charge_rest(job)
            with self._changed:
                self._finishing.remove(job)
                self._changed.notify_all()
            files.clear()  # A clip's writer holds a decoder's frames.
            return_freed_memory()

    def _restylings(
        self, job: RunningJob, recipe: Recipe, references: References
    ) -> dict[str, "Restyling"]:
        """Return what finishes and scores each camera's frames, by the name of their stream."""
        if not (recipe.transfer or recipe.match_input):
            return {}
        from .restyling import Restyling  # OpenCV is large, and only these jobs need it.

        # The reader has met the same files, and has given their warnings.
        uploads = UploadReader(self._settings, self._db, self._store, job, lambda *_: None)
        cameras = zip(clip_streams(recipe), references, strict=True)
        return {name: Restyling(recipe, thumbnails, uploads) for name, thumbnails in cameras}

    def _files_of(self, job: RunningJob, recipe: Recipe) -> dict[str, _File]:
        files = {}
        for name, writer in writers_for(recipe, job.claim.card, job.prepared_files).items():
            suffix = writer.extension if name == VIDEO else f"{name}.{writer.extension}"
            path = self._scratch / f"{job.key}.{suffix}"
            files[name] = _File(writer, path, key=job.ticket.prefix + suffix)
        return files

    def _write_cameras(
        self, job: RunningJob, recipe: Recipe, pipe: Pipe, files: dict[str, _File]
    ) -> dict[str, Checks]:
        """Write and check each camera's clip in its own thread, and return the checks by name."""
        seconds = self._encoding_seconds(recipe)

        def write(file: _File) -> Checks:
            with job.deadline("encode", seconds):
                file.writer.write(file.path, pipe.streams)
            with job.deadline("check", seconds):
                return file.writer.check(file.path)

        threads = ThreadPoolExecutor(recipe.cameras)
        verdicts = {name: threads.submit(write, files[name]) for name in clip_streams(recipe)}
        # A fault is raised at once. The other threads end when that has closed the pipe.
        threads.shutdown(wait=False)
        with job.timing("encode"):
            for verdict in as_completed(verdicts.values()):
                verdict.result()
        return {name: verdict.result() for name, verdict in verdicts.items()}

    def _encoding_seconds(self, recipe: Recipe) -> float:
        pixels = max(math.prod(recipe.shape), math.prod(recipe.output_size) * recipe.num_frames)
        return limits.encoding_seconds(self._settings, recipe.cameras * pixels)

    def _write(self, job: RunningJob, recipe: Recipe, pipe: Pipe, files: list[_File]) -> Checks:
        """Write and check the files in turn, and return the job's `output.checks`."""
        seconds = self._encoding_seconds(recipe)
        checks: Checks = {}
        with ThreadPoolExecutor(len(files)) as checking:
            verdicts = []
            for file in files:
                with job.timing("encode"), job.deadline("encode", seconds):
                    file.writer.write(file.path, pipe.streams)
                verdicts.append(checking.submit(file.writer.check, file.path))
            with job.timing("check"), job.deadline("check", seconds):
                for verdict in verdicts:
                    checks |= verdict.result()
        job.timings["encode"] = max(job.timings["encode"] - pipe.idle_seconds, 0)
        return checks

    def _deliver(
        self,
        job: RunningJob,
        recipe: Recipe,
        files: dict[str, _File],
        findings: dict[str, Any],
        decoded_at: float,
    ) -> bool:
        """Upload the files and record the result. Return False if the job is no longer ours."""
        job.record_check("validity")
        job.raise_if_revoked()
        with suppress(Revoked):
            stored = {}
            for name, file in files.items():
                upload = partial(self._upload, job, file)
                with job.timing("upload"):
                    stored[name] = job.retrying(upload, limits.STORE_OUTAGE_SECONDS)
            output = None
            if video := stored.get(VIDEO):
                output = {"sha256": video["sha256"], "bytes": video["bytes"], **findings}
                output["width"], output["height"] = recipe.video_size
                output |= recipe.model_dump(include={"num_frames", "fps"})
            work = flops(recipe, job.claim.card)
            pace = Pace(work, job.busy_seconds, time.perf_counter() - decoded_at)
            if self._leases.complete(job, stored, output, pace):
                self._health.record_success()
                log.info("%s: succeeded after %.2f s on the ranks", job.id, pace.busy_seconds)
                return True
        self._leases.disown(job)  # Even an upload that timed out may have landed.
        return False

    def _upload(self, job: RunningJob, file: _File) -> StoredArtifact:
        size, content_type = file.path.stat().st_size, file.writer.content_type
        seconds = limits.transfer_seconds(self._settings, self._store, size)
        with job.deadline("upload", seconds), ThreadPoolExecutor(1) as hashing:
            digest = hashing.submit(_sha256_of, file.path)
            with file.path.open("rb") as content:
                self._store.put(file.key, content, content_type)
            sha256 = digest.result()
        return StoredArtifact(key=file.key, sha256=sha256, bytes=size, content_type=content_type)


def _findings(
    recipe: Recipe, checks: Checks, of_cameras: list[Checks], scores: list[Fidelity | None]
) -> dict[str, Any]:
    """Return the checks and scores in a job's `output`. The worst camera speaks for the job."""
    found: dict[str, Any] = {"checks": checks}
    if known := [fidelity for fidelity in scores if fidelity]:
        worst = min(known, key=lambda own: math.inf if own.score is None else own.score)
        found["fidelity"] = worst.model_dump()
    if not recipe.views:
        return found
    flags = {flag: any(own[flag] for own in of_cameras) for flag in get_args(Flag)}
    width, height = recipe.output_size
    views = {
        view.camera: {
            "width": width,
            "height": height,
            "checks": own,
            "fidelity": fidelity.model_dump() if fidelity else None,
        }
        for view, own, fidelity in zip(recipe.views, of_cameras, scores, strict=True)
    }
    return found | {"checks": checks | flags, "views": views}


def _sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
