"""An elastic node's rows in the database, with no ranks behind them."""

from dataclasses import replace

from reelq.jobs.fleet import pools, replicas
from reelq.jobs.fleet.pace import Pace, record_pace
from reelq.jobs.fleet.replicas import ReplicaInfo
from reelq.spec.binding import binding_of
from reelq.spec.card import Capacity
from reelq.spec.teams import teams_of
from support.queues import TINY

TEAMS = {(team.ranks.start, len(team.ranks)): team for team in teams_of(4, TINY.architecture)}
ROOMY = Capacity(replica="GPU", memory=10**9, reserved=0, bytes_per_token=1, bytes_per_pixel=1e-6)


class ElasticNode:
    """Four replicas, which count as responsive however slow the test is."""

    def __init__(self, queue, capacity=ROOMY):
        self.queue = queue
        first = ReplicaInfo("n.0", "n", ("default",), binding_of(TINY), "single", 1, 600, capacity)
        self.ranks = [replace(first, id=f"n.{rank}", elastic_ranks=4) for rank in range(4)]
        pools.join(queue.db, TINY, self.ranks)
        for rank in range(4):
            self._report(rank, "idle")

    def measure(self, single, pair, all_four):
        """Record how many seconds the tests' usual job takes on one, two and four ranks."""
        job = self.queue.submit()
        [(work,)] = self.queue.sql("SELECT work FROM jobs WHERE id = :id", id=job.id)
        self.queue.service.cancel(job.id, None)
        for seconds, team in (single, None), (pair, TEAMS[0, 2]), (all_four, TEAMS[0, 4]):
            record_pace(self.queue.db, self.ranks[0], "default", Pace(work, seconds, 0), team)

    def occupy(self, ranks, priority="bulk"):
        for rank in ranks:
            self.queue.submit(priority=priority)
            assert self.claim(rank).team is None

    def claim(self, rank, **options):
        claim = self.queue.claim(self.ranks[rank], **options)
        if claim:
            self._report(rank, "busy")
        return claim

    def preempt(self, rank):
        return self.claim(rank, preempting_in=["default"])

    def _report(self, rank, state):
        replicas.report(self.queue.db, self.ranks[rank], state)
        self.queue.sql("UPDATE replicas SET seen_at = :t, live_until = :t", t="2999-01-01")
