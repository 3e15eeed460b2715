"""Which saved states count, what they do to a job's attempts, and when their files go."""

import io

import pytest

from reelq.jobs.db.tables import jobs
from reelq.jobs.queue import transitions
from reelq.jobs.queue.transitions import RetryPolicy
from reelq.jobs.storage import garbage, states
from reelq.jobs.storage.states import SavedState
from support.queues import AT_ONCE, CRASH


def upload(queue, ticket, step, chunk=0):
    state = SavedState(ticket.job_id, chunk, step, ticket.attempt, ["single"], "", "", 5)
    assert transitions.begin_save(queue.db, ticket)
    queue.store.put(state.key, io.BytesIO(b"state"), "application/octet-stream")
    return state


def save(queue, ticket, step, chunk=0):
    state = upload(queue, ticket, step, chunk)
    assert transitions.save(queue.db, state)
    return state


def kept(queue):
    garbage.sweep(queue.db, queue.store)
    return {key for key in queue.stored() if "-state." in key}


def test_a_state_replaces_that_of_its_chunk_and_a_late_one_is_void(queue):
    replica, job = queue.join(), queue.submit()
    first = queue.claim(replica).ticket
    _, finished, latest = (
        save(queue, first, step, chunk) for step, chunk in [(1, 0), (2, 0), (3, 1)]
    )
    assert transitions.save(queue.db, latest)  # The first answer may have been lost.
    late = upload(queue, first, 4, chunk=1)
    transitions.hand_back(queue.db, first, 0)
    second = queue.claim(replica).ticket
    assert not any(transitions.save(queue.db, state) for state in (late, latest))
    assert states.of_job(queue.db, job.id) == [finished, latest]
    assert kept(queue) == {finished.key, latest.key}
    again = save(queue, second, 1)
    assert states.of_job(queue.db, job.id) == [again] and kept(queue) == {again.key}


def test_only_attempts_that_get_no_further_count(queue):
    replica, job, seen = queue.join(), queue.submit(), []
    for step in (1, 2, 3, 4, 5, 5, 2, 6, None):
        ticket = queue.claim(replica).ticket
        if step:
            save(queue, ticket, step)
        queue.lapse_leases()
        transitions.expire_leases(queue.db, AT_ONCE)
        seen.append((queue.get(job.id).attempts, queue.get(job.id).progress.step))
    assert seen[:-1] == [(0, 1), (0, 2), (0, 3), (0, 4), (0, 5), (1, 5), (2, 2), (2, 6)]
    assert queue.get(job.id).error.message.startswith("Gave up after attempt 3.")


def test_an_attempt_that_got_further_is_no_deferral(queue):
    replica, _ = queue.join(), queue.submit()
    for step in range(1, transitions.MOST_DEFERRALS + 3):
        ticket = queue.claim(replica).ticket
        save(queue, ticket, step)
        assert transitions.defer(queue.db, ticket, CRASH, 0, RetryPolicy(1, 0)) == "queued"


@pytest.mark.parametrize("ending", ["success", "failure", "cancel", "delete", "batch cancel"])
def test_states_go_when_the_job_ends_also_those_never_recorded(queue, ending):
    replica, job = queue.join(), queue.submit()
    ticket = queue.claim(replica).ticket
    save(queue, ticket, 1), upload(queue, ticket, 2)
    transitions.hand_back(queue.db, ticket, 0)
    assert len(kept(queue)) == 2
    if ending == "success":
        queue.complete(queue.claim(replica).ticket)
    elif ending == "failure":
        transitions.fail(queue.db, queue.claim(replica).ticket, CRASH, 0, None)
    elif ending == "batch cancel":
        with queue.db.transaction() as connection:
            transitions.cancel_queued(connection, jobs.c.id == job.id)
    else:
        getattr(queue.service, ending)(job.id, None)
    assert kept(queue) == set() and states.of_job(queue.db, job.id) == []
