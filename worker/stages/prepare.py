"""The first stage: resolve a job's recipe, and start to read its inputs. It needs no GPU.

While a job is about to end, the inputs of those that should come next are read ahead. That claims
nothing, so those jobs stay free for any replica, and a wrong guess costs only CPU time.
"""

import math
import threading
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue

from ...jobs.db.database import Database
from ...jobs.db.texts import TextStore
from ...jobs.outages import Outage
from ...jobs.queue.recipes import recipe_for, recipe_of
from ...jobs.queue.scheduling import Claim
from ...jobs.queue.sharing import may_share
from ...jobs.queue.upcoming import upcoming_with_inputs
from ...jobs.settings import Settings
from ...jobs.storage.store import Store
from ...spec.admission import fits, size_of_job
from ...spec.errors import InvalidRequest
from ...spec.recipe import Recipe
from ..faults import NeedsLargerReplica
from ..running_job import RunningJob
from .reader import Reader

LEAD_SECONDS = 3
"""The seconds of denoising that a job has left when reading ahead begins."""
_KEPT_SECONDS = 60
_MOST_BYTES_AHEAD = 2 << 30


class Preparer:
    """Prepares jobs for all of a worker's replicas, since any of them may claim a job read
    ahead."""

    def __init__(
        self, settings: Settings, db: Database, store: Store, scratch: Path, max_batch: int
    ) -> None:
        self._db, self._texts, self._max_batch = db, TextStore(db), max_batch
        self._new_reader = partial(Reader, settings, db, store, scratch)
        self.readers: dict[str, Reader] = {}
        """The readers that were started ahead of their jobs' claims, by job id."""
        self.ending_soon = SimpleQueue[Claim | None]()
        """The claims of jobs that will end soon. Each asks for a pass, and None ends the thread."""
        self._thread = threading.Thread(target=self._run, name="read ahead", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self.ending_soon.put(None)

    def prepare(self, job: RunningJob) -> Reader:
        """Resolve the job's recipe, and return a reader that has begun to read its inputs."""
        claim = job.claim
        ahead = self.readers.pop(job.id, None)
        with ExitStack() as unused:
            if ahead:
                unused.callback(ahead.close)
            recipe = job.retrying(partial(recipe_of, self._db, self._texts, claim))
            job.warn(*(job.record.intake_warnings or ()), *recipe.warnings)
            job.record_geometry(recipe)
            # A job that was accepted before its pool had a model is measured only now.
            size = size_of_job(claim.card.architecture, recipe)
            if claim.size_limit and not fits(size, claim.size_limit):
                raise NeedsLargerReplica("It needs a larger replica than this one")
            # A fault from before the claim may have passed, so it is not held against the job.
            if ahead and ahead.recipe == recipe and not ahead.has_failed:
                unused.pop_all()
                # A saved state's digest depends on which fields the stored recipe has set.
                ahead.recipe = recipe
                return ahead
        if recipe.inputs and self._max_batch > 1 and may_share(job.record):
            # Otherwise the inputs of the jobs that join this one would be read one after another.
            self.expect_claim_after(claim)
        return self._new_reader(job.id, recipe)

    def expect_claim_after(self, claim: Claim) -> None:
        """Say that a replica will soon claim again. This never waits."""
        self.ending_soon.put(claim)

    def read_ahead(self, ending: Claim) -> None:
        """Start readers for the jobs that should follow this one, and close those of any others."""
        jobs = upcoming_with_inputs(self._db, ending.job.pool, LEAD_SECONDS, self._max_batch)
        self._keep_only({job.id for job in jobs})
        for job in jobs:
            if job.id not in self.readers:
                with suppress(InvalidRequest):  # Its claim will fail it with this error.
                    recipe = recipe_for(self._db, self._texts, job, ending.card)
                    held = [reader.recipe for reader in list(self.readers.values())]
                    if sum(map(_chunk_bytes, [recipe, *held])) <= _MOST_BYTES_AHEAD:
                        self.readers[job.id] = self._new_reader(job.id, recipe)

    def _run(self) -> None:
        outage = Outage("Reading ahead")
        while True:
            try:
                ending = self.ending_soon.get(timeout=_KEPT_SECONDS)
            except Empty:
                self._keep_only(set())
                continue
            if ending is None:
                self._keep_only(set())
                return
            with outage.tolerated():
                self.read_ahead(ending)

    def _keep_only(self, job_ids: set[str]) -> None:
        for job_id in set(self.readers) - job_ids:
            if reader := self.readers.pop(job_id, None):
                reader.close()


def _chunk_bytes(recipe: Recipe) -> int:
    return sum(3 * source.frames * math.prod(source.size) for source in recipe.inputs.values())
