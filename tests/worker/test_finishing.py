"""A replica's leases and finishing stage, with the test in the place of its ranks."""

import tempfile
from types import SimpleNamespace

import numpy as np
import pytest

from reelq.jobs.errors import DatabaseAway
from reelq.jobs.queue import transitions
from reelq.jobs.queue.recipes import recipe_of
from reelq.worker.health import Health
from reelq.worker.leases import Leases
from reelq.worker.scratch import scratch_folder
from reelq.worker.stages import finish
from reelq.worker.stages.finish import Finisher
from support.queues import PROVENANCE, TINY
from support.service import PATIENCE

pytestmark = pytest.mark.parametrize("database", ["sqlite"])

NOISE = np.random.default_rng(0).integers(0, 256, (9, 64, 64, 3), np.uint8)


@pytest.fixture
def replica(queue, tmp_path):
    leases, health = (
        Leases(queue.settings, queue.db, queue.join()),
        Health(queue.settings, tmp_path),
    )
    finisher = Finisher(queue.store, leases, health, tmp_path)

    def finish(frames):
        attempt = leases.claim(PROVENANCE)
        recipe = recipe_of(queue.db, queue.service.texts, attempt.claim, TINY)
        with finisher.receiving(attempt, recipe, work=1) as send:
            send(frames[:1]), send(frames[1:])
        assert finisher.is_empty(within=PATIENCE)
        assert list(tmp_path.iterdir()) == leases.attempts == []
        return queue.get(attempt.job.id)

    return SimpleNamespace(leases=leases, health=health, finish=finish)


def test_a_blank_clip_succeeds_with_its_verdict(queue, replica):
    queue.submit()
    job = replica.finish(np.zeros_like(NOISE))
    assert (job.status, job.output.checks["blank"]) == ("succeeded", True)


def test_a_clip_that_fails_the_gate_is_never_stored(queue, replica):
    queue.submit()
    job = replica.finish(NOISE[:8])
    assert (job.status, job.attempts, queue.stored()) == ("queued", 1, set())
    assert queue.sql("SELECT error_code FROM attempts") == [("invalid_clip",)]


def test_a_full_disk_costs_no_attempt(queue, replica, tmp_path):
    (tmp_path / f"{queue.submit().id}-1.mp4").symlink_to("/dev/full")
    job = replica.finish(NOISE)
    assert (job.status, job.attempts) == ("queued", 0)
    assert replica.health.trouble() == "The disk for temporary files is full"


def test_a_store_that_stays_away_costs_no_attempt(queue, replica, monkeypatch):
    monkeypatch.setattr(finish, "STORE_PATIENCE_SECONDS", 0.1)
    root = queue.store.path("")
    root.rename(root.with_name("unmounted"))
    queue.submit()
    job = replica.finish(NOISE)
    assert (job.status, job.attempts, root.exists()) == ("queued", 0, False)
    assert "The storage folder" in replica.health.trouble()


def test_a_claim_whose_answer_was_lost_costs_no_attempt(queue, replica, monkeypatch):
    def claim_and_hang_up(*arguments, claim=transitions.claim):
        claim(*arguments)
        raise DatabaseAway("The connection broke after the commit")

    job = queue.submit()
    with monkeypatch.context() as patch:
        patch.setattr(transitions, "claim", claim_and_hang_up)
        assert replica.leases.claim(PROVENANCE) is None
    assert queue.get(job.id).status == "running"
    job = replica.finish(NOISE)
    assert (job.status, job.attempts) == ("succeeded", 1)


def test_only_the_scratch_folders_of_dead_processes_are_removed(database, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    abandoned, unrelated = tmp_path / "reelq-dead.scratch", tmp_path / "reelq-data"
    abandoned.mkdir(), unrelated.mkdir()
    with scratch_folder() as first, scratch_folder() as second:
        assert set(tmp_path.iterdir()) == {unrelated, first, second}
    assert list(tmp_path.iterdir()) == [unrelated]
