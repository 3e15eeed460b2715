"""One attempt at a job, as the replica that holds it sees it."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..jobs.queue.scheduling import Claim

_GPU_STAGES = ("text", "denoise", "decode")


class Revoked(Exception):
    """The attempt is over, so whoever works on it should stop and record nothing."""


class Attempt:
    """Shared by the replica's loop, its leases and its finishing stage."""

    def __init__(self, claim: Claim, gpus: int) -> None:
        self.claim, self.job, self.ticket = claim, claim.job, claim.ticket
        self.step = 0
        self.step_seconds = 0.0
        """How long the last step took."""
        self.timings: defaultdict[str, float] = defaultdict(float)
        self.warnings: list[str] = []
        self.provenance: dict[str, Any] = dict(claim.job.provenance)
        self.over = threading.Event()
        """Set once it has ended here, or its job was cancelled, deleted or given to another."""
        self._gpus = gpus

    @property
    def key(self) -> str:
        """Names its generation on the ranks, and its temporary file."""
        return f"{self.ticket.job_id}-{self.ticket.attempt}"

    @property
    def busy_seconds(self) -> float:
        return sum(self.timings.get(stage, 0) for stage in _GPU_STAGES)

    @property
    def gpu_seconds(self) -> float:
        return self.busy_seconds * self._gpus

    def warn(self, *warnings: str) -> None:
        self.warnings = list(dict.fromkeys([*self.warnings, *warnings]))

    def checked(self, name: str) -> None:
        """Record in the provenance that a check has run."""
        self.provenance["checks"] = [*self.provenance["checks"], name]

    def require_held(self) -> None:
        if self.over.is_set():
            raise Revoked

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.timings[stage] += time.perf_counter() - started
