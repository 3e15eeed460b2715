"""`reelq workers` and `reelq jobs show`, with the routes and metrics that go with them."""

import json
import threading

import pytest

from reelq import __version__
from reelq.jobs.fleet import replicas
from reelq.jobs.queue import transitions
from reelq.spec.card import Capacity
from support.api import refusal
from support.queues import AT_ONCE, CRASH, result_at
from support.service import until

pytestmark = pytest.mark.parametrize("database", ["sqlite"])

H100 = Capacity(
    replica="1 x NVIDIA H100", memory=78 << 30, reserved=0, bytes_per_token=1, bytes_per_pixel=1
)


def test_workers_are_listed_drained_resumed_and_forgotten(queue, served, cli):
    replica, _ = queue.join("node1", capacity=H100), queue.join("node2", ("previews",))
    queue.submit(), queue.submit(pool="previews")
    ticket = queue.claim(replica).ticket
    replicas.mark_lost(queue.db, "node2", "A rank cannot be killed")
    listed = cli("workers")
    _, first, second = (" ".join(line.split()) for line in listed.out.splitlines())
    assert first.startswith(
        f"node1 busy default 1 x single 1 x NVIDIA H100 78.0 GiB 1 {__version__}"
    )
    assert second.startswith("node2 lost previews")
    assert "node2: A rank cannot be killed" in listed.err
    assert "waiting in pool previews, and its workers are lost" in listed.err
    metrics = served.get("/metrics").text
    for name in ("reelq_workers_lost", "reelq_pool_unserved"):
        assert f'{name}{{pool="previews"}} 1.0' in metrics
        assert f'{name}{{pool="default"}} 0.0' in metrics

    def finish_once_drained():
        until(lambda: replicas.is_drained(queue.db, "node1"))
        queue.complete(ticket)

    assert "--all" in cli("workers", "drain", status=1).err
    assert cli("workers", "drain", "node1").out == "node1 is draining\n"
    assert cli("workers", "resume", "--all").out == "node1 is busy\n"
    threading.Timer(0.2, finish_once_drained).start()
    assert cli("workers", "drain", "--all", "--wait").out == "node1 is drained\n"
    assert "alive" in cli("workers", "forget", "node1", status=1).err
    cli("workers", "forget", "node2")
    assert json.loads(cli("workers", "--json").out)["lost"] == []
    assert "after drain" in cli("workers", "--json", "drain", "node1", status=2).err


def test_a_job_is_shown_with_its_stages_attempts_and_worker(queue, cli):
    job = queue.submit()
    assert "it has no worker" in cli("jobs", "show", job.id).out
    transitions.fail(queue.db, queue.claim(queue.join("a.example")).ticket, CRASH, 2, AT_ONCE)
    ticket = queue.claim(queue.join("b.example")).ticket
    transitions.complete(queue.db, ticket, result_at("key", timings={"denoise": 1.5}), 3)
    lines = [" ".join(line.split()) for line in cli("jobs", "show", job.id).out.splitlines()]
    assert {
        "worker b.example",
        "attempt 1 failed on a.example.0 (single), 2.00 GPU s, ranks_lost: Rank 0 exited",
        "attempt 2 succeeded on b.example.0 (single), 3.00 GPU s",
    } <= set(lines)
    assert any(line.startswith("stages queued") and "denoise 1.50 s" in line for line in lines)


def test_readiness_asks_the_database_and_the_store_but_needs_no_worker(queue, served):
    assert served.get("/health/ready").json() == {"status": "ready"}
    refusal(served.get("/health"), 503)
    next(queue.store.path("installations").iterdir()).unlink()
    refusal(served.get("/health/ready"), 503, "storage_unavailable")
    queue.sql("ALTER TABLE deliveries RENAME TO aside")
    refusal(served.get("/health/ready"), 503, "database_unavailable")
