"""A job from its claim to the end of that attempt, as all of a replica's threads see it."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

from ..jobs.queue.scheduling import Claim
from ..media.gate import EarlyDecoder
from ..spec.geometry import Geometry
from ..spec.job import Provenance
from ..spec.recipe import Recipe
from .ranks.bookings import Booking
from .ranks.messages import Stepped
from .revocable import Revocable


class PreparedClip(NamedTuple):
    """An artifact that the prepare stage has written, and has decoded for the gate meanwhile."""

    file: BinaryIO
    decoded: EarlyDecoder


class _Span(NamedTuple):
    """A stretch of time in which a job has a fixed share of its replica."""

    earlier_seconds: float
    started_at: float
    share: float


class RunningJob(Revocable):
    """One attempt at a job. The stages record their progress here, and the heartbeat reports it.

    It is revoked once the attempt has ended, or the job was cancelled, deleted or given to another
    replica.
    """

    def __init__(self, claim: Claim, provenance: Provenance, gpus: int) -> None:
        super().__init__(claim.job.id)
        self.claim = claim
        self.record = claim.job
        """The job's row as it was at the claim."""
        self.ticket = claim.ticket
        self.key = f"{self.id}-{self.ticket.attempt}"
        """The name of this attempt on the ranks, and of its temporary files."""
        self.provenance = provenance
        self.warnings: list[str] = []
        self.timings: defaultdict[str, float] = defaultdict(float)
        self.prepared_files: dict[str, PreparedClip] = {}
        """The artifacts that the prepare stage has made, by name. They have no path to clean up."""
        self.step = claim.job.step
        """The progress that the heartbeat reports."""
        self.step_seconds = 0.0
        """How long the last step took."""
        self.stepped_at = time.monotonic()
        self.reported_gpu_seconds = 0.0
        """The charge that the database has been told of so far."""
        self.owed_seconds = 0.0
        """How long it may run before it is paused again, so that it cannot be starved."""
        self.waits_for: RunningJob | None = None
        """The job that the replica's loop is working on, which may be another."""
        self.booking: Booking | None = None
        """The hold of a wide job on other replicas' ranks."""
        self._gpus = gpus
        # This is one value, so that other threads never read half of a change.
        self._span = _Span(earlier_seconds=0, started_at=0, share=0)

    @property
    def busy_seconds(self) -> float:
        """How long the job has kept its replica from other jobs, up to this moment."""
        span = self._span
        return span.earlier_seconds + span.share * (time.monotonic() - span.started_at)

    @property
    def gpu_seconds(self) -> float:
        borrowed = self.booking.gpu_seconds if self.booking else 0
        return self.busy_seconds * self._gpus + borrowed

    @contextmanager
    def holding_replica(self, share: float = 1) -> Iterator[None]:
        """Count that share of the block's time. An inner block's share replaces an outer one's."""
        outer_share = self._span.share
        self._span = _Span(self.busy_seconds, time.monotonic(), share)
        try:
            yield
        finally:
            self._span = _Span(self.busy_seconds, time.monotonic(), outer_share)

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        """Add the block's time to that stage's timing."""
        started = time.perf_counter()
        try:
            yield
        finally:
            self.timings[stage] += time.perf_counter() - started

    def overdue(self) -> str | None:
        """Return which stage has missed its deadline, in this job or the one that it waits for."""
        if cause := super().overdue():
            return cause
        other = self.waits_for
        return Revocable.overdue(other) if other else None

    def warn(self, *warnings: str) -> None:
        """Add those warnings that the job does not have yet."""
        self.warnings = list(dict.fromkeys([*self.warnings, *warnings]))

    def record_check(self, name: str) -> None:
        """Record in the provenance that a check has run."""
        if name not in self.provenance.checks:
            self._update_provenance(checks=[*self.provenance.checks, name])

    def record_work(self, stepped: Stepped) -> None:
        """Record in the provenance how the ranks have computed the steps so far."""
        reports = {name: report for name, report in stepped.reports if report is not None}
        self._update_provenance(
            computed_steps=stepped.computed, shared_steps=stepped.shared, **reports
        )

    def record_geometry(self, recipe: Recipe) -> None:
        """Record in the provenance how the input's pixels map to the clip's."""
        if geometry := Geometry.of(recipe):
            self._update_provenance(geometry=geometry)

    def record_resumption(self, step: int, layouts: list[str]) -> None:
        """Record in the provenance that earlier attempts took the steps up to this one."""
        self._update_provenance(resumed_at_step=step, resumed_from=layouts)

    def record_peak_memory(self, peak_bytes: int) -> None:
        self._update_provenance(peak_memory_mb=round(peak_bytes / 2**20, 3))

    def _update_provenance(self, **fields: object) -> None:
        self.provenance = self.provenance.model_copy(update=fields)
