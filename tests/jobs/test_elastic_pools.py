"""Which ranks of an elastic node a job takes, through real claims."""

import pytest

from reelq.jobs.fleet import workers
from reelq.jobs.queue import scheduling, transitions
from reelq.jobs.queue.eta import EtaEstimator
from reelq.jobs.stats import ledger
from reelq.jobs.stats.totals import UsageKey, add_up
from support.elastic import ROOMY, TEAMS, ElasticNode
from support.queues import AT_ONCE, CRASH


@pytest.fixture
def node(queue):
    return ElasticNode(queue)


@pytest.mark.parametrize(
    ("seconds", "ranks"), [((180, 92, 48), 4), ((180, 92, 95), 2), ((1.2, 0.6, 0.3), 1)]
)
def test_an_interactive_job_takes_the_ranks_on_which_it_was_measured_to_end_soonest(
    queue, node, seconds, ranks
):
    node.measure(*seconds)
    job = queue.submit(priority="interactive")
    team = node.claim(1).team
    assert team == TEAMS.get((0, ranks))
    assert queue.sql("SELECT provenance ->> 'layout' FROM jobs WHERE id = :id", id=job.id) == [
        (team.layout.label if team else "single",)
    ]


def test_idle_ranks_are_taken_first(queue, node):
    node.measure(180, 92, 95)
    node.occupy([0])
    queue.submit(priority="interactive")
    assert scheduling.pools_to_preempt(queue.db, node.ranks[0]) == set()
    assert node.preempt(0) is None and node.claim(1) is None
    assert node.claim(3).team == TEAMS[2, 2]


def test_a_team_pauses_bulk_jobs_and_shows_who_has_joined_until_its_attempt_ends(queue, node):
    node.measure(180, 92, 48)
    node.occupy(range(4))
    job = queue.submit(priority="interactive")
    assert scheduling.pools_to_preempt(queue.db, node.ranks[2]) == {"default"}
    claim = node.preempt(2)

    def shown():
        [worker] = workers.describe(queue.db).data
        return [(replica.wide_job, replica.jobs[0].preempted) for replica in worker.replicas]

    assert claim.team == TEAMS[0, 4] and shown() == [(job.id, True)] * 4
    assert EtaEstimator(queue.db).of(claim.job).seconds < 60
    transitions.fail(queue.db, claim.ticket, CRASH, 1, AT_ONCE)
    assert shown() == [(None, False)] * 4


def test_a_job_waits_for_a_team_that_is_soon_free_but_never_for_normal_jobs(queue, node):
    node.measure(180, 92, 48)
    node.occupy([0], "normal")
    queue.submit(priority="interactive")
    first = node.claim(2)
    assert first.team == TEAMS[2, 2]
    transitions.record(queue.db, first.ticket, step=first.job.steps - 1)
    queue.submit(priority="interactive")
    assert node.claim(1) is None
    queue.complete(first.ticket)
    assert node.claim(2).team == TEAMS[2, 2]


@pytest.mark.parametrize(("room_in_jobs", "ranks"), [(1.4, 1), (1.1, 2), (0.7, 4), (0.5, None)])
def test_a_job_goes_only_where_it_fits_beside_the_paused_ones(queue, room_in_jobs, ranks):
    node = ElasticNode(queue, ROOMY.model_copy(update={"memory": int(1200 * room_in_jobs)}))
    node.measure(10, 20, 30)
    node.occupy(range(4))
    queue.submit(priority="interactive")
    queue.sql("UPDATE jobs SET need_tokens = 1200")
    claim = node.preempt(0)
    assert (claim and (len(claim.team.ranks) if claim.team else 1)) == ranks


def test_a_job_that_was_deferred_stays_on_one_rank(queue, node):
    node.measure(180, 92, 48)
    queue.submit(priority="interactive")
    transitions.defer(queue.db, node.claim(0).ticket, CRASH, 1, AT_ONCE)
    assert node.claim(0).team is None


def test_a_teams_time_is_not_also_counted_as_idle(queue, node):
    node.measure(180, 92, 48)
    queue.submit(priority="interactive")
    transitions.heartbeat(queue.db, node.claim(0).ticket, 600, 1, 8.0)
    with queue.db.connect() as connection:
        totals = add_up(connection.execute(ledger.RUNNING_SO_FAR), "month")
    sums = {key: dict(total.sums) for (_, key), total in totals.items()}
    assert sums[UsageKey("default", "single")]["taken.gpu"] == pytest.approx(8)
    assert sums[UsageKey("default", "cfg2-ulysses2", "default")]["gpu.running"] == pytest.approx(8)
