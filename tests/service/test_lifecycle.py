"""Starting, refusing to start, stopping and starting again."""

import os
import signal
import socket
import sys

import psutil
import pytest

from support.service import HELD, MODEL, QUICK, READY, is_gone, until

# The hub's client downloads on a pool of threads, as this does.
ENDLESS_DOWNLOAD = """
import time
from concurrent.futures import ThreadPoolExecutor
from reelq.worker.ranks import processes

def fetch(card):
    print("Downloading", flush=True)
    ThreadPoolExecutor().submit(time.sleep, 3600).result()

processes.fetch = fetch
"""


def test_the_embedded_queue_survives_every_kind_of_stop(new_site):
    # So long a lease that only a restart can take the job back.
    site = new_site("embedded", lease_seconds=3600, grace_seconds=1)
    server = site.serve().ready()
    done = site.succeeded(site.submit())
    job = site.submit(HELD)
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT):
        site.running(job)
        ranks = server.ranks
        assert server.stop(number) == (-number if number == signal.SIGKILL else 0)
        until(lambda ranks=ranks: all(map(is_gone, ranks)), "the ranks to end", 10)
        assert len(ranks) == server.log.count(READY) == 1 and "Traceback" not in server.log
        if number != signal.SIGINT:
            server = site.serve().ready()
    assert site.outcomes(job) == ["failed", "handed_back", "handed_back"]
    assert list(site.temporary.glob("reelq-*")) == []
    site.api().ready()
    assert (site.get(job)["status"], site.get(job)["attempts"]) == ("queued", 1)
    assert len(site.download(done)) == done["output"]["bytes"]


def test_the_embedded_deployment_needs_no_drivers_and_takes_jobs_before_its_worker(
    new_site, tmp_path
):
    for name in ("psycopg", "uvloop", "httptools", "redis"):
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    site = new_site("embedded", PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))
    site.api().ready()
    good, bad = site.submit(), site.submit()
    assert site.http.get("/health").status_code == 503
    # As if accepted before the pool had a model, and too large only for the one that it got.
    too_large = '{"prompt": "A car", "size": "4096x4096", "num_frames": 101}'
    site.sql("UPDATE jobs SET request = :request WHERE id = :id", request=too_large, id=bad["id"])
    site.worker().ready()
    site.succeeded(good)
    bad = site.ended(bad)
    assert (bad["error"]["code"], bad["attempts"]) == ("invalid_request", 1)


def test_a_data_folder_and_a_port_take_one_server_each(new_site, tmp_path):
    site = new_site("embedded", fresh=True)
    api = site.api().ready()
    assert not any(
        "libtorch" in each.path for each in psutil.Process(api.process.pid).memory_maps()
    )
    same_folder, same_port = (
        site.run("serve", MODEL, "--port", 0),
        site.serve("--data-dir", tmp_path),
    )
    assert "Another reelq server is using" in same_folder.refusal()
    assert f"Port {site.port} is in use" in same_port.refusal()


def test_serve_fails_if_its_ranks_cannot_start(new_site):
    site = new_site("embedded")
    assert "raise --init-timeout" in site.serve("--init-timeout", 0.01).refusal()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", site.port))


def test_ctrl_c_does_not_wait_for_a_download(new_site, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(ENDLESS_DOWNLOAD)
    site = new_site("embedded", PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))
    assert site.serve().says("Listening on").says("Downloading").stop(signal.SIGINT) == 0


def test_a_worker_with_a_forgotten_setting_is_refused(new_site):
    site = new_site("cluster")
    assert "run `reelq migrate`" in site.worker().refusal()
    assert site.run("migrate").exit_status() == 0
    site.api().ready()
    no_store, no_database = site.worker(storage_url=""), site.worker(database_url="")
    assert "Give it the API's REELQ_STORAGE_URL" in no_store.refusal()
    assert "REELQ_DATABASE_URL is not set" in no_database.refusal()


def test_a_worker_short_of_disk_claims_nothing_and_stops_when_its_pool_is_rebound(new_site):
    site = new_site("cluster")
    api, worker = site.api(), site.worker(min_free_disk_mb=10**12)
    api.ready(), worker.ready()
    job = site.submit(QUICK)
    until(lambda: "MB free; make room" in site.http.get("/health").text)
    assert site.get(job, wait=1)["attempts"] == 0
    site.sql("UPDATE pools SET binding = 'another model'")
    assert worker.exit_status() == 1
    assert "Pool default is no longer bound to random:tiny" in worker.log
