"""Saves a half-done job's state beside its steps, and loads the state of an earlier attempt.

Rank 0 writes a state to a temporary file, and a thread here uploads and records it. A save that
fails is logged and costs the job nothing.
"""

import hashlib
import logging
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from io import BufferedIOBase
from pathlib import Path

from ...jobs.db.database import Database
from ...jobs.errors import StoreBroken
from ...jobs.queue import transitions
from ...jobs.settings import Settings
from ...jobs.storage import states
from ...jobs.storage.states import SavedState
from ...jobs.storage.store import Store
from ...spec.binding import binding_of, pin_to
from ...spec.recipe import STATE_VERSION, Recipe
from ..ranks.group import RankGroup
from ..ranks.messages import Stepped
from ..revocable import Revoked
from ..running_job import RunningJob
from . import limits

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.01
_OUTAGE_SECONDS = 10


@dataclass(frozen=True)
class SaveTarget:
    """Where a replica's states are written, stored and recorded."""

    settings: Settings
    db: Database
    store: Store
    scratch: Path


class Saves:
    """The saved states of one job. Only the replica's loop calls these methods."""

    def __init__(
        self, target: SaveTarget, group: RankGroup, job: RunningJob, recipe: Recipe
    ) -> None:
        self._settings, self._db = target.settings, target.db
        self._store, self._scratch = target.store, target.scratch
        self._group, self._job = group, job
        self._chunk_steps = recipe.num_inference_steps
        self._state_steps = recipe.num_inference_steps * recipe.chunks_per_state
        self._earlier_path = self._scratch / f"{job.key}.earlier"
        # Unset fields are left out, so that the digest of an earlier release's recipe is unchanged.
        stored = recipe.model_dump_json(exclude_unset=True)
        made_for = STATE_VERSION, pin_to(binding_of(group.plan.card)), stored
        self._made_for = hashlib.sha256(repr(made_for).encode()).hexdigest()
        self._earlier: list[SavedState] = []
        if job.record.furthest_step:
            self._earlier = job.retrying(partial(states.of_job, self._db, job.id))
        # These are the latest steps whose states were written to a file, sent to the thread that
        # uploads them, and recorded in the database.
        self._written = self._sent = self._recorded = 0
        self._sent_at = 0.0
        """The job's `busy_seconds` when the latest save began."""
        self._steps_on_disk: set[int] = set()
        self._thread: threading.Thread | None = None
        self._closed = False

    def restore(self, chunk: int) -> Stepped | None:
        """Load the chunk that has just begun, if it and all those before it have a sound state."""
        first_step, path = chunk * self._chunk_steps, self._earlier_path
        number, steps_into_state = divmod(first_step, self._state_steps)
        if number >= len(self._earlier) or self._earlier[number].step <= first_step:
            return None
        state = self._earlier[number]
        if not steps_into_state and (problem := self._fetch(state, path)):
            log.warning("%s: its saved state %s, and is passed over", state.job_id, problem)
            self._earlier = []
            path.unlink(missing_ok=True)
            return None
        stepped = self._group.restore(self._job.key, path)
        if stepped.step == state.step:  # Until then, the file holds later chunks too.
            path.unlink(missing_ok=True)
        self._written = self._sent = self._recorded = stepped.step
        self._sent_at = self._job.busy_seconds
        self._job.record_resumption(stepped.step, state.layouts)
        return stepped

    def write(self, step: int) -> None:
        """Have the ranks write their present state. It stays on this machine until a `save`."""
        if step > self._written:
            self._written = step
            self._steps_on_disk.add(step)
            with suppress(OSError):  # The upload then finds no file, and reports that.
                self._part(step).touch()
                self._group.save(self._job.key, self._part(step), self._path(step))

    def save_if_due(self, step: int, *, hurry: bool = False) -> None:
        """Begin a save if one is due and none is under way. With `hurry`, one is always due."""
        due = self._job.busy_seconds - self._sent_at >= self._settings.checkpoint_seconds
        if (due or hurry) and not (self._thread and self._thread.is_alive()):
            self.save(step)

    def save(self, step: int) -> None:
        """Begin to store the present state, and the finished chunks that are not stored yet."""
        if step > self._sent:
            self.write(step)
            self._sent, self._sent_at = step, self._job.busy_seconds
            thread = threading.Thread(target=self._run, args=(step, self._thread), daemon=True)
            with suppress(RuntimeError):  # The process may have run out of threads.
                thread.start()
                self._thread = thread

    def wait(self) -> None:
        """Wait until every save has ended, or raise `Revoked` if the job is revoked first."""
        while self._thread and self._thread.is_alive():
            self._job.raise_if_revoked()
            self._thread.join(_POLL_SECONDS)

    def close(self) -> None:
        """Delete the files of states that are not stored yet."""
        self._closed = True
        with suppress(OSError):
            self._earlier_path.unlink(missing_ok=True)
        for step in self._steps_on_disk.copy():
            self._delete(step)

    def _fetch(self, state: SavedState, path: Path) -> str | None:
        """Download a state, and return what is wrong with it, if anything is."""

        def get() -> str | None:
            seconds = limits.transfer_seconds(self._settings, self._store, state.bytes)
            with self._job.deadline("input", seconds), path.open("w+b") as file:
                if not self._store.get(state.key, file):
                    return "is not in the store"
                return None if _sha256(file) == state.sha256 else "is damaged"

        if state.made_for != self._made_for:
            return "is of another model, recipe or format"
        try:
            with self._job.timing("input"):
                return self._job.retrying(get, limits.STORE_OUTAGE_SECONDS)
        except StoreBroken as error:
            return f"cannot be read ({error.message})"

    def _run(self, step: int, earlier_save: threading.Thread | None) -> None:
        """Upload the state of this step, after those of the chunks that ended since the last
        save."""
        if earlier_save:
            earlier_save.join()
        size = self._state_steps
        first_unsaved_end = (self._recorded // size + 1) * size
        chunk_ends = range(first_unsaved_end, step, size)
        try:
            for pending in (*chunk_ends, step):
                self._wait_until_written(pending)
                self._job.retrying(partial(self._upload, pending), _OUTAGE_SECONDS)
                self._recorded = pending
                self._delete(pending)
        except Exception as error:
            if not (self._closed or isinstance(error, Revoked)):
                log.warning("%s: step %d was not saved: %s", self._job.id, step, error)
            if step % size:  # The file of a chunk's end is kept for the next save.
                self._delete(step)

    def _wait_until_written(self, step: int) -> None:
        while self._part(step).exists():
            if self._job.revoked.wait(_POLL_SECONDS):
                return

    def _upload(self, step: int) -> None:
        ticket, provenance = self._job.ticket, self._job.provenance
        layouts = [*provenance.resumed_from, provenance.layout]
        with self._path(step).open("rb") as file:
            state = SavedState(
                job_id=ticket.job_id,
                chunk=(step - 1) // self._state_steps,
                step=step,
                attempt=ticket.attempt,
                layouts=list(dict.fromkeys(layouts)),
                made_for=self._made_for,
                sha256=_sha256(file),
                bytes=file.tell(),
            )
            if not transitions.begin_save(self._db, ticket):
                raise Revoked
            file.seek(0)
            self._store.put(state.key, file, "application/octet-stream")
        if not transitions.save(self._db, state):
            raise Revoked

    def _delete(self, step: int) -> None:
        """Delete a step's files. The part goes first, since rank 0 may be about to rename it."""
        with suppress(OSError):
            self._part(step).unlink(missing_ok=True)
            self._path(step).unlink(missing_ok=True)
        self._steps_on_disk.discard(step)

    def _path(self, step: int) -> Path:
        return self._scratch / f"{self._job.key}.{step}.state"

    def _part(self, step: int) -> Path:
        return self._path(step).with_suffix(".part")


def _sha256(file: BufferedIOBase) -> str:
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()
