"""The job layer on a real database, with the test in the place of the workers."""

import io

import sqlalchemy as sa

from reelq.jobs.db import schema
from reelq.jobs.fleet import pools, replicas
from reelq.jobs.fleet.replicas import ReplicaInfo
from reelq.jobs.queue import scheduling, transitions
from reelq.jobs.queue.transitions import Result, RetryPolicy
from reelq.jobs.service import JobService
from reelq.jobs.settings import Settings
from reelq.spec.binding import binding_of
from reelq.spec.job import Failure, Tenant
from reelq.spec.presets import RANDOM_MODELS
from reelq.spec.request import parse_request

TINY = RANDOM_MODELS["random:tiny"]
PROVENANCE = dict(
    model=TINY.name,
    revision=None,
    layout="single",
    gpus=1,
    device="cpu",
    dtype="float32",
    checks=[],
    versions={},
)
OUTPUT = dict(sha256="0" * 64, bytes=4, width=64, height=64, num_frames=9, fps=24, checks={})
CRASH = Failure(code="ranks_lost", message="Rank 0 exited")
AT_ONCE = RetryPolicy(max_attempts=3, first_wait_seconds=0)


def result_at(key, output=OUTPUT, timings=None):
    """Return the result of an attempt whose clip has this key in the store."""
    video = dict(key=key, sha256=output["sha256"], bytes=output["bytes"], content_type="video/mp4")
    return Result({"video": video}, output, timings or {}, [], PROVENANCE)


class Queue:
    """A migrated database and a store, with the calls that a worker would make."""

    def __init__(self, folder, database_url=None, **settings):
        self.settings = Settings(data_dir=folder, database_url=database_url, **settings)
        self.service = JobService(self.settings)
        self.db, self.store = self.service.db, self.service.store
        schema.upgrade(self.db)
        self.service.prepare()

    def join(
        self, name="w", pool_names=("default",), card=TINY, state="busy", capacity=None, **options
    ):
        """Enrol a worker with one replica, and return the replica."""
        lease, layout = self.settings.lease_seconds, options.pop("layout", "single")
        replica = ReplicaInfo(
            f"{name}.0",
            name,
            pool_names,
            binding_of(card),
            layout,
            options.pop("gpus", 1),
            lease,
            capacity,
        )
        pools.join(self.db, card, [replica], **options)
        replicas.report(self.db, replica, state)
        return replica

    def submit(self, tenant="default", **fields):
        return self.service.submit(parse_request({"prompt": "A robot"} | fields), Tenant(tenant))

    def get(self, job_id):
        return self.service.get(job_id, None)

    def claim(self, replica, bulk_share=0.0, **options):
        provenance = PROVENANCE | {"layout": replica.layout, "gpus": replica.gpus}
        return scheduling.claim(self.db, replica, provenance, bulk_share, **options)

    def upload(self, ticket):
        key = f"{ticket.prefix}mp4"
        self.store.put(key, io.BytesIO(b"clip"), "video/mp4")
        return key

    def complete(self, ticket, gpu_seconds=1.0):
        result = result_at(self.upload(ticket))
        return transitions.complete(self.db, ticket, result, gpu_seconds)

    def run_next(self, replica, seconds=lambda job: 1.0, **options):
        """Claim and complete a job, which takes `seconds(job)`, and return its row."""
        claim = self.claim(replica, **options)
        scheduling.settle(self.db, claim, seconds(claim.job))
        assert transitions.complete(self.db, claim.ticket, result_at("key"), 1.0)
        return claim.job

    def lapse_leases(self):
        """Make the leases of all running jobs run out."""
        self.sql("UPDATE jobs SET lease_until = created_at WHERE status = 'running'")

    def sql(self, statement, **values):
        with self.db.connect() as connection:
            result = connection.execute(sa.text(statement), values)
            return result.all() if result.returns_rows else None

    def stored(self):
        """Return the keys of the jobs' files in the store."""
        root = self.store.path("")
        return {str(path.relative_to(root)) for path in root.glob("jobs/*/*")}
