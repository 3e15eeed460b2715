"""Simulates a node that has an endless bulk backlog, and gets interactive jobs at random times.

The service's own `jobs_for` decides where each of those goes. All jobs are alike, and claiming or
pausing one takes no time. A team starts once the last of its replicas has ended its step, and the
others are idle until then.
"""

import math
import random
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from ...jobs.fleet.dispatch import CROWD, Candidate, Waiting, jobs_for
from ...jobs.settings import Settings

_BULK_SHARE = Settings.model_fields["bulk_share"].default
_INSTANT = 1e-6


@dataclass(frozen=True)
class Times:
    """How long one job takes on a replica, in seconds."""

    gpus: int
    steps: int
    step: float
    decode: float
    finish: float
    """From the end of decoding to the downloaded file. The next job runs meanwhile."""

    @property
    def busy(self) -> float:
        return self.steps * self.step + self.decode


@dataclass(frozen=True)
class Outcome:
    clips_an_hour: float
    """Bulk and interactive ones together."""
    p95_seconds: float
    """The latency of interactive jobs, waiting included. It is infinite if they pile up."""


@dataclass
class _Replica:
    id: str
    times: Times
    bulk_seconds: float
    """Its time on bulk jobs up to `resumes_at`, which tells where their steps end."""
    resumes_at: float = 0
    """The end of its latest interactive job."""
    owed: float = 0
    """The seconds that its paused bulk job may still run before it is paused again."""
    pausable_at: float = 0

    def bulk_seconds_at(self, moment: float) -> float:
        return self.bulk_seconds + max(moment - self.resumes_at, 0)

    def next_chance(self, moment: float) -> float:
        """Return when it can next start a job: after any step but the last, or after decoding."""
        times, start = self.times, max(moment, self.pausable_at)
        into_job = (self.bulk_seconds_at(start) - _INSTANT) % times.busy
        steps = math.ceil(into_job / times.step)
        boundary = steps * times.step if steps < times.steps else times.busy
        return start + max(boundary - into_job - _INSTANT, 0)

    def as_candidate(self, moment: float) -> Candidate:
        is_blocked = moment < self.resumes_at
        free_in = self.resumes_at - moment if is_blocked else self.times.step / 2
        return Candidate(self.id, self.times.gpus, False, free_in, is_blocked)

    def pause(self, moment: float, until: float) -> None:
        """Pause the bulk job, which earns its share of time, as in a worker."""
        self.owed = max(self.owed - (moment - self.resumes_at), 0)
        self.owed += (until - moment) * _BULK_SHARE / (1 - _BULK_SHARE)
        self.bulk_seconds = self.bulk_seconds_at(moment)
        self.resumes_at = until
        self.pausable_at = self.resumes_at + max(self.owed - self.times.step, 0)


def simulate(
    node: Sequence[Times],
    jobs_an_hour: float,
    jobs: int,
    seed: int = 0,
    teams: Mapping[range, Times] | None = None,
) -> Outcome:
    """Run until that many interactive jobs have started. A seed gives every node the same ones.

    An elastic node has `teams`, which are keyed by the numbers of their replicas.
    """
    rng = random.Random(seed)
    arrivals = deque(accumulate(rng.expovariate(jobs_an_hour / 3600) for _ in range(jobs)))
    replicas = [
        _Replica(str(number), times, rng.uniform(0, times.busy))
        for number, times in enumerate(node)
    ]
    times_on = {replica.id: replica.times for replica in replicas}
    times_on |= {str(ranks): times for ranks, times in (teams or {}).items()}
    members = {str(ranks): [str(rank) for rank in ranks] for ranks in teams or {}}
    job_seconds = {place: times.busy for place, times in times_on.items()}
    clips_before = _bulk_clips(replicas, 0)
    moment = 0.0
    waiting: list[float] = []  # These are the times at which the waiting jobs arrived.
    latencies = []
    may_claim: list[_Replica] = []
    while (arrivals or waiting) and len(waiting) < CROWD:
        if waiting and may_claim:
            chances = [(other.next_chance(moment), other) for other in may_claim]
            moment, replica = min(chances, key=lambda chance: chance[0])
        else:
            moment, replica = math.inf, replicas[0]
        if arrivals and arrivals[0] < moment:
            moment = arrivals.popleft()
            waiting.append(moment)
            may_claim = replicas
            continue
        asking = Candidate(replica.id, replica.times.gpus, idle=False)
        others = [other.as_candidate(moment) for other in replicas if other is not replica]
        queue = [
            Waiting(str(number), "interactive", job_seconds, moment - arrived_at)
            for number, arrived_at in enumerate(waiting)
        ]
        if own := jobs_for(asking, others, queue, members):
            number, place = next(iter(own.items()))
            taken = [replicas[int(name)] for name in members.get(place, [place])]
            end = _run_interactive(taken, moment, times_on[place].busy)
            latencies.append(end + times_on[place].finish - waiting.pop(int(number)))
            may_claim = replicas
        elif teams:
            replica.pausable_at = moment + 2 * _INSTANT  # It asks again after its next step.
        else:
            # Until a job comes or starts, the replicas of this layout would get the same answer.
            may_claim = [other for other in may_claim if other.times != replica.times]
    end = max(replica.resumes_at for replica in replicas)
    clips = len(latencies) + _bulk_clips(replicas, end) - clips_before
    p95 = math.inf if waiting else float(np.percentile(latencies, 95))
    return Outcome(clips * 3600 / end, p95)


def _run_interactive(replicas: Sequence[_Replica], claimed_at: float, seconds: float) -> float:
    """Pause each replica at its next chance, and return when the job ends."""
    pauses = [replica.next_chance(claimed_at) for replica in replicas]
    end = max(pauses) + seconds
    for replica, moment in zip(replicas, pauses, strict=True):
        replica.pause(moment, until=end)
    return end


def _bulk_clips(replicas: Sequence[_Replica], moment: float) -> float:
    return sum(replica.bulk_seconds_at(moment) / replica.times.busy for replica in replicas)
