"""The jobs that a replica holds: claiming them, and recording how each attempt ends."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from ..jobs.db.database import Database
from ..jobs.errors import DatabaseAway, DatabaseBroken
from ..jobs.fleet.pace import Pace, record_pace
from ..jobs.fleet.replicas import ReplicaInfo
from ..jobs.outages import retrying
from ..jobs.queue import scheduling, transitions
from ..jobs.queue.sharing import Vacancy
from ..jobs.queue.transitions import Result, Ticket, retry_policy
from ..jobs.settings import Settings
from ..spec.job import Failure
from .revocable import Revoked
from .running_job import Lease

log = logging.getLogger(__name__)

T = TypeVar("T")

# Upkeep sweeps an attempt's files again a day later, so a lost `disown` only delays their removal.
_DISOWN_SECONDS = 600
_UNCONFIRMED = Failure(code=DatabaseAway.code, message="The answer to its claim was lost")


class Leases:
    def __init__(self, settings: Settings, db: Database, replica: ReplicaInfo) -> None:
        self._db, self._replica = db, replica
        self._bulk_share, self._retry = settings.bulk_share, retry_policy(settings)
        self._held: dict[Ticket, Lease] = {}
        self._claim_in_doubt = False

    @property
    def held(self) -> list[Lease]:
        return list(self._held.values())

    def claim(
        self,
        provenance: dict[str, Any],
        preempting_in: Sequence[str] | None = None,
        vacancy: Vacancy | None = None,
    ) -> Lease | None:
        db, replica, share = self._db, self._replica, self._bulk_share
        try:
            if self._claim_in_doubt:
                # The last claim got no answer, but it may have been committed.
                for ticket in transitions.held_by(db, replica) - set(self._held):
                    transitions.defer(db, ticket, _UNCONFIRMED, 0, self._retry)
            self._claim_in_doubt = True
            claim = scheduling.claim(db, replica, provenance, share, preempting_in, vacancy)
            self._claim_in_doubt = False
        except DatabaseAway:
            return None
        if claim is None:
            return None
        self._held[claim.ticket] = lease = Lease(claim, replica.gpus)
        return lease

    def complete(self, lease: Lease, result: Result, pace: Pace) -> bool:
        ending = partial(transitions.complete, self._db, lease.ticket, result, lease.gpu_seconds)
        won = bool(self._end(lease, ending))
        if won and not result.provenance.get("resumed_at_step"):  # It did only part of the work.
            with suppress(DatabaseAway):
                record_pace(self._db, self._replica, lease.job.pool, pace)
        return won

    def fail(
        self, lease: Lease, failure: Failure, provenance: dict[str, Any] | None, *, retry: bool
    ) -> None:
        details = failure, lease.gpu_seconds, self._retry if retry else None, provenance
        if status := self._end(lease, partial(transitions.fail, self._db, lease.ticket, *details)):
            fate = "will be retried" if status == "queued" else "failed"
            log.warning("%s: %s: %s", lease.job.id, fate, failure.message)

    def defer(self, lease: Lease, cause: Failure) -> None:
        details = cause, lease.gpu_seconds, self._retry
        if status := self._end(lease, partial(transitions.defer, self._db, lease.ticket, *details)):
            fate = "handed back" if status == "queued" else "failed after too many hand-backs"
            log.warning("%s: %s. %s", lease.job.id, fate, cause.message)

    def hand_back(self, lease: Lease, reason: str) -> None:
        ending = partial(transitions.hand_back, self._db, lease.ticket, lease.gpu_seconds)
        if self._end(lease, ending):
            log.info("%s: handed back. %s", lease.job.id, reason)

    def hand_back_all(self) -> None:
        """For a worker that stops. Whatever cannot be handed back expires by itself."""
        spent = {lease.ticket: lease.gpu_seconds for lease in self.held}
        for lease in self.held:
            self.release(lease)
        with suppress(DatabaseAway, DatabaseBroken):
            for ticket in transitions.held_by(self._db, self._replica):
                transitions.hand_back(self._db, ticket, spent.get(ticket, 0))
                log.info("%s: handed back, since this worker is stopping", ticket.job_id)

    def charge_rest(self, lease: Lease) -> float:
        """Record the time that an ended attempt has used since, and return its whole charge."""
        spent = lease.gpu_seconds
        with suppress(DatabaseAway, DatabaseBroken):
            return transitions.charge_rest(self._db, lease.job, spent, lease.reported_gpu_seconds)
        return spent

    def settle(self, lease: Lease, gpu_seconds: float) -> None:
        """Correct the tenant's fair share, which was charged an estimate at the claim."""
        with suppress(DatabaseAway, DatabaseBroken):
            scheduling.settle(self._db, lease.claim, gpu_seconds)

    def disown(self, lease: Lease) -> None:
        """Have upkeep delete what an attempt uploaded in vain."""
        with suppress(DatabaseAway, DatabaseBroken):
            disown = partial(transitions.disown, self._db, lease.ticket)
            retrying(lease.job.id, disown, _DISOWN_SECONDS)

    def release(self, lease: Lease) -> None:
        lease.revoked.set()
        self._held.pop(lease.ticket, None)

    def _end(self, lease: Lease, transition: Callable[[], T]) -> T | None:
        """The heartbeat goes on renewing the lease until the database has recorded the ending."""
        try:
            return lease.retrying(transition)
        except Revoked:
            return None
        finally:
            self.release(lease)
