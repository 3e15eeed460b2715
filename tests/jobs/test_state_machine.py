"""Any order of state changes, stale and repeated ones included, against a model of the promises."""

from dataclasses import dataclass

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    initialize,
    invariant,
    multiple,
    rule,
    run_state_machine_as_test,
)

from reelq.jobs.queue import transitions
from reelq.jobs.queue.transitions import RetryPolicy, Ticket
from reelq.jobs.storage import garbage
from support.queues import CRASH

TWICE = RetryPolicy(max_attempts=2, first_wait_seconds=0)


@dataclass
class Expected:
    status: str = "queued"
    attempt: int = 0
    attempts: int = 0
    gpu_seconds: float = 0


class Jobs(RuleBasedStateMachine):
    ids, tickets = Bundle("ids"), Bundle("tickets")

    def __init__(self, queue, replica):
        super().__init__()
        self.queue, self.db, self.replica = queue, queue.db, replica
        self.jobs = {}

    def teardown(self):
        transitions.delete(self.db, list(self.jobs))
        garbage.sweep(self.db, self.queue.store)

    def held(self, ticket, status="running"):
        job = self.jobs.get(ticket.job_id)
        return job if job and (job.status, job.attempt) == (status, ticket.attempt) else None

    @initialize(target=ids)
    def start_with_a_backlog(self):
        return multiple(self.submit(), self.submit(), self.submit())

    @rule(target=ids)
    def submit(self):
        job = self.queue.submit()
        self.jobs[job.id] = Expected()
        return job.id

    @rule(target=tickets)
    def claim(self):
        claim = self.queue.claim(self.replica)
        oldest = next((id for id, job in self.jobs.items() if job.status == "queued"), None)
        if oldest is None:
            assert claim is None
            return multiple()
        job = self.jobs[oldest]
        job.status, job.attempt, job.attempts = "running", job.attempt + 1, job.attempts + 1
        assert claim.ticket == Ticket(oldest, job.attempt)
        return claim.ticket

    @rule(ticket=tickets)
    def complete(self, ticket):
        if job := self.held(ticket):
            job.status, job.gpu_seconds = "succeeded", job.gpu_seconds + 1
        won = self.queue.complete(ticket)
        assert won == bool(self.held(ticket, "succeeded"))
        transitions.disown(self.db, ticket)  # This must spare a winner's files.

    @rule(ticket=tickets, retry=st.booleans())
    def fail(self, ticket, retry):
        if job := self.held(ticket):
            job.status = "queued" if retry and job.attempts < 2 else "failed"
            job.gpu_seconds += 1
        status = transitions.fail(self.db, ticket, CRASH, 1, TWICE if retry else None)
        assert status == (job and job.status)

    @rule(ticket=tickets)
    def hand_back(self, ticket):
        if job := self.held(ticket):
            job.status, job.attempts = "queued", job.attempts - 1
            job.gpu_seconds += 1
        assert transitions.hand_back(self.db, ticket, 1) == bool(job)

    @rule(renewed=tickets)
    def expire_all_leases_but_one(self, renewed):
        self.queue.lapse_leases()
        transitions.heartbeat(self.db, renewed, 600, 1, 0)
        transitions.expire_leases(self.db, TWICE)
        for job in self.jobs.values():
            if job.status == "running" and job is not self.held(renewed):
                job.status = "queued" if job.attempts < 2 else "failed"

    @rule(id=ids, delete=st.booleans())
    def cancel_or_delete(self, id, delete):
        if delete:
            transitions.delete(self.db, [id])
            self.jobs.pop(id, None)
            return
        unfinished = id in self.jobs and self.jobs[id].status in ("queued", "running")
        assert transitions.cancel(self.db, id) == unfinished
        if unfinished:
            self.jobs[id].status = "cancelled"

    @invariant()
    def the_database_agrees(self):
        rows = self.queue.sql(
            "SELECT id, status, attempt_number, attempts_used, gpu_seconds FROM jobs"
        )
        assert {id: Expected(*rest) for id, *rest in rows} == self.jobs

    @invariant()
    def every_ended_attempt_is_recorded_once(self):
        assert set(self.queue.sql("SELECT job_id, attempt FROM attempts")) == {
            (id, attempt + 1)
            for id, job in self.jobs.items()
            for attempt in range(job.attempt - (job.status == "running"))
        }

    @invariant()
    def the_store_keeps_just_the_results(self):
        garbage.sweep(self.db, self.queue.store)
        assert self.queue.stored() == {
            f"{Ticket(id, job.attempt).prefix}mp4"
            for id, job in self.jobs.items()
            if job.status == "succeeded"
        }


def test_state_changes_keep_their_promises_in_any_order(queue):
    replica = queue.join()
    run_state_machine_as_test(
        lambda: Jobs(queue, replica),
        settings=settings(
            max_examples=30,
            stateful_step_count=40,
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )
