"""What a replica holds in the database: its jobs, and its place among the live replicas.

A thread renews both and watches for cancellations and interactive jobs, so no step ever waits for
the database.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from ..jobs.db.database import Database
from ..jobs.errors import DatabaseAway, Unavailable
from ..jobs.fleet import replicas
from ..jobs.fleet.pace import Pace, record_pace
from ..jobs.fleet.replicas import ReplicaInfo, State
from ..jobs.outages import Outage
from ..jobs.queue import scheduling, transitions
from ..jobs.queue.transitions import Result, Ticket, retry_policy
from ..jobs.settings import Settings
from ..spec.job import Failure
from .attempt import Attempt, Revoked

log = logging.getLogger(__name__)

T = TypeVar("T")

_PROGRESS_SECONDS = 0.1
_SHORTEST_WATCH_SECONDS = 0.02
_LONGEST_WATCH_SECONDS = 0.5


def persist(attempt: Attempt, call: Callable[[], T], seconds: float = math.inf) -> T:
    """Repeat a call through an outage, for that long or until the attempt is over."""
    deadline, pause, outage = time.monotonic() + seconds, 0.05, Outage(attempt.job.id)
    while True:
        try:
            return call()
        except Unavailable as error:
            if time.monotonic() >= deadline:
                raise
            outage.note(error)
        if attempt.over.wait(pause):
            raise Revoked
        pause = min(2 * pause, 2.0)


class Leases:
    def __init__(self, settings: Settings, db: Database, replica: ReplicaInfo) -> None:
        self.replica = replica
        self.unserved: set[str] = set()
        """Pools in which an interactive job waits for a bulk job to pause."""
        self._settings, self._db = settings, db
        self._held: dict[Ticket, Attempt] = {}
        self._claim_in_doubt = False
        self._state: tuple[State, str | None] = ("starting", None)
        self._state_lock = threading.Lock()
        self._renew_seconds = min(replica.lease_seconds / 5, 5.0)
        self._renewed_at = 0.0
        self._steps_recorded: list[int] = []
        self._claimed = threading.Event()
        self._closed = False

    @property
    def attempts(self) -> list[Attempt]:
        return list(self._held.values())

    def start(self) -> None:
        threading.Thread(target=self._keep, name=f"leases {self.replica.id}", daemon=True).start()

    def close(self) -> None:
        """Hand back whatever is still held, and leave. What fails here expires by itself."""
        with self._state_lock:
            self._closed = True
        self._claimed.set()
        attempts = self.attempts
        for attempt in attempts:
            attempt.over.set()
        with suppress(DatabaseAway):
            spent = {attempt.ticket: attempt.gpu_seconds for attempt in attempts}
            for ticket in transitions.held_by(self._db, self.replica.id):
                transitions.hand_back(self._db, ticket, spent.get(ticket, 0))
                log.info("%s: handed back, since this worker is stopping", ticket.job_id)

    def report(self, state: State, trouble: str | None = None) -> None:
        """Only `idle` is written though unchanged: the API changes it to `woken`."""
        with self._state_lock:
            changed, self._state = (state, trouble) != self._state, (state, trouble)
            if (changed or state == "idle") and not self._closed:
                with suppress(DatabaseAway):
                    replicas.report(self._db, self.replica, state, trouble)

    def claim(
        self, provenance: dict[str, Any], interactive_in: Sequence[str] | None = None
    ) -> Attempt | None:
        try:
            if self._claim_in_doubt:
                # Its answer was lost, but it may have been committed.
                for ticket in transitions.held_by(self._db, self.replica.id) - set(self._held):
                    transitions.hand_back(self._db, ticket, 0)
                self._claim_in_doubt = False
            share = self._settings.bulk_share
            claim = scheduling.claim(self._db, self.replica, provenance, share, interactive_in)
        except DatabaseAway:
            self._claim_in_doubt = True
            return None
        if claim is None:
            return None
        attempt = self._held[claim.ticket] = Attempt(claim, self.replica.gpus)
        self._claimed.set()
        return attempt

    def settle(self, attempt: Attempt) -> None:
        """Charge the attempt's tenant for the time that it really took."""
        with suppress(DatabaseAway):
            scheduling.settle(self._db, attempt.claim, attempt.gpu_seconds)

    def complete(self, attempt: Attempt, result: Result, pace: Pace) -> bool:
        ticket, spent = attempt.ticket, attempt.gpu_seconds
        won = self._end(attempt, lambda: transitions.complete(self._db, ticket, result, spent))
        if won:
            with suppress(DatabaseAway):
                record_pace(self._db, self.replica, attempt.job.pool, pace)
        return bool(won)

    def fail(self, attempt: Attempt, failure: Failure, *, retry: bool) -> None:
        ticket, spent = attempt.ticket, attempt.gpu_seconds
        policy = retry_policy(self._settings) if retry else None
        ending = ticket, failure, spent, policy, attempt.provenance
        status = self._end(attempt, lambda: transitions.fail(self._db, *ending))
        if status:
            fate = "will be retried" if status == "queued" else "failed"
            log.warning("%s: %s: %s", ticket.job_id, fate, failure.message)

    def hand_back(self, attempt: Attempt, reason: str) -> None:
        ticket, spent = attempt.ticket, attempt.gpu_seconds
        if self._end(attempt, lambda: transitions.hand_back(self._db, ticket, spent)):
            log.info("%s: handed back. %s", ticket.job_id, reason)

    def disown(self, attempt: Attempt) -> None:
        """Have upkeep delete what an attempt uploaded in vain."""
        while not self._closed:
            try:
                return transitions.disown(self._db, attempt.ticket)
            except DatabaseAway:
                time.sleep(0.5)

    def _end(self, attempt: Attempt, transition: Callable[[], T]) -> T | None:
        """The lease is renewed until the database has taken the ending."""
        try:
            return persist(attempt, transition)
        except Revoked:
            return None
        finally:
            self._release(attempt)

    def _release(self, attempt: Attempt) -> None:
        attempt.over.set()
        self._held.pop(attempt.ticket, None)

    def _keep(self) -> None:
        outage = Outage(f"Replica {self.replica.id}")
        while not self._closed:
            with outage.tolerated():
                self._keep_once()
            # A few looks in every step, so that the loop knows by the end of it.
            quarters = [attempt.step_seconds / 4 for attempt in self.attempts]
            pause = min(_LONGEST_WATCH_SECONDS, self._renew_seconds, *quarters)
            time.sleep(_SHORTEST_WATCH_SECONDS)
            self._claimed.wait(pause - _SHORTEST_WATCH_SECONDS)
            self._claimed.clear()

    def _keep_once(self) -> None:
        attempts = self.attempts
        if attempts:
            held = transitions.held_by(self._db, self.replica.id)
            for attempt in attempts:
                if attempt.ticket not in held:
                    self._release(attempt)
        pausable = any(attempt.job.priority == "bulk" for attempt in attempts)
        self.unserved = scheduling.unserved_pools(self._db, self.replica) if pausable else set()
        self._renew(attempts)

    def _renew(self, attempts: list[Attempt]) -> None:
        steps = [attempt.step for attempt in attempts]
        progressed = any(steps) and steps != self._steps_recorded
        moment = time.monotonic()
        if moment - self._renewed_at < (_PROGRESS_SECONDS if progressed else self._renew_seconds):
            return
        lease = self.replica.lease_seconds
        for attempt in attempts:
            transitions.heartbeat(
                self._db, attempt.ticket, lease, attempt.step, attempt.gpu_seconds
            )
        with self._state_lock:
            if self._state[0] != "idle" and not self._closed:  # The loop says that itself.
                replicas.report(self._db, self.replica, *self._state)
        self._renewed_at, self._steps_recorded = moment, steps
