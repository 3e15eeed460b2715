"""Which replica or team takes which job, in a pool that has several layouts or elastic nodes.

Each replica works this out for itself when it could start a job. No job is ever reserved, so a
replica that has gone is simply missing from the next calculation.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...spec.request import Priority
from .replicas import POLL_SECONDS

CROWD = 100
"""With this many jobs of one priority waiting, every replica is needed, and takes them in order."""
TEAM_SECONDS = 1.0
"""A team must promise to save this much. Less is not worth the pause of its replicas' jobs."""


@dataclass(frozen=True)
class Candidate:
    """A replica that is ready."""

    id: str
    gpus: int
    idle: bool
    free_in: float = 0
    """The seconds until it could start an interactive job, for which it would pause a bulk one."""
    is_blocked: bool = False
    """Whether it runs a job that cannot be paused."""


@dataclass(frozen=True)
class Waiting:
    """A job that waits for a replica."""

    id: str
    priority: Priority
    seconds: Mapping[str, float]
    """How long the job would take on each replica or team that can hold it, by their ids."""
    waited: float = 0


def jobs_for(
    asking: Candidate,
    others: Sequence[Candidate],
    waiting: Sequence[Waiting],
    teams: Mapping[str, Sequence[str]] | None = None,
) -> dict[str, str]:
    """Deal out the `waiting` jobs in their order, and return those that `asking` may start now.

    Each job's id maps to the id of `asking`, or of a team that it is in. `teams` has their members.

    An interactive job goes where it would end soonest, even if it has to wait there. Other jobs
    never wait for a replica: a normal one gets the quickest idle one, and a bulk one the idle one
    with the fewest GPUs.
    """
    replicas = {replica.id: replica for replica in (asking, *others)}
    members: dict[str, Sequence[str]] = {name: [name] for name in replicas} | dict(teams or {})
    free_in = {name: replica.free_in for name, replica in replicas.items()}
    idle = {name for name, replica in replicas.items() if replica.idle}
    blocked = {name for name, replica in replicas.items() if replica.is_blocked}
    can_start = [
        place
        for place in members
        if asking.id in members[place] and blocked.isdisjoint(members[place])
    ]

    def end_of(job: Waiting, place: str) -> float:
        return max(free_in[name] for name in members[place]) + job.seconds[place]

    def cost(job: Waiting, place: str) -> tuple[float, int, bool]:
        """Return the figure to minimise. A tie goes to idle replicas, and then to `asking`."""
        is_elsewhere = asking.id not in members[place]
        if job.priority == "interactive":
            margin = 0 if place in replicas else TEAM_SECONDS
            return end_of(job, place) + margin, len(set(members[place]) - idle), is_elsewhere
        if job.priority == "normal":
            return job.seconds[place], 0, is_elsewhere
        return replicas[place].gpus, 0, is_elsewhere

    own = {}
    for job in waiting:
        able = [place for place in members if place in job.seconds]
        if job.priority != "interactive":
            able = [place for place in able if place == asking.id or place in idle]
        elif asking.id in able and job.waited > job.seconds[asking.id] + 3 * POLL_SECONDS:
            # It would have ended here by now, so the estimates must be wrong.
            able = [place for place in able if place in can_start]
        if not able:
            continue
        chosen = min(able, key=lambda place: cost(job, place))
        free_in |= dict.fromkeys(members[chosen], end_of(job, chosen))
        idle.difference_update(members[chosen])
        if chosen in can_start:
            own[job.id] = chosen
    return own
