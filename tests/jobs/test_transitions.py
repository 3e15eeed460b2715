from concurrent.futures import ThreadPoolExecutor

import pytest

from reelq.jobs.db.tables import jobs
from reelq.jobs.db.texts import TextStore, forget_unused
from reelq.jobs.errors import Forbidden, IdempotencyConflict, QueueFull
from reelq.jobs.queue import transitions
from reelq.jobs.queue.recipes import recipe_of
from reelq.jobs.queue.transitions import RetryPolicy
from reelq.spec.card import Defaults
from reelq.spec.job import Failure, Tenant
from reelq.spec.request import JobRequest
from support.queues import AT_ONCE, CRASH, TINY


def test_racing_replicas_never_share_a_job(queue):
    ids = [queue.submit(tenant=f"t{n % 3}").id for n in range(60)]
    joining = [queue.join(f"w{n}") for n in range(6)]

    def drain(replica):
        return [claim.job.id for claim in iter(lambda: queue.claim(replica), None)]

    with ThreadPoolExecutor(len(joining)) as threads:
        claimed = [id for some in threads.map(drain, joining) for id in some]
    assert sorted(claimed) == ids


def test_a_race_of_cancel_and_complete_has_one_winner(queue):
    replica = queue.join()
    with ThreadPoolExecutor(2) as threads:
        for _ in range(20):
            job, claim = queue.submit(), queue.claim(replica)
            completed = threads.submit(queue.complete, claim.ticket)
            cancelled = threads.submit(transitions.cancel, queue.db, job.id)
            assert completed.result() != cancelled.result()
            assert queue.get(job.id).status == ("cancelled" if cancelled.result() else "succeeded")


def test_retries_back_off_and_hold_up_no_other_job(queue):
    replica, retry = queue.join(), RetryPolicy(max_attempts=3, first_wait_seconds=100)
    job = queue.submit()
    for wait in (100, 200):
        transitions.fail(queue.db, queue.claim(replica).ticket, CRASH, 0, retry)
        with queue.db.connect() as connection:
            row = connection.execute(jobs.select().where(jobs.c.id == job.id)).one()
        assert (row.not_before - row.claimed_at).total_seconds() == pytest.approx(wait, abs=30)
        later = queue.submit()
        assert queue.claim(replica).job.id == later.id
        assert queue.claim(replica) is None
        queue.sql("UPDATE jobs SET not_before = created_at")
    assert transitions.fail(queue.db, queue.claim(replica).ticket, CRASH, 0, retry) == "failed"
    assert queue.get(job.id).error.message == "Gave up after attempt 3. Rank 0 exited"


def test_any_text_can_be_a_failure(queue):
    job, failure = queue.submit(), Failure.model_construct(code="x", message="a\0b\ud800" * 9000)
    transitions.fail(queue.db, queue.claim(queue.join()).ticket, failure, 0, None)
    assert queue.get(job.id).error.message.startswith("ab?ab?")


def test_a_retry_gets_the_recipe_of_the_first_claim(queue):
    prompt, negative = {"z": 1, "a": 2}, "blurry " * 100
    job, replica, texts = (
        queue.submit(prompt=prompt, negative_prompt=negative),
        queue.join(),
        TextStore(queue.db),
    )
    claim = queue.claim(replica)
    first = recipe_of(queue.db, texts, claim)
    transitions.fail(queue.db, claim.ticket, CRASH, 0, AT_ONCE)
    changed = TINY.model_copy(update={"defaults": Defaults(size="32x32")})
    assert recipe_of(queue.db, TextStore(queue.db), queue.claim(queue.join(card=changed))) == first
    assert first.prompt.index('"z"') < first.prompt.index('"a"')
    assert queue.get(job.id).provenance.request["negative_prompt"] == first.negative_prompt


def test_a_shared_negative_prompt_is_stored_once_and_for_as_long_as_it_is_used(queue):
    first, second = (queue.submit(negative_prompt="blurry " * 1000) for _ in range(2))
    assert len(queue.sql("SELECT digest FROM texts")) == 1
    queue.service.delete(first.id, None)
    assert forget_unused(queue.db, 0) == 0
    assert queue.get(second.id).request["negative_prompt"] == "blurry " * 1000
    queue.service.delete(second.id, None)
    assert forget_unused(queue.db, 0) == 1


def test_racing_submissions_with_one_key_make_one_job(queue):
    def submit(prompt, tenant="a"):
        return queue.service.submit(
            JobRequest(prompt=prompt), Tenant(tenant), idempotency_key="k"
        ).id

    with ThreadPoolExecutor(8) as threads:
        [only] = set(threads.map(submit, ["A robot"] * 16))
    with pytest.raises(IdempotencyConflict, match=only):
        submit("A car")
    assert submit("A robot", tenant="b") != only


def test_a_tenants_limits_hold_in_a_race(queue):
    tenant = Tenant("a", max_queued=5, max_priority="normal")

    def accepted(_):
        try:
            return bool(queue.service.submit(JobRequest(prompt="A robot"), tenant))
        except QueueFull:
            return False

    with ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(accepted, range(24))) == 5
    queue.claim(queue.join())
    assert accepted(None)
    with pytest.raises(Forbidden, match="above the limit"):
        queue.service.submit(JobRequest(prompt="A robot", priority="interactive"), tenant)


def test_pages_list_every_job_once_whatever_its_status(queue):
    replica, ids = queue.join(), [queue.submit().id for _ in range(11)]
    queue.submit(tenant="other")
    queue.run_next(replica), queue.claim(replica), queue.service.cancel(ids[5], None)
    listed, cursor = [], None
    for _ in range(3):
        page = queue.service.list("default", limit=4, cursor=cursor)
        listed, cursor = listed + [job.id for job in page.data], page.next_cursor
    assert (listed, cursor) == (ids[::-1], None)
