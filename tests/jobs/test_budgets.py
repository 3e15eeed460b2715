"""A tenant's GPU hours for the month."""

from datetime import UTC, datetime

import pytest

from reelq.jobs.auth import keys
from reelq.jobs.batches.service import BatchService
from reelq.jobs.errors import BudgetExhausted
from reelq.jobs.fleet import replicas, workers
from reelq.jobs.queue import scheduling, transitions
from reelq.jobs.stats import budgets, depth, rollups
from reelq.spec.batch import NewBatch, NewRows
from reelq.spec.keys import Limits
from reelq.spec.request import JobRequest
from support.queues import AT_ONCE, CRASH

REQUEST = JobRequest(prompt="A robot")
LONG_AGO = "'2020-01-01 00:00:00.000000'"


@pytest.fixture
def ann(queue, monkeypatch):
    """A tenant with one GPU hour a month."""
    monkeypatch.setattr(keys, "TRUST_SECONDS", 0)
    keys.create(queue.db, "ann", max_gpu_hours=1)
    return keys.find_tenant(queue.db, "ann")


def hours(queue, tenant):
    with queue.db.connect() as connection:
        return budgets.usage_of(connection, tenant).gpu_hours


def test_every_attempt_of_this_month_counts_once(queue, ann):
    replica = queue.join()
    queue.submit("bob"), queue.complete(queue.claim(replica).ticket, 9000)
    queue.submit("ann"), queue.complete(queue.claim(replica).ticket, 9000)
    queue.sql(
        f"UPDATE ledger SET began_at = {LONG_AGO}, ended_at = {LONG_AGO} WHERE tenant = 'ann'"
    )
    job = queue.submit("ann")
    transitions.fail(queue.db, queue.claim(replica).ticket, CRASH, 360, AT_ONCE)
    transitions.heartbeat(queue.db, queue.claim(replica).ticket, 30, 1, 720)
    assert hours(queue, ann) == pytest.approx(0.3)
    queue.service.delete(job.id, None)
    rollups.fold(queue.db)
    assert hours(queue, ann) == pytest.approx(0.3)


@pytest.mark.parametrize("relief", ["a larger budget", "no budget", "the next month"])
def test_queued_jobs_wait_while_the_budget_is_used_up(queue, ann, relief):
    replica = queue.join()
    queue.service.submit(REQUEST, ann)
    waiting = queue.service.submit(REQUEST, ann, idempotency_key="k")
    queue.complete(queue.claim(replica).ticket, 3600)
    now = datetime.now(UTC)
    renewal = f"{now.year + now.month // 12}-{now.month % 12 + 1:02}-01"
    with pytest.raises(BudgetExhausted, match=f"used 1 GPU hours.*budget is 1.*{renewal}"):
        queue.service.submit(REQUEST, ann)
    assert queue.service.submit(REQUEST, ann, idempotency_key="k").id == waiting.id

    budgets.mark_exhausted(queue.db)
    queue.service.etas.forget("default")
    other = queue.submit("bob")
    assert (other.queue_position, other.warnings) == (1, [])
    assert "used up this month's GPU hours" in queue.get(waiting.id).warnings[0]
    assert queue.run_next(replica).id == other.id
    assert queue.claim(replica) is None and not scheduling.has_work(queue.db, replica)
    replicas.report(queue.db, replica, "unwell")
    assert (depth.demand(queue.db, "default"), workers.describe(queue.db).unserved) == (0, [])

    if relief == "the next month":
        queue.sql(f"UPDATE ledger SET began_at = {LONG_AGO}, ended_at = {LONG_AGO}")
        queue.sql(f"UPDATE tenants SET over_budget_until = {LONG_AGO}")
    else:
        budget = None if relief == "no budget" else 2
        ann = keys.set_limits(queue.db, "ann", Limits(max_gpu_hours=budget))
        budgets.mark_exhausted(queue.db)
    assert queue.claim(replica).job.id == waiting.id
    assert queue.service.submit(REQUEST, ann).status == "queued"


def test_a_batch_takes_no_new_row_but_may_be_submitted_again(queue, ann):
    replica, batches = queue.join(), BatchService(queue.service)
    rows = [{"id": name, "prompt": "A robot"} for name in "abc"]
    batches.open("ann", NewBatch(name="night"))
    batches.add_rows(ann, "night", NewRows(rows=rows[:2]))
    queue.complete(queue.claim(replica).ticket, 3600)
    budgets.mark_exhausted(queue.db)
    batches.add_rows(ann, "night", NewRows(rows=rows[:2]))
    with pytest.raises(BudgetExhausted):
        batches.add_rows(ann, "night", NewRows(rows=rows))
    batch = batches.close("ann", "night")
    assert (batch.rows, batch.counts.queued) == (2, 1)
    assert batch.warnings == [budgets.over_budget_warning("ann")]
