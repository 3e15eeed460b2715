"""The routes that only the dashboard calls, and the figures behind its words."""

import numpy as np
import pytest

from reelq.jobs.auth import keys
from reelq.jobs.fleet import replicas, workers
from reelq.jobs.queue import transitions
from support.api import bearer, refusal
from support.batches import Bench, rows
from support.pages import on_both_databases
from support.samples import npy


def standing(http, job_id, **options):
    return http.get("/dashboard/standings", params={"job": job_id}, **options).json().get(job_id)


@on_both_databases
def test_a_bulk_job_is_preempted_only_while_an_interactive_one_takes_steps(queue, served):
    replica, other = queue.join(), queue.join("other")
    bulk = queue.submit(priority="bulk").id
    queue.claim(replica)
    queue.submit(priority="interactive"), queue.claim(other)
    assert not standing(served, bulk)["preempted"]

    urgent = queue.submit(priority="interactive")
    claim = queue.claim(replica)
    assert standing(served, bulk)["preempted"] and not standing(served, urgent.id)["preempted"]
    held = workers.describe(queue.db).data[1].replicas[0].jobs
    assert {job.id: job.preempted for job in held} == {bulk: True, urgent.id: False}
    transitions.heartbeat(queue.db, claim.ticket, 30, urgent.progress.steps, 1)
    assert not standing(served, bulk)["preempted"]


@on_both_databases
def test_a_rows_cancelled_job_says_why_and_keeps_its_row_after_a_retry(queue, served):
    bench = Bench(queue)
    bench.add(rows(1))
    first = bench.rows()[0].job_id
    bench.do("cancel")
    why = {"preempted": False, "cancelled_because": "Its batch was cancelled"}
    assert standing(served, first) == why | {"retried": False}
    bench.retry()
    assert standing(served, first)["retried"]
    links = served.get(f"/dashboard/jobs/{first}/links").json()
    assert (links["row_id"], links["retries"]) == ("0", [bench.rows()[0].job_id])
    assert standing(served, first, headers=bearer(keys.create(queue.db, "bob")[1])) is None


@on_both_databases
def test_a_tenant_hears_of_its_own_unserved_pools_and_of_draining_before_drained(queue, served):
    replica = queue.join("node1")
    queue.submit("ann"), queue.submit("ann")
    claim = queue.claim(replica)
    workers.set_drained(queue.db, "node1", True)
    ann, bob = (bearer(keys.create(queue.db, name)[1]) for name in ("ann", "bob"))

    def messages(headers):
        unserved = served.get("/dashboard/notices", headers=headers).json()["unserved"]
        return [pool["message"] for pool in unserved]

    assert messages(ann) == ["Jobs are waiting in pool default, and its workers are draining"]
    assert messages(bob) == []
    assert replicas.why_none_is_ready(queue.db).endswith("is draining")
    queue.complete(claim.ticket)
    assert messages(ann)[0].endswith("are drained")
    refusal(served.get("/dashboard/tenants", headers=ann), 403)


def test_a_lost_workers_notice_ends_when_another_takes_its_place(queue, served):
    def lost():
        return served.get("/dashboard/notices").json()["lost"]

    for replica in [queue.join(name) for name in ("steady", "a", "b")]:
        replicas.report(queue.db, replica, "busy")
    replicas.mark_lost(queue.db, "a"), replicas.mark_lost(queue.db, "b")
    queue.join("elsewhere", ("night",))
    assert lost() == ["a", "b"]
    queue.join("c")
    assert lost() == ["a"]
    replicas.mark_lost(queue.db, "c"), queue.join("d")
    assert lost() == ["a"]
    queue.join("e")
    assert lost() == []
    assert len(served.get("/admin/workers").json()["lost"]) == 3


@on_both_databases
def test_a_job_that_is_deleted_before_it_ends_counts_as_cancelled(queue, served):
    replica = queue.join()
    job_ids = [queue.submit().id for _ in range(3)]
    queue.run_next(replica), queue.claim(replica)
    for job_id in job_ids:
        served.delete(f"/jobs/{job_id}")
    ended = served.get("/admin/stats").json()["jobs"]
    assert (ended["succeeded"], ended["cancelled"]) == (1, 2)


@pytest.mark.parametrize(
    "content",
    [
        b",0,1\n0,0.5,1.0\n1,-1.0,0.0\n",
        "x;y\r\n0,5;1\r\n-1;0\r\n".encode("utf-16"),
        npy(np.array([[0.5, 1], [-1, 0]])),
    ],
    ids=["pandas", "Excel", "NumPy"],
)
def test_the_server_reads_the_action_files_that_the_commands_read(served, content):
    answer = served.post("/dashboard/actions", files={"file": content})
    assert answer.json() == [[0.5, 1], [-1, 0]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"0,1\n0.5,1\n", "action: its first row, 0,1, may be a header"),
        (b"0.1,1\n0,up\n", 'action: line 2: "up"'),
        (b'[[0, "up"]]', '"up"'),
        (b"", "not a list of rows"),
    ],
)
def test_a_bad_action_file_is_refused_with_its_cause(served, content, cause):
    assert cause in refusal(served.post("/dashboard/actions", files={"file": content}), 422)
