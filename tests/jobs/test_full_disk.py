"""The embedded deployment on a disk that is really full."""

import shutil
import signal
from contextlib import closing

import pytest

from reelq.jobs.upkeep.timers import clean
from support.api import http_to, refusal
from support.disks import fill, small_disk
from support.queues import Queue
from support.service import HELD, QUICK, until

CLIP_BYTES = 1 << 20


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk", 24) as folder:
        yield folder


def with_clips(queue, count):
    replica, ids = queue.join(), []
    for _ in range(count):
        ids.append(queue.submit().id)
        queue.complete(queue.claim(replica).ticket)
    for key in queue.stored():
        queue.store.path(key).write_bytes(bytes(CLIP_BYTES))
    return ids


def submit_until_refused(http, disk):
    fill(disk)

    def refused():
        answer = http.post("/jobs", json=QUICK)
        return answer if answer.is_error else None

    answer = until(refused)
    assert f"data folder {disk} is full" in refusal(answer, 503, "database_unavailable")
    assert f"data folder {disk} is full" in refusal(http.get("/health"), 503)


@pytest.fixture
def full(disk):
    queue = Queue(disk, retention_days=1)
    with closing(queue.service):
        http = http_to(queue.service)
        clean(queue.settings, queue.db, queue.store)
        yield queue, http, with_clips(queue, 6)


def test_deleting_frees_room_each_time_the_disk_is_full(full, disk):
    _, http, ids = full
    for job_id in ids:
        submit_until_refused(http, disk)
        assert http.get(f"/jobs/{job_id}").status_code == 200
        assert http.delete(f"/jobs/{job_id}").status_code == 204
        assert http.post("/jobs", json=QUICK).status_code == 202
        assert http.get("/health").status_code == 200


def test_retention_frees_room(full, disk):
    queue, http, _ = full
    queue.sql("UPDATE jobs SET finished_at = '2000-01-01'")
    submit_until_refused(http, disk)
    clean(queue.settings, queue.db, queue.store)
    assert queue.stored() == set()
    assert shutil.disk_usage(disk).free > 5 * CLIP_BYTES


@pytest.mark.slow
def test_the_server_stops_restarts_and_goes_on_once_a_job_is_deleted(new_site, disk):
    site = new_site("embedded", data_dir=disk)
    server = site.start()
    done = site.succeeded(site.submit())
    next(disk.glob("clips/jobs/*/*")).write_bytes(bytes(8 * CLIP_BYTES))
    running, waiting = site.running(site.submit(HELD)), site.submit()
    submit_until_refused(site.http, disk)
    server.stop(signal.SIGINT)
    fill(disk)
    server = site.api().ready()
    assert site.get(running)["attempts"] == 0
    server.kill()
    fill(disk)
    site.serve().ready()
    for job in (done, running):
        assert site.http.delete(f"/jobs/{job['id']}").status_code == 204
    site.succeeded(waiting)
