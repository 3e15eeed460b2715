"""A replica with a real rank, whose loop the test turns by hand."""

import io

import pytest

from reelq.jobs.fleet import replicas
from reelq.jobs.storage import uploads
from reelq.spec.upload import Source
from reelq.worker.replica import ReplicaLoop
from reelq.worker.stages.prepare import Preparer
from support.actions import pixels, request_for
from support.samples import image
from support.service import PATIENCE
from support.transfer import lossless


class Bench:
    """One replica's loop on a queue. No thread runs it or its heartbeat."""

    def __init__(self, queue, ranks, scratch):
        self.queue, self.ranks, self.scratch = queue, ranks, scratch
        self.fatal = []
        self.enrol()

    @property
    def open_jobs(self):
        """The steppers of the jobs that are open on the ranks."""
        return list(self.replica.runner.steppers.values())

    def enrol(self, **options):
        """Put a new replica on the same ranks."""
        settings, db, store = self.queue.settings, self.queue.db, self.queue.store
        self.info = self.queue.join(**options)
        self.preparer = Preparer(settings, db, store, self.scratch, self.ranks.plan.max_batch)
        parts = settings, db, store, self.ranks, self.info, self.scratch, self.preparer
        self.replica = ReplicaLoop(*parts, on_fatal=self.fatal.append)

    def turn(self, times=1):
        for _ in range(times):
            self.replica.wake()
            self.replica.heartbeat.beat()
            self.replica.take_turn()

    def attempt(self, job):
        """Turn the loop until one more of the job's attempts has ended, and return the job."""
        before = len(self.outcomes(job))
        for _ in range(100):
            self.turn()
            is_open = any(stepper.job.id == job.id for stepper in self.open_jobs)
            assert is_open or self.replica.finisher.is_empty(within=PATIENCE)
            if len(self.outcomes(job)) > before:
                return self.queue.get(job.id)
        pytest.fail("No attempt ended")

    def outcomes(self, job):
        query = "SELECT outcome FROM attempts WHERE job_id = :id ORDER BY attempt"
        return [outcome for (outcome,) in self.queue.sql(query, id=job.id)]

    def trouble(self):
        """Take a turn, and return why the replica says that it is not ready."""
        self.turn()
        return replicas.why_none_is_ready(self.queue.db)

    def claim_count(self):
        return self.queue.sql("SELECT sum(attempt_number) FROM jobs")[0][0]


def refuse_uploads(monkeypatch, store, matching, error):
    def put(key, *arguments, real=store.put):
        if matching in key:
            raise error
        real(key, *arguments)

    monkeypatch.setattr(store, "put", put)


def rollout(queue, **fields):
    """Submit a policy of three chunks, of two steps each."""
    content = uploads.Content.of("default", io.BytesIO(image(pixels(1, 48, 32)[0])))
    start = uploads.add(queue.db, queue.store, content, "image", Source(48, 32)).id
    chain = dict(input=start, num_chunks=3, num_inference_steps=2)
    return queue.submit(**request_for("policy", **chain | fields))


def transfer(queue):
    """Submit three chunks of two steps each, with a control that is derived as they go."""
    content = uploads.Content.of("default", io.BytesIO(lossless(pixels(13, 48, 32))))
    scene = uploads.add(queue.db, queue.store, content, "video", Source(48, 32, 13, 24)).id
    chain = dict(size="48x32", num_video_frames_per_chunk=5, num_inference_steps=2)
    return queue.submit(input=scene, controls={"edge": {}}, seed=1, **chain)
