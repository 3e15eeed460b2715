"""One attempt at a job: the lease that threads share, and the record that stages pass along."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from ..jobs.queue.scheduling import Claim
from .task import Task


class Lease(Task):
    """A replica's hold on a job. The stages report their progress here for the heartbeat.

    It is revoked once the attempt has ended, or its job was cancelled, deleted or given to another.
    """

    def __init__(self, claim: Claim, gpus: int) -> None:
        super().__init__(claim.job.id)
        self.claim, self.job, self.ticket = claim, claim.job, claim.ticket
        self.step = claim.job.step
        self.step_seconds = 0.0
        """How long the last step took."""
        self.stepped_at = time.monotonic()
        self.reported_gpu_seconds = 0.0
        """What the database has been told so far."""
        self.paused_for: Lease | None = None
        self._gpus = gpus
        # The seconds counted so far and the start of the present span change together.
        self._clock: tuple[float, float | None] = 0.0, None

    @property
    def busy_seconds(self) -> float:
        """How long the job has kept its replica from other jobs, up to this moment."""
        counted, since = self._clock
        return counted + (0 if since is None else time.monotonic() - since)

    @property
    def gpu_seconds(self) -> float:
        return self.busy_seconds * self._gpus

    @contextmanager
    def holding_replica(self) -> Iterator[None]:
        self._clock = self.busy_seconds, time.monotonic()
        try:
            yield
        finally:
            self._clock = self.busy_seconds, None

    def overdue(self) -> str | None:
        """A paused job is stuck behind the other job's stages too."""
        urgent = self.paused_for
        return super().overdue() or (urgent.overdue() if urgent else None)


class Attempt:
    """What the stages record about an attempt. Each adds its part, and passes it on."""

    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self.key = f"{lease.ticket.job_id}-{lease.ticket.attempt}"
        """Names its generation on the ranks, and its temporary files."""
        self.timings: defaultdict[str, float] = defaultdict(float)
        self.warnings: list[str] = []
        self.prepared_files: dict[str, BinaryIO] = {}
        """The artifacts that the prepare stage has made, by name. They have no path to clean up."""
        self.provenance: dict[str, Any] = dict(lease.job.provenance or {})

    def warn(self, *warnings: str) -> None:
        self.warnings = list(dict.fromkeys([*self.warnings, *warnings]))

    def checked(self, name: str) -> None:
        """Record in the provenance that a check has run."""
        self.provenance["checks"] = list(dict.fromkeys([*self.provenance["checks"], name]))

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.timings[stage] += time.perf_counter() - started
