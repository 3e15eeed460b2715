"""One attempt at a job: the lease that threads share, and the record that stages pass along."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from ..jobs.queue.scheduling import Claim
from .revocable import Task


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
        self.waits_for: Lease | None = None
        """Another job of its replica, while the replica's loop works on that one."""
        self._gpus = gpus
        # The seconds counted so far, and the start and share of the present span change together.
        self._clock = 0.0, 0.0, 0.0

    @property
    def busy_seconds(self) -> float:
        """How long the job has kept its replica from other jobs, up to this moment."""
        counted, since, share = self._clock
        return counted + share * (time.monotonic() - since)

    @property
    def gpu_seconds(self) -> float:
        return self.busy_seconds * self._gpus

    @contextmanager
    def holding_replica(self, share: float = 1) -> Iterator[None]:
        """Count that share of the block's time. An inner block's share replaces an outer one's."""
        outer = self._clock[2]
        self._clock = self.busy_seconds, time.monotonic(), share
        try:
            yield
        finally:
            self._clock = self.busy_seconds, time.monotonic(), outer

    def overdue(self) -> str | None:
        """A job that waits for another is stuck behind that one's stages too."""
        other = self.waits_for
        return super().overdue() or (Task.overdue(other) if other else None)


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
