"""Lost workers, pools that nobody serves, and workers' names."""

from dataclasses import replace

import pytest

from reelq import __version__
from reelq.jobs.batches.service import BatchService
from reelq.jobs.errors import Conflict, NotFound
from reelq.jobs.fleet import pools, replicas, workers
from reelq.jobs.fleet.replicas import NameTaken
from reelq.jobs.queue import scheduling, transitions
from reelq.jobs.stats import depth
from reelq.spec.batch import NewBatch, NewRows
from reelq.spec.card import Capacity
from reelq.spec.job import Tenant
from support.queues import AT_ONCE, CRASH, TINY

SMALL, LARGE = (
    Capacity(
        replica="1 x T", memory=m << 20, reserved=1 << 20, bytes_per_token=1, bytes_per_pixel=100
    )
    for m in (2, 200)
)


def warnings_of(queue, job):
    queue.service.etas.forget(job.pool)
    return queue.get(job.id).warnings


def unserved(queue):
    return {pool.pool: pool.cause for pool in workers.describe(queue.db).unserved}


def fall_silent(queue, replica):
    """As after a pause that is long enough to lose the name, and too short to lose a lease."""
    statement = "UPDATE replicas SET seen_at = '2020-01-01 00:00:00.000000' WHERE id = :id"
    queue.sql(statement, id=replica.id)


def test_a_silent_worker_is_lost_until_it_returns_or_is_forgotten(queue):
    gone, _ = queue.join("gone", capacity=LARGE), queue.join("well")
    replicas.mark_lost(queue.db, "gone")
    assert replicas.forget_long_lost(queue.db) == 0
    found = workers.describe(queue.db)
    assert ([w.name for w in found.data], [w.name for w in found.lost]) == (["well"], ["gone"])
    (replica,) = found.lost[0].replicas
    assert (replica.hardware, replica.memory_mb, replica.job_memory_mb) == ("1 x T", 200, 199)
    assert found.lost[0].version == __version__
    with pytest.raises(NotFound, match="is lost"):
        workers.set_drained(queue.db, "gone", True)
    with pytest.raises(Conflict, match="alive"):
        workers.forget(queue.db, "well")

    workers.forget(queue.db, "gone")
    assert workers.describe(queue.db).lost == []
    replicas.report(queue.db, gone, "idle")
    assert [(w.name, w.drain) for w in workers.describe(queue.db).data] == [
        ("gone", None),
        ("well", None),
    ]


def test_each_way_to_have_no_replica_is_named_on_the_pool_and_on_its_jobs(queue):
    job = queue.submit()

    def expect(cause, words):
        assert unserved(queue) == {"default": cause}
        (warning,) = warnings_of(queue, job)
        assert "pool default" in warning and words in warning

    expect("no_worker", "has no worker")
    queue.join("elsewhere", ("other",))
    expect("no_worker", "has no worker")
    replica = queue.join("lender", ("other", "default"), state="starting")
    expect("starting", "starting")
    for state in ("unwell", "stopping"):
        replicas.report(queue.db, replica, state)
        expect(state, state)
    replicas.report(queue.db, replica, "busy")
    assert (unserved(queue), warnings_of(queue, job)) == ({}, [])
    workers.set_drained(queue.db, "lender", True)
    expect("drained", "drained")
    replicas.mark_lost(queue.db, "lender")
    expect("lost", "lost")
    assert queue.service.cancel(job.id, None).warnings == [] and unserved(queue) == {}


def test_a_job_that_only_an_absent_replica_fits_is_unserved(queue):
    small, _ = queue.join("small", capacity=SMALL), queue.join("large", capacity=LARGE)
    little, big = queue.submit(size="64x64"), queue.submit(size="256x256")
    assert (unserved(queue), warnings_of(queue, big)) == ({}, [])
    replicas.remove(queue.db, "large")
    assert unserved(queue) == {"default": "too_large"}
    assert warnings_of(queue, little) == []
    assert "too little memory" in warnings_of(queue, big)[0]
    assert scheduling.has_work(queue.db, small)
    queue.run_next(small)
    assert not scheduling.has_work(queue.db, small) and queue.get(big.id).eta_seconds is None
    queue.service.cancel(big.id, None), queue.submit(size="64x64")
    assert unserved(queue) == {}


def test_a_paused_batch_wants_no_replica(queue):
    assert depth.demand(queue.db, "default") == 1  # Its first worker has yet to give it a model.
    replicas.remove(queue.db, queue.join().worker)
    batches = BatchService(queue.service)
    batches.open("default", NewBatch(name="night"))
    batches.add_rows(Tenant(), "night", NewRows(rows=[{"id": n, "prompt": "a"} for n in "ab"]))
    job = queue.service.list(None).data[0]
    assert job.warnings and unserved(queue) and depth.demand(queue.db, "default") == 2
    batches.set_paused("default", "night", True)
    assert (warnings_of(queue, job), unserved(queue)) == ([], {})
    assert depth.demand(queue.db, "default") == 0


def test_a_job_in_its_backoff_is_still_work(queue):
    replica, _ = queue.join(), queue.submit()
    ticket = queue.claim(replica).ticket
    assert not scheduling.has_work(queue.db, replica)
    transitions.fail(queue.db, ticket, CRASH, 1, replace(AT_ONCE, first_wait_seconds=600))
    assert queue.claim(replica) is None and scheduling.has_work(queue.db, replica)
    workers.set_drained(queue.db, replica.worker, True)
    assert not scheduling.has_work(queue.db, replica)


def test_a_name_passes_on_only_from_a_silent_worker_which_then_touches_nothing(queue):
    old, neighbour = queue.join("node"), queue.join("node.1")
    new, job, _ = replace(old, process="later"), queue.submit(), queue.submit()
    queue.claim(old), queue.claim(neighbour)
    with pytest.raises(NameTaken, match="under the name node;"):
        pools.join(queue.db, TINY, [new])

    fall_silent(queue, old)
    pools.join(queue.db, TINY, [new])
    freed = transitions.expire_leases(queue.db, AT_ONCE, of_worker="node")
    assert [record.id for record in freed] == [job.id]
    assert queue.claim(old) is None
    ticket = queue.claim(new).ticket
    assert (transitions.held_by(queue.db, old), transitions.held_by(queue.db, new)) == (
        set(),
        {ticket},
    )
    replicas.report(queue.db, old, "unwell")
    replicas.remove(queue.db, "node", process=old.process)
    assert queue.sql("SELECT process, state FROM replicas WHERE worker = 'node'") == [
        ("later", "starting")
    ]
