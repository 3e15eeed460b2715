"""Reads the replicas and the waiting jobs of a pool with several layouts, for `dispatch`."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import sqlalchemy as sa

from ...spec.admission import Size, fits, size_limit
from ...spec.card import Capacity
from ...spec.job import PRIORITIES
from ...spec.teams import Team, fits_beside, teams_of
from ..db.database import Database, Row, now
from ..db.lanes import head_of
from ..db.tables import has_status, jobs, replica_pools, replicas
from ..fleet.dispatch import CROWD, Candidate, Waiting, jobs_for
from ..fleet.pace import LayoutPaces
from ..fleet.pools import parse_card
from ..fleet.replicas import IN_POOLS, IS_RESPONSIVE, ReplicaInfo, members_of, parse_capacity
from .transitions import may_be_paused

_RESPONSIVE = (
    sa.select(*replicas.c["id", "worker", "layout", "gpus", "state", "home", "capacity"])
    .add_columns(*replicas.c["elastic_ranks", "joined_job", "joined_attempt"])
    .select_from(IN_POOLS)
    .where(replica_pools.c.pool == sa.bindparam("pool"), IS_RESPONSIVE)
)
_RUNNING = sa.select(
    *jobs.c["id", "attempt_number", "replica_id", "pool", "priority", "deferrals"],
    *jobs.c["work", "step", "steps", "need_tokens"],
    jobs.c.provenance["layout"].as_string().label("layout"),
    jobs.c.provenance["gpus"].as_integer().label("gpus"),
).where(has_status("running"), jobs.c.replica_id.in_(sa.bindparam("replicas", expanding=True)))


class Offer(NamedTuple):
    """What a replica may claim from a lane."""

    job_id: str | None = None
    """None stands for the lane's oldest job."""
    team: Team | None = None


def _first_of_lane() -> sa.Select[Any]:
    """Return a query for a lane's first `CROWD` jobs, with the time since when each has waited."""
    head = head_of(sa.bindparam("lane"))
    job = head.selected_columns.id.table.c
    # A job that has run before has waited only since then.
    since = sa.func.coalesce(job.busy_until, job.created_at).label("since")
    columns = (
        *job["id", "lane_id", "priority", "deferrals", "work", "step", "steps"],
        *job["need_tokens", "need_pixels"],
    )
    return head.with_only_columns(*columns, since, now().label("now")).limit(CROWD)


_FIRST_OF_LANE = _first_of_lane()


def offers(
    db: Database, replica: ReplicaInfo, pool: Row, lanes: Sequence[Row], *, idle: bool
) -> dict[int, Offer]:
    """Return what the replica may claim now, by the id of each lane that has something for it.

    `lanes` have waiting jobs, and are in the order of their turns.
    """
    with db.connect() as connection:
        fleet = _Fleet(connection, pool, replica, idle)
        offered: dict[int, Offer] = {}
        contested: list[Row] = []
        for priority in PRIORITIES:
            lane_ids = [lane.lane_id for lane in lanes if lane.priority == priority]
            found = None
            if priority == "interactive" or any(other.idle for other in fleet.others):
                found = _in_turn(connection, lane_ids)
            if found is None:  # No other replica competes for them, or there are enough for all.
                offered |= dict.fromkeys(lane_ids, Offer())
            else:
                contested += found
    lane_of = {job.id: job.lane_id for job in contested}
    asking = Candidate(replica.id, replica.gpus, idle)
    waiting = [fleet.waiting(job) for job in contested]
    for job_id, place in jobs_for(asking, fleet.others, waiting, fleet.members).items():
        offered.setdefault(lane_of[job_id], Offer(job_id, fleet.teams.get(place)))
    return offered


def _in_turn(connection: sa.Connection, lane_ids: Sequence[int]) -> list[Row] | None:
    """Return the lanes' jobs as the lanes would take turns, or None from `CROWD` jobs on."""
    by_lane: list[Sequence[Row]] = []
    count = 0
    for lane_id in lane_ids:
        by_lane.append(connection.execute(_FIRST_OF_LANE, {"lane": lane_id}).all())
        count += len(by_lane[-1])
        if count >= CROWD:
            return None
    return [job for one_round in zip_longest(*by_lane) for job in one_round if job is not None]


class _Room(NamedTuple):
    """What decides whether a replica can hold a job."""

    capacity: Capacity | None
    limit: Size | None
    paused_tokens: list[int]
    """The tokens of each job that an interactive one would pause."""


