"""`expires_after`: a job must start in time, and after that it never expires."""

from reelq.jobs.queue import transitions
from reelq.jobs.upkeep.timers import expire_jobs
from support.service import until


def pass_deadlines(queue):
    queue.sql("UPDATE jobs SET start_by = created_at WHERE start_by IS NOT NULL")


def test_an_overdue_job_is_never_claimed_and_fails_with_its_webhook(queue):
    replica = queue.join()
    late = queue.submit(expires_after=3600, webhook_url="https://example.com/hook")
    patient = queue.submit()
    assert expire_jobs(queue.db) == 0
    pass_deadlines(queue)
    assert queue.claim(replica).job.id == patient.id
    assert queue.claim(replica) is None
    assert (expire_jobs(queue.db), expire_jobs(queue.db)) == (1, 0)
    late = queue.get(late.id)
    assert (late.status, late.error.code, late.attempts) == ("failed", "expired", 0)
    assert queue.sql("SELECT job_id FROM deliveries") == [(late.id,)]


def test_a_job_that_started_in_time_may_be_handed_back_later(queue):
    replica, job = queue.join(), queue.submit(expires_after=3600)
    transitions.hand_back(queue.db, queue.claim(replica).ticket, 0)
    pass_deadlines(queue)
    assert expire_jobs(queue.db) == 0
    assert queue.claim(replica).job.id == job.id


def test_the_deadline_counts_from_submission(queue):
    soon, later = queue.submit(expires_after=0.01), queue.submit(expires_after=3600)
    until(lambda: expire_jobs(queue.db))
    assert (queue.get(soon.id).status, queue.get(later.id).status) == ("failed", "queued")
