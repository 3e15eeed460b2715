"""A replica's background thread, which talks to the database so that no step has to wait for it.

It renews the leases and the replica's own row, records progress, notices cancellations and
interactive jobs, and gives up jobs whose stage is overdue.
"""

import threading
import time
from contextlib import suppress
from typing import NamedTuple

from ..jobs.db.database import Database
from ..jobs.errors import DatabaseBroken, DatabaseUnavailable
from ..jobs.fleet import replicas
from ..jobs.fleet.replicas import POLL_SECONDS, ReplicaInfo, State
from ..jobs.outages import Outage
from ..jobs.queue import scheduling, transitions
from .faults import FaultHandler, Overdue
from .leases import Leases
from .running_job import RunningJob

_PROGRESS_SECONDS = 0.1
_SHORTEST_INTERVAL_SECONDS = 0.05
_LONGEST_INTERVAL_SECONDS = 0.5


class _Status(NamedTuple):
    state: State
    trouble: str | None = None


class Heartbeat:
    """The thread that keeps the database and a replica informed of each other."""

    def __init__(
        self, db: Database, replica: ReplicaInfo, leases: Leases, faults: FaultHandler
    ) -> None:
        self.pools_to_preempt: frozenset[str] = frozenset()
        """The pools in which an interactive job waits for a bulk job to pause."""
        self.changed_at = time.monotonic()
        """When the replica entered its present state."""
        self._db, self._replica, self._leases, self._faults = db, replica, leases, faults
        self._status = _Status("starting")
        self._state_lock = threading.Lock()
        self._renew_seconds = min(replica.lease_seconds / 5, POLL_SECONDS)
        self._renewed_at = 0.0
        self._steps_recorded: list[int] = []
        self._woken = threading.Event()
        self._stopped = False

    @property
    def state(self) -> State:
        return self._status.state

    def start(self) -> None:
        name = f"heartbeat {self._replica.id}"
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def wake(self) -> None:
        """Beat soon, so that a job that was just claimed is watched from its first step."""
        self._woken.set()

    def stop(self) -> None:
        """End the thread, and write no more reports."""
        with self._state_lock:
            self._stopped = True

    def announce_stop(self) -> None:
        """Have the next beat say that the replica takes no more jobs. This never waits."""
        self._status = _Status("stopping")

    def report(self, state: State, trouble: str | None = None) -> None:
        """Record a change of state. `idle` is always written, since the API turns it to `woken`."""
        with self._state_lock:
            status = _Status(state, trouble)
            changed = status != self._status
            self._status = status
            if changed:
                self.changed_at = time.monotonic()
            if (changed or state == "idle") and not self._stopped:
                with suppress(DatabaseUnavailable, DatabaseBroken):
                    replicas.report(self._db, self._replica, state, trouble)

    def beat(self) -> None:
        """Make one pass: give up overdue jobs, notice what has changed, and renew the leases."""
        # Giving up one job lets the loop move on, so all are judged before any is given up.
        causes = {job: job.overdue() for job in self._leases.held}
        for job, cause in causes.items():
            if cause:
                self._faults.handle(job, Overdue(cause))
                self.report("unwell", cause)  # The stuck thread may be the replica's loop.
        if jobs := self._leases.held:
            tickets = transitions.held_by(self._db, self._replica)
            for job in jobs:
                if job.ticket not in tickets:
                    self._leases.release(job)
        if any(job.record.priority == "bulk" for job in jobs):
            self.pools_to_preempt = frozenset(scheduling.pools_to_preempt(self._db, self._replica))
        else:
            self.pools_to_preempt = frozenset()
        self._renew(jobs)

    def interval_seconds(self) -> float:
        """Return the wait until the next beat.

        It is a quarter of a step, so that the loop knows of a cancellation when the step ends.
        """
        now = time.monotonic()
        interval = min(_LONGEST_INTERVAL_SECONDS, self._renew_seconds)
        for job in self._leases.held:
            step_seconds = max(job.step_seconds, now - job.stepped_at)
            interval = min(interval, step_seconds / 4)
        return interval

    def _run(self) -> None:
        outage = Outage(f"Replica {self._replica.id}")
        while not self._stopped:
            with outage.tolerated():
                self.beat()
            time.sleep(_SHORTEST_INTERVAL_SECONDS)
            self._woken.wait(self.interval_seconds() - _SHORTEST_INTERVAL_SECONDS)
            self._woken.clear()

    def _renew(self, jobs: list[RunningJob]) -> None:
        """Renew the leases and the replica's row if that is due, which is sooner after a step."""
        steps = [job.step for job in jobs]
        progressed = any(steps) and steps != self._steps_recorded
        due_after = _PROGRESS_SECONDS if progressed else self._renew_seconds
        now = time.monotonic()
        if now - self._renewed_at < due_after:
            return
        for job in jobs:
            spent, seconds = job.gpu_seconds, self._replica.lease_seconds
            if transitions.heartbeat(self._db, job.ticket, seconds, job.step, spent):
                job.reported_gpu_seconds = spent
        with self._state_lock:
            state, trouble = self._status
            # An idle loop reports for itself, so one that is stuck stops counting as live.
            if state != "idle" and not self._stopped:
                replicas.report(self._db, self._replica, state, trouble)
        self._renewed_at, self._steps_recorded = now, steps
