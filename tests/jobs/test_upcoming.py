"""The guess at which jobs are claimed next."""

import io

from reelq.jobs.fleet.pace import Pace, record_pace
from reelq.jobs.queue import transitions
from reelq.jobs.queue.upcoming import upcoming_with_inputs
from reelq.jobs.storage import uploads
from reelq.spec.upload import Source
from support.samples import image


def with_input(queue, tenant, **fields):
    content = uploads.Content.of(tenant, io.BytesIO(image()))
    upload = uploads.add(queue.db, queue.store, content, "image", Source(64, 48))
    return queue.submit(tenant, input=upload.id, **fields).id


def test_one_job_is_named_for_each_that_ends_soon_and_those_are_the_next_claimed(queue):
    def upcoming():
        return {job.id for job in upcoming_with_inputs(queue.db, "default", within=3)}

    replica = queue.join()
    running = [queue.submit("running") and queue.claim(replica) for _ in range(4)]
    record_pace(queue.db, replica, "default", Pace(running[0].job.work, 100, 0))
    assert upcoming() == set()
    a = [with_input(queue, "a") for _ in range(3)]
    b = [with_input(queue, "b") for _ in range(3)]
    with_input(queue, "a", priority="bulk")
    assert upcoming() == {a[0]}
    plain = queue.submit("c", priority="interactive").id
    assert upcoming() == set()
    for claim in running[:3]:
        transitions.heartbeat(queue.db, claim.ticket, 60, claim.job.steps, 1)
    assert upcoming() == {a[0], b[0]}
    assert [queue.claim(replica).job.id for _ in range(3)] == [plain, a[0], b[0]]