class _Fleet:
    """The replica that asks, the pool's other responsive replicas, and the teams among them."""

    def __init__(
        self, connection: sa.Connection, pool: Row, asking: ReplicaInfo, idle: bool
    ) -> None:
        self._card, self._paces = parse_card(pool.card), LayoutPaces(connection, pool)
        rows = connection.execute(_RESPONSIVE, {"pool": pool.name}).all()
        ids = [asking.id, *(row.id for row in rows)]
        # A job that has taken its last step leaves the GPUs in a moment.
        found = connection.execute(_RUNNING, {"replicas": ids})
        running = [job for job in found if job.step != job.steps]
        self.others: list[Candidate] = []
        """The other replicas that a job could be left to."""
        self.teams: dict[str, Team] = {}
        self.members: dict[str, list[str]] = {}
        self._layouts = {asking.id: (asking.layout, asking.gpus)}
        own = [] if idle else [job for job in running if job.replica_id == asking.id]
        self._rooms = {asking.id: self._room(asking.capacity, own)}
        may_join = {asking.id}
        for row in rows:
            if row.id == asking.id:
                continue
            held = [job for job in running if job.replica_id == row.id or _has_joined(row, job)]
            if row.home != pool.name and any(job.pool != pool.name for job in held):
                continue  # It may go on with a pool that it prefers for as long as that has work.
            self._layouts[row.id] = row.layout, row.gpus
            self._rooms[row.id] = self._room(parse_capacity(row.capacity), held)
            self.others.append(self._candidate(row, held))
            # Replicas with a backlog of normal jobs would never all be free at once.
            if all(job.priority == "interactive" or may_be_paused(job) for job in held):
                may_join.add(row.id)
        self._add_teams({row.worker: row.elastic_ranks or 0 for row in rows}, may_join)

    def waiting(self, job: Row) -> Waiting:
        """Describe a job for `dispatch`, with its time wherever it fits."""
        places = {replica_id: [replica_id] for replica_id in self._rooms}
        # A job that has been deferred may have run a team out of memory.
        if job.priority == "interactive" and not job.deferrals:
            places |= self.members
        seconds = {
            place: self._seconds_left(job, *self._layouts[place])
            for place, members in places.items()
            if all(self._can_hold(job, self._rooms[member], len(members)) for member in members)
        }
        return Waiting(job.id, job.priority, seconds, (job.now - job.since).total_seconds())

    def _add_teams(self, node_sizes: dict[str, int], may_join: set[str]) -> None:
        for worker, ranks in node_sizes.items():
            for team in teams_of(ranks, self._card.architecture):
                members = members_of(worker, team)
                if may_join.issuperset(members):
                    name = " ".join(members)
                    self.teams[name], self.members[name] = team, members
                    self._layouts[name] = team.layout.label, team.layout.gpus

    def _candidate(self, row: Row, held: Sequence[Row]) -> Candidate:
        blocking = [job for job in held if not may_be_paused(job)]
        if blocking:
            free_in = sum(self._seconds_left(job, job.layout, job.gpus) for job in blocking)
        else:  # It can pause its jobs after their current step, which is half done on average.
            free_in = sum(
                self._paces.seconds(job.work, row.layout, row.gpus) / (2 * (job.steps or 1))
                for job in held
            )
        idle = row.state != "busy" and not held
        return Candidate(row.id, row.gpus, idle, free_in, is_blocked=bool(blocking))

    def _room(self, capacity: Capacity | None, held: Sequence[Row]) -> _Room:
        paused = [job.need_tokens or 0 for job in held if may_be_paused(job)]
        return _Room(capacity, size_limit(capacity, self._card.capacity), paused)

    def _can_hold(self, job: Row, room: _Room, ranks: int) -> bool:
        size = Size(job.need_tokens or 0, job.need_pixels or 0)
        if room.limit and not fits(size, room.limit):
            return False
        if room.capacity is None or job.priority != "interactive":
            return True
        return fits_beside(size, ranks, room.paused_tokens, room.capacity, self._card.architecture)

    def _seconds_left(self, job: Row, layout: str, gpus: int) -> float:
        # Decoding counts as one more step.
        done: float = job.step / (job.steps + 1) if job.steps else 0
        return self._paces.seconds(job.work, layout, gpus) * (1 - done)


def _has_joined(replica: Row, job: Row) -> bool:
    return bool((replica.joined_job, replica.joined_attempt) == (job.id, job.attempt_number))
