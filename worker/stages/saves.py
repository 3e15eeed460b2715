"""Saves a half-done job's state beside its steps, and loads the state of an earlier attempt.

Rank 0 writes a state to a temporary file, and a thread here uploads and records it. A save that
fails is logged and costs the job nothing.
"""

import hashlib
import logging
import threading
from contextlib import suppress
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
from ..running_job import Attempt
from . import limits

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.01
_OUTAGE_SECONDS = 10


class Saves:
    """The states of one attempt. Only the replica's loop calls these methods."""

    def __init__(
        self,
        settings: Settings,
        db: Database,
        store: Store,
        group: RankGroup,
        scratch: Path,
        attempt: Attempt,
        recipe: Recipe,
    ) -> None:
        self._settings, self._db, self._store, self._group = settings, db, store, group
        self._scratch, self._attempt, self._lease = scratch, attempt, attempt.lease
        self._chunk_steps = recipe.num_inference_steps
        # A recipe that an earlier release stored lacks today's fields, as its states' digest does.
        stored = recipe.model_dump_json(exclude_unset=True)
        made_for = STATE_VERSION, pin_to(binding_of(group.plan.card)), stored
        self._made_for = hashlib.sha256(repr(made_for).encode()).hexdigest()
        self._earlier: list[SavedState] = []
        if self._lease.job.furthest_step:
            self._earlier = self._lease.retrying(partial(states.of_job, db, self._lease.job.id))
        # A step's state is first written to a file, then sent to the thread, and then recorded.
        self._written = self._sent = self._recorded = 0
        self._sent_at = 0.0
        self._files: set[int] = set()
        self._thread: threading.Thread | None = None
        self._closed = False

    def restore(self, chunk: int) -> Stepped | None:
        """Load the chunk that has just begun, if it and all those before it have a sound state."""
        if chunk >= len(self._earlier):
            return None
        state, path = self._earlier[chunk], self._scratch / f"{self._attempt.key}.earlier"
        try:
            if problem := self._fetch(state, path):
                log.warning("%s: its saved state %s, and is passed over", state.job_id, problem)
                self._earlier = []
                return None
            stepped = self._group.restore(self._attempt.key, path)
        finally:
            path.unlink(missing_ok=True)
        self._written = self._sent = self._recorded = stepped.step
        self._sent_at = self._lease.busy_seconds
        self._attempt.provenance |= {"resumed_at_step": stepped.step, "resumed_from": state.layouts}
        return stepped

    def write(self, step: int) -> None:
        """Have the ranks write their present state. It stays on this machine until a `save`."""
        if step > self._written:
            self._written = step
            self._files.add(step)
            with suppress(OSError):  # The upload then finds no file, and reports that.
                self._part(step).touch()
                self._group.save(self._attempt.key, self._part(step), self._path(step))

    def save_if_due(self, step: int, *, hurry: bool = False) -> None:
        """In a `hurry`, every step is due. Nothing is due while a save is under way."""
        due = self._lease.busy_seconds - self._sent_at >= self._settings.checkpoint_seconds
        if (due or hurry) and not (self._thread and self._thread.is_alive()):
            self.save(step)

    def save(self, step: int) -> None:
        """Begin to store the present state, and the finished chunks that are not stored yet."""
        if step > self._sent:
            self.write(step)
            self._sent, self._sent_at = step, self._lease.busy_seconds
            thread = threading.Thread(target=self._run, args=(step, self._thread), daemon=True)
            with suppress(RuntimeError):  # The process may have run out of threads.
                thread.start()
                self._thread = thread

    def wait(self) -> None:
        """Until every save has ended, or the lease has."""
        while self._thread and self._thread.is_alive():
            self._lease.require_held()
            self._thread.join(_POLL_SECONDS)

    def close(self) -> None:
        self._closed = True
        for step in self._files.copy():
            self._delete(step)

    def _fetch(self, state: SavedState, path: Path) -> str | None:
        """Download a state. Returns what is wrong with it, if anything is."""

        def get() -> str | None:
            seconds = limits.transfer_seconds(self._settings, self._store, state.bytes)
            with self._lease.deadline("input", seconds), path.open("w+b") as file:
                if not self._store.get(state.key, file):
                    return "is not in the store"
                return None if _sha256(file) == state.sha256 else "is damaged"

        if state.made_for != self._made_for:
            return "is of another model, recipe or format"
        try:
            with self._attempt.timing("input"):
                return self._lease.retrying(get, limits.STORE_PATIENCE_SECONDS)
        except StoreBroken as error:
            return f"cannot be read ({error.message})"

    def _run(self, step: int, earlier_save: threading.Thread | None) -> None:
        if earlier_save:
            earlier_save.join()
        size = self._chunk_steps
        finished_chunks = range(self._recorded - self._recorded % size + size, step, size)
        try:
            for each in (*finished_chunks, step):
                while self._part(each).exists() and not self._lease.revoked.wait(_POLL_SECONDS):
                    pass
                self._lease.retrying(partial(self._upload, each), _OUTAGE_SECONDS)
                self._recorded = each
                self._delete(each)
        except Exception as error:
            if not (self._closed or isinstance(error, Revoked)):
                log.warning("%s: step %d was not saved: %s", self._lease.job.id, step, error)
            if step % size:
                self._delete(step)

    def _upload(self, step: int) -> None:
        ticket, provenance = self._lease.ticket, self._attempt.provenance
        layouts = [*provenance.get("resumed_from", ()), provenance["layout"]]
        with self._path(step).open("rb") as file:
            state = SavedState(
                job_id=ticket.job_id,
                chunk=(step - 1) // self._chunk_steps,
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
        """The part goes first, since rank 0 may be about to rename it."""
        with suppress(OSError):
            self._part(step).unlink(missing_ok=True)
            self._path(step).unlink(missing_ok=True)
        self._files.discard(step)

    def _path(self, step: int) -> Path:
        return self._scratch / f"{self._attempt.key}.{step}.state"

    def _part(self, step: int) -> Path:
        return self._path(step).with_suffix(".part")


def _sha256(file: BufferedIOBase) -> str:
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()
