"""An older backup is restored under a service that keeps running."""

import sqlite3
import subprocess
from contextlib import closing
from urllib.parse import parse_qs, urlsplit

import pytest

from reelq.jobs.auth import keys
from reelq.jobs.batches.service import BatchService
from reelq.jobs.queue import scheduling
from reelq.jobs.storage.links import Links
from reelq.spec.batch import NewBatch, NewRows
from reelq.spec.errors import InvalidRequest
from reelq.spec.job import Tenant
from support import programs
from support.api import bearer, http_to, refusal
from support.service import until

NEGATIVE = "blurry, " * 100


@pytest.fixture
def back_up(tmp_path):
    """`back_up(queue)` returns a function that restores the backup. No connection is closed."""

    def sqlite(queue):
        live, copy = queue.settings.sqlite_path, tmp_path / "backup"

        def transfer(source, target):
            with closing(sqlite3.connect(source)) as a, closing(sqlite3.connect(target)) as b:
                a.backup(b)

        transfer(live, copy)
        return lambda: transfer(copy, live)

    def postgres(queue):
        url, folder = queue.settings.database_url.replace("+psycopg", ""), programs.find("postgres")

        def run(program, *arguments):
            subprocess.run([folder.with_name(program), "-d", url, *arguments], check=True)

        run("pg_dump", "--format=custom", "--file", tmp_path / "backup")
        return lambda: run("pg_restore", "--clean", "--single-transaction", tmp_path / "backup")

    return lambda queue: (sqlite if queue.db.is_sqlite else postgres)(queue)


def test_no_job_lands_in_another_tenants_batch(queue, back_up):
    restore = back_up(queue)
    queue.submit("ann")
    restore()
    batches = BatchService(queue.service)
    batches.open("bob", NewBatch(name="night"))  # It gets the id that Ann's lane had.
    job = queue.submit("ann")
    batches.cancel("bob", "night")
    assert queue.get(job.id).status == "queued"
    assert queue.claim(queue.join()).job.id == job.id


def test_a_job_that_was_running_is_not_charged_to_another_tenant(queue, back_up):
    replica = queue.join()
    restore = back_up(queue)
    queue.submit("ann")
    claim = queue.claim(replica)
    restore()
    queue.submit("bob")
    scheduling.settle(queue.db, claim, 100)
    assert queue.sql("SELECT id, tenant, served FROM lanes") == [(claim.job.lane_id, "bob", 0)]


def test_a_long_negative_prompt_is_stored_again(queue, back_up):
    def submit_both_ways():
        queue.submit(negative_prompt=NEGATIVE)
        batches = BatchService(queue.service)
        batches.open("default", NewBatch(name="night"))
        rows = [{"id": 1, "prompt": "A robot", "negative_prompt": f"dark, {NEGATIVE}"}]
        batches.add_rows(Tenant(), "night", NewRows(rows=rows))

    restore = back_up(queue)
    submit_both_ways()
    restore()
    submit_both_ways()
    assert queue.sql("SELECT count(*) FROM texts JOIN jobs ON digest = request_negative") == [(2,)]


def test_a_job_whose_negative_prompt_is_lost_is_listed_but_never_run_without_it(queue):
    queue.submit()
    queue.sql("UPDATE jobs SET request_negative = 'lost'")
    assert len(http_to(queue.service).get("/jobs").json()["data"]) == 1
    with pytest.raises(InvalidRequest, match="submit the job again"):
        queue.service.texts.unpack("{}", "lost")


def test_a_keyless_backup_lets_nobody_in_but_the_admin_key_of_the_settings(new_queue, back_up):
    queue = new_queue(admin_key="open-sesame")
    restore = back_up(queue)
    http, (_, secret) = http_to(queue.service), keys.create(queue.db, "ann")
    assert http.get("/jobs", headers=bearer(secret)).status_code == 200
    restore()
    until(lambda: http.get("/jobs", headers=bearer(secret)).status_code == 401)
    refusal(http.get("/jobs"), 401)
    assert http.get("/jobs", headers=bearer("open-sesame")).status_code == 200


@pytest.mark.parametrize("database", ["sqlite"])
def test_links_follow_the_restored_secret_and_play_while_it_cannot_be_read(queue, monkeypatch):
    def plays(url):
        query = {name: value for name, (value,) in parse_qs(urlsplit(url).query).items()}
        return queue.service.links.follow("clip", int(query["expires"]), query["signature"])

    monkeypatch.setattr("reelq.jobs.storage.links.SECRET_CACHE_SECONDS", 0)
    queue.store.path("clip").touch()
    assert plays(queue.service.links.sign("clip").url)
    queue.sql("UPDATE installation SET url_secret = 'of another installation'")
    newer_api = Links(queue.settings, queue.db, queue.store)
    url = newer_api.sign("clip").url
    assert plays(url)
    queue.sql("DELETE FROM installation")
    assert plays(url)
