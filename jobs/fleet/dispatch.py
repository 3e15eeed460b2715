"""Which replica takes which job, in a pool whose replicas have several layouts.

Each replica works this out for itself when it could start a job. No job is ever reserved, so a
replica that has gone is simply missing from the next calculation.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...spec.request import Priority
from .replicas import POLL_SECONDS

CROWD = 100
"""With this many jobs of one priority waiting, every replica is needed, and takes them in order."""


@dataclass(frozen=True)
class Candidate:
    """A replica that is ready."""

    id: str
    gpus: int
    idle: bool
    free_in: float = 0
    """The seconds until it could start an interactive job, for which it would pause a bulk one."""


@dataclass(frozen=True)
class Waiting:
    """A job that waits for a replica."""

    id: str
    priority: Priority
    seconds: Mapping[str, float]
    """How long the job would take on each replica that can hold it, by the replica's id."""
    waited: float = 0


def jobs_for(
    asking: Candidate, others: Sequence[Candidate], waiting: Sequence[Waiting]
) -> list[Waiting]:
    """Deal out the `waiting` jobs in their order, and return those that go to `asking`.

    An interactive job goes where it would end soonest, even if it has to wait there. Other jobs
    never wait for a replica: a normal one gets the quickest idle one, and a bulk one the idle one
    with the fewest GPUs.
    """
    replicas = (asking, *others)  # The replica that asks comes first, and so wins every tie.
    free_in = {replica.id: replica.free_in for replica in replicas}
    idle = {replica.id for replica in replicas if replica.idle}

    def cost(job: Waiting, replica: Candidate) -> tuple[float, bool]:
        """Return the figure to minimise, and a flag that makes a replica lose a tie."""
        seconds = job.seconds[replica.id]
        if job.priority == "interactive":
            return free_in[replica.id] + seconds, replica.id not in idle
        if job.priority == "normal":
            return seconds, False
        return replica.gpus, False

    own = []
    for job in waiting:
        able = [replica for replica in replicas if replica.id in job.seconds]
        if job.priority != "interactive":
            able = [replica for replica in able if replica is asking or replica.id in idle]
        elif asking in able and job.waited > job.seconds[asking.id] + 3 * POLL_SECONDS:
            able = [asking]  # It would have ended here by now, so the estimates must be wrong.
        if not able:
            continue
        chosen = min(able, key=lambda replica: cost(job, replica))
        free_in[chosen.id] += job.seconds[chosen.id]
        idle.discard(chosen.id)
        if chosen is asking:
            own.append(job)
    return own
