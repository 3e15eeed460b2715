"""A replica's background thread, which talks to the database so that no step has to wait for it.

It renews the leases and the replica's own row, records progress, notices cancellations and
interactive jobs, and gives up jobs whose stage is overdue.
"""

import threading
import time
from contextlib import suppress

from ..jobs.db.database import Database
from ..jobs.errors import DatabaseAway, DatabaseBroken
from ..jobs.fleet import replicas
from ..jobs.fleet.replicas import POLL_SECONDS, ReplicaInfo, State
from ..jobs.outages import Outage
from ..jobs.queue import scheduling, transitions
from .faults import FaultHandler, Overdue
from .leases import Leases
from .running_job import Lease

_PROGRESS_SECONDS = 0.1
_SHORTEST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 0.5


class Heartbeat:
    def __init__(
        self, db: Database, replica: ReplicaInfo, leases: Leases, faults: FaultHandler
    ) -> None:
        self.pools_to_preempt: set[str] = set()
        """The pools in which an interactive job waits for a bulk job to pause."""
        self.changed_at = time.monotonic()
        """When the replica entered its present state."""
        self._db, self._replica, self._leases, self._faults = db, replica, leases, faults
        self._state: tuple[State, str | None] = ("starting", None)
        self._state_lock = threading.Lock()
        self._renew_seconds = min(replica.lease_seconds / 5, POLL_SECONDS)
        self._renewed_at = 0.0
        self._steps_recorded: list[int] = []
        self._woken = threading.Event()
        self._stopped = False

    @property
    def state(self) -> State:
        return self._state[0]

    def start(self) -> None:
        name = f"heartbeat {self._replica.id}"
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def wake(self) -> None:
        """Call after a claim, so that the new job is watched from its first step."""
        self._woken.set()

    def stop(self) -> None:
        with self._state_lock:
            self._stopped = True

    def announce_stop(self) -> None:
        """Have the next beat say that the replica takes no more jobs. This never waits."""
        self._state = "stopping", None

    def report(self, state: State, trouble: str | None = None) -> None:
        """Record a change of state. `idle` is always written, since the API turns it to `woken`."""
        with self._state_lock:
            changed, self._state = (state, trouble) != self._state, (state, trouble)
            if changed:
                self.changed_at = time.monotonic()
            if (changed or state == "idle") and not self._stopped:
                with suppress(DatabaseAway, DatabaseBroken):
                    replicas.report(self._db, self._replica, state, trouble)

    def beat(self) -> None:
        for lease, cause in [(each, each.overdue()) for each in self._leases.held]:
            if cause:
                self._faults.handle(lease, Overdue(cause))
                self.report("unwell", cause)  # The stuck thread may be the replica's loop.
        if leases := self._leases.held:
            ours = transitions.held_by(self._db, self._replica)
            for lease in leases:
                if lease.ticket not in ours:
                    self._leases.release(lease)
        if any(lease.job.priority == "bulk" for lease in leases):
            self.pools_to_preempt = scheduling.pools_to_preempt(self._db, self._replica)
        else:
            self.pools_to_preempt = set()
        self._renew(leases)

    def _run(self) -> None:
        outage = Outage(f"Replica {self._replica.id}")
        while not self._stopped:
            with outage.tolerated():
                self.beat()
            time.sleep(_SHORTEST_PAUSE_SECONDS)
            self._woken.wait(self._pause_seconds() - _SHORTEST_PAUSE_SECONDS)
            self._woken.clear()

    def _pause_seconds(self) -> float:
        """A quarter of a step, so that the loop knows of a cancellation when the step ends."""
        moment = time.monotonic()
        steps = (max(each.step_seconds, moment - each.stepped_at) for each in self._leases.held)
        return min(_LONGEST_PAUSE_SECONDS, self._renew_seconds, *(step / 4 for step in steps))

    def _renew(self, leases: list[Lease]) -> None:
        steps = [lease.step for lease in leases]
        progressed = any(steps) and steps != self._steps_recorded
        moment = time.monotonic()
        if moment - self._renewed_at < (_PROGRESS_SECONDS if progressed else self._renew_seconds):
            return
        for lease in leases:
            spent, seconds = lease.gpu_seconds, self._replica.lease_seconds
            if transitions.heartbeat(self._db, lease.ticket, seconds, lease.step, spent):
                lease.reported_gpu_seconds = spent
        with self._state_lock:
            # An idle loop reports for itself, so one that is stuck stops counting as live.
            if self._state[0] != "idle" and not self._stopped:
                replicas.report(self._db, self._replica, *self._state)
        self._renewed_at, self._steps_recorded = moment, steps
