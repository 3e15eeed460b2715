import shutil

import huggingface_hub.constants
import pytest

from reelq.deployment import place_in_pools
from reelq.engine.checkpoint.source import describe, fetch
from reelq.jobs.fleet import pools, replicas
from reelq.jobs.settings import Settings
from reelq.jobs.storage import marker
from reelq.jobs.storage.store import FolderStore
from reelq.spec.errors import CannotServe, InvalidRequest
from reelq.spec.options import EngineOptions
from reelq.spec.presets import RANDOM_MODELS
from support.queues import TINY

EDGE = RANDOM_MODELS["random:edge"]


def test_a_worker_that_differs_in_model_revision_guardrails_or_speedup_is_refused(queue):
    queue.join()
    for change in (
        {"name": "other"},
        {"revision": "abc"},
        {"guardrails": True},
        {"speedup": "fp8"},
    ):
        with pytest.raises(CannotServe, match=r"bound to random:tiny.*a live worker.*--rebind"):
            queue.join("second", card=TINY.model_copy(update=change))


def test_a_pool_rebinds_by_itself_only_without_workers_and_jobs(queue):
    queue.join("old")
    job = queue.submit()
    replicas.remove(queue.db, "old")
    with pytest.raises(CannotServe, match="unfinished jobs"):
        queue.join("new", card=EDGE)
    queue.service.cancel(job.id, None)
    queue.join("new", card=EDGE)
    assert [(pool.model, pool.replicas) for pool in queue.service.pools()] == [(EDGE.name, 1)]


def test_after_a_rebinding_only_the_new_model_claims(queue):
    old, job = queue.join("old"), queue.submit()
    new = queue.join("new", card=EDGE, rebind=True)
    assert pools.bindings(queue.db, old.pools) == {"default": new.binding}
    assert [pool.replicas for pool in queue.service.pools()] == [1]
    assert queue.claim(old) is None
    assert queue.claim(new).job.id == job.id


def test_a_worker_takes_its_pools_revision_after_the_hub_has_moved_on(queue, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    old, new, repo = "a" * 40, "b" * 40, tmp_path / "models--acme--cosmos"
    (repo / "refs").mkdir(parents=True)

    def publish(commit):
        shutil.copytree(fetch(describe("demo")), repo / "snapshots" / commit)
        (repo / "refs/main").write_text(commit)

    def card(names=("default",), settings=queue.settings, rebind=False, **flags):
        engine = EngineOptions("acme/cosmos", device="cpu", **flags)
        return place_in_pools(engine, settings, names, rebind=rebind).card

    publish(old)
    queue.join("first", card=card())
    publish(new)
    queue.join("second", card=card())
    assert card().revision == card(("unbound", "default")).revision == old
    assert card(rebind=True).revision == card(revision="main").revision == new
    unmigrated = Settings(database_url=f"sqlite:///{tmp_path}/empty.db")
    assert card(("unbound",)).revision == card(settings=unmigrated).revision == new


def test_requests_are_routed_by_model_or_pool(queue):
    assert queue.submit().pool == "default"
    queue.join("a", ("small",)), queue.join("b", ("large",), card=EDGE)
    assert queue.submit(model=EDGE.name).pool == "large"
    assert queue.submit(pool="small").progress.steps == TINY.defaults.num_inference_steps
    with pytest.raises(InvalidRequest, match=r"random:edge \(pool large\), random:tiny \(pool sm"):
        queue.submit(model="nvidia/Cosmos3-Nano")
    with pytest.raises(InvalidRequest, match="not served in pool small"):
        queue.submit(model=EDGE.name, pool="small")
    with pytest.raises(InvalidRequest, match="use default, large, small"):
        queue.submit(pool="medium")


def test_a_model_in_several_pools_runs_in_the_default_one(queue):
    queue.join("a", ("batch",)), queue.join("b")
    assert queue.submit(model=TINY.name).pool == "default"


def test_another_store_is_refused_until_it_is_adopted(queue, tmp_path):
    other = FolderStore(tmp_path / "elsewhere")
    with pytest.raises(CannotServe, match="REELQ_STORAGE_URL"):
        marker.shares_store(queue.db, other)
    with pytest.raises(CannotServe, match="--adopt-store"):
        marker.adopt_store(queue.db, other)
    marker.adopt_store(queue.db, other, force=True)
    assert marker.shares_store(queue.db, other)
    with pytest.raises(CannotServe, match="REELQ_STORAGE_URL"):
        marker.shares_store(queue.db, queue.store)


def folder(path, fingerprint):
    return TINY.model_copy(update={"name": path, "fingerprint": fingerprint})


def test_a_folder_is_known_by_its_contents(queue):
    queue.join("a", card=folder("/mnt/a", "1111"))
    queue.join("b", card=folder("/scratch/b", "1111"))
    assert [(pool.model, pool.replicas) for pool in queue.service.pools()] == [("/mnt/a", 2)]
    with pytest.raises(CannotServe, match=r"/mnt/a \(contents 1111\).*/mnt/a \(contents 2222\)"):
        queue.join("c", card=folder("/mnt/a", "2222"))


def test_a_pool_that_knew_only_a_path_takes_that_folders_contents(queue):
    queue.join("old", card=folder("/mnt/a", None))
    job = queue.submit()
    assert queue.claim(queue.join("new", card=folder("/mnt/a", "1111"))).job.id == job.id


def test_a_folders_fingerprint_follows_its_weights_alone(tmp_path):
    first, second = (shutil.copytree(fetch(describe("demo")), tmp_path / name) for name in "ab")
    (second / "reelq.json").write_text("{}")
    assert describe(str(first)).fingerprint == describe(str(second)).fingerprint
    with next(second.glob("transformer/*.safetensors")).open("r+b") as weights:
        weights.seek(1 << 20)
        weights.write(bytes(32 << 10))
    assert describe(str(first)).fingerprint != describe(str(second)).fingerprint
    assert describe("demo").fingerprint == describe(str(first)).fingerprint


def test_demo_with_other_weights_is_another_model(queue):
    demo = describe("demo")
    queue.join("release 2", card=demo.model_copy(update={"fingerprint": None}))
    queue.join("same", card=demo)
    with pytest.raises(CannotServe, match=r"this worker has demo \(contents 2222\)"):
        queue.join("retrained", card=demo.model_copy(update={"fingerprint": "2222"}))
