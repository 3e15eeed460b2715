from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from reelq.jobs.errors import DatabaseUnavailable, NotFound
from reelq.jobs.queue import transitions
from reelq.jobs.upkeep import timers
from reelq.jobs.upkeep.timers import LeaseRescuer, clean
from support.queues import AT_ONCE
from support.service import until


def tidy(queue):
    return clean(queue.settings, queue.db, queue.store)


def test_leases_expire_only_after_a_whole_lease_in_touch_with_the_database(queue, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(timers, "time", clock)
    rescuer = LeaseRescuer(queue.settings, queue.db)
    queue.submit(), queue.claim(queue.join()), queue.lapse_leases()
    reaped = {}
    for clock.now in (10, 20, 80, 90, 100, 110):  # The lease is 30 s, and the outage 60.
        reaped[clock.now] = rescuer.rescue()
    assert reaped == {10: 0, 20: 0, 80: 0, 90: 0, 100: 0, 110: 1}


def test_many_rescuers_take_each_job_back_once(queue):
    replica = queue.join()
    for _ in range(12):
        queue.submit(), queue.claim(replica)
    queue.lapse_leases()
    with ThreadPoolExecutor(4) as threads:
        passes = threads.map(lambda _: transitions.expire_leases(queue.db, AT_ONCE), range(4))
    assert sum(map(len, passes)) == 12
    assert set(queue.sql("SELECT status, attempts_used FROM jobs")) == {("queued", 1)}


@pytest.mark.parametrize("database", ["postgres"])
def test_a_process_frozen_inside_a_transaction_hides_no_job_for_good(new_queue):
    queue = new_queue(lease_seconds=1)
    job = queue.submit()
    queue.claim(queue.join())
    with pytest.raises(DatabaseUnavailable), queue.db.transaction() as frozen:
        frozen.exec_driver_sql("SELECT 1 FROM jobs FOR UPDATE")
        until(lambda: transitions.expire_leases(queue.db, AT_ONCE))
    assert queue.get(job.id).status == "queued"


def test_a_late_upload_of_a_lost_attempt_is_swept_too(queue):
    job, ticket = queue.submit(), queue.claim(queue.join()).ticket
    queue.service.cancel(job.id, None)
    tidy(queue)
    queue.upload(ticket)  # Its worker then dies.
    # The second sweep is due a day later.
    queue.sql("UPDATE garbage SET due_at = '2000-01-01', forget_at = '2000-01-01'")
    tidy(queue)
    assert queue.stored() == set()
    assert queue.sql("SELECT * FROM garbage") == []


def test_a_fresh_database_on_an_old_store_deletes_nothing(new_queue, tmp_path):
    old = new_queue(storage_url=str(tmp_path))
    old.submit(), old.complete(old.claim(old.join()).ticket)
    fresh = new_queue(storage_url=str(tmp_path), retention_days=1e-9)
    tidy(fresh)
    assert len(fresh.stored()) == 1


def test_retention_deletes_old_jobs_with_their_files(new_queue):
    queue = new_queue(retention_days=1)
    replica = queue.join()
    old, recent = queue.submit().id, queue.submit().id
    for _ in range(2):
        queue.complete(queue.claim(replica).ticket)
    queue.sql("UPDATE jobs SET finished_at = '2000-01-01' WHERE id = :id", id=old)
    tidy(queue)
    with pytest.raises(NotFound):
        queue.get(old)
    assert {key.split("/")[2].split("-")[0] for key in queue.stored()} == {recent}
