"""A database that is silent, frozen, read-only, crowded, pooled or broken."""

import gc
import secrets
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import psycopg
import pytest

from reelq.jobs.batches.service import BatchService
from reelq.jobs.db import schema, sqlite
from reelq.jobs.db.database import open_database
from reelq.jobs.errors import DatabaseBroken, DatabaseUnavailable
from reelq.jobs.settings import Settings
from reelq.jobs.upkeep import timers
from reelq.spec.batch import NewBatch, NewRows
from reelq.spec.errors import CannotServe
from reelq.spec.job import Tenant
from support.api import http_to, refusal
from support.proxy import TcpProxy
from support.queues import Queue
from support.servers import PgBouncer, Postgres
from support.service import QUICK, until

TIMEOUT = 1


@pytest.fixture
def url(postgres):
    return postgres.create_database()


@pytest.fixture
def proxy(postgres):
    with TcpProxy(postgres.port) as proxy:
        yield proxy


@pytest.fixture
def queue_at(tmp_path):
    with ExitStack() as stack:

        def make(url, **settings):
            queue = Queue(tmp_path, url, **settings)
            stack.callback(queue.service.close)
            return queue

        yield make


def database_at(url, **settings):
    return closing(open_database(Settings(database_url=url, **settings)))


def as_owner(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def new_role(url, options=""):
    """The name and the URL of a role that may use every table."""
    name = f"role_{secrets.token_hex(4)}"
    as_owner(url, f"CREATE ROLE {name} LOGIN {options}")
    for things in ("TABLES", "SEQUENCES"):
        as_owner(url, f"GRANT ALL ON ALL {things} IN SCHEMA public TO {name}")
    return name, url.replace("reelq@", f"{name}@")


def add_rows(queue, count):
    batches = BatchService(queue.service)
    batches.open("default", NewBatch(name="night"))
    rows = [{"id": number, "prompt": "A robot"} for number in range(count)]
    return batches.add_rows(Tenant(), "night", NewRows(rows=rows))


@pytest.mark.parametrize("at", [b"INSERT INTO jobs", b"COPY jobs", b"A robot", b"COMMIT"])
def test_a_call_on_a_connection_that_goes_silent_ends_and_the_next_works(queue_at, proxy, url, at):
    queue = queue_at(proxy.url_for(url), database_timeout_seconds=TIMEOUT)
    call = queue.submit if at.startswith(b"INSERT") else lambda: add_rows(queue, 1)
    proxy.silence_at = at
    with pytest.raises(DatabaseUnavailable, match="does not answer: it was silent for 1 seconds"):
        call()
    proxy.silence_at = None
    call()
    assert queue.sql("SELECT count(*) FROM jobs") == [(1,)]


def test_one_timeout_replaces_every_silent_connection(proxy, url):
    with database_at(proxy.url_for(url), database_timeout_seconds=TIMEOUT) as db:
        with pytest.raises(DatabaseUnavailable), db.connect() as first:
            with db.connect(), db.connect():
                proxy.silence()
            first.exec_driver_sql("SELECT 1")
        with db.connect() as one, db.connect() as two, db.connect() as three:
            for connection in (one, two, three):
                assert connection.exec_driver_sql("SELECT 1").scalar() == 1


def test_an_idle_connection_that_went_silent_fails_no_call(proxy, url, monkeypatch):
    monkeypatch.setattr("reelq.jobs.db.postgres.PING_AFTER_SECONDS", 0)
    with database_at(proxy.url_for(url), database_timeout_seconds=TIMEOUT) as db:
        before = db.time()
        proxy.silence()
        assert db.time() > before


def test_calls_to_a_frozen_server_end_and_do_not_queue_behind_each_other(postgres, url):
    def failure(_=None):
        with pytest.raises(DatabaseUnavailable) as caught:
            db.time()
        return caught.value.message

    with database_at(f"{url}?connect_timeout=2", database_timeout_seconds=TIMEOUT) as db:
        db.time()
        postgres.freeze()
        try:
            until(lambda: "connection timeout expired" in failure())
            with ThreadPoolExecutor(4) as threads:
                failures = list(threads.map(failure, range(100)))
        finally:
            postgres.thaw()
        assert sum("new connections time out" in failure for failure in failures) > 90
        db.time()


def test_a_slow_statement_is_stopped_on_the_server_but_a_migration_may_take_long(url):
    sleeping = "SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'"
    with database_at(url, database_timeout_seconds=0.5) as db:
        with db.transaction(deadline=False) as connection:
            connection.exec_driver_sql("SELECT pg_sleep(0.8)")
        with pytest.raises(DatabaseUnavailable), db.connect() as connection:
            connection.exec_driver_sql("SELECT pg_sleep(600)")
        until(lambda: not as_owner(url, sleeping))


def test_waiting_for_sqlites_write_lock_has_the_deadline_too(queue_at):
    queue = queue_at(None, database_timeout_seconds=0.1)
    with queue.db.transaction(), pytest.raises(DatabaseUnavailable, match="locked"):
        queue.submit()


def test_a_read_only_database_is_named_serves_reads_and_recovers(queue_at, postgres, url):
    queue = queue_at(url)
    http, job, replica = http_to(queue.service), queue.submit(), queue.join()
    with postgres.read_only(url):
        until(lambda: "read-only" in refusal(http.get("/health"), 503, "database_unavailable"))
        answer = http.post("/jobs", json=QUICK)
        assert "read-only" in refusal(answer, 503) and answer.headers["Retry-After"]
        with pytest.raises(DatabaseUnavailable, match="read-only"):
            queue.claim(replica)
        assert http.get(f"/jobs/{job.id}").status_code == 200
    until(lambda: http.post("/jobs", json=QUICK).status_code == 202)
    assert http.get("/health").status_code == 200


@pytest.mark.slow
def test_a_url_with_two_hosts_follows_a_real_failover(queue_at):
    with Postgres() as primary, Postgres(standby_of=primary) as standby:
        hosts = "&".join(f"host=127.0.0.1:{server.port}" for server in (primary, standby))
        queue = queue_at(f"postgresql://reelq@/postgres?{hosts}&target_session_attrs=read-write")
        before, replica = queue.submit(), queue.join()
        written = as_owner(primary.url(), "SELECT pg_current_wal_lsn()::text")[0][0]
        caught_up = f"SELECT 1 WHERE pg_last_wal_replay_lsn() >= '{written}'"
        until(lambda: as_owner(standby.url(), caught_up))
        http = http_to(queue.service)
        primary.close()
        refusal(http.post("/jobs", json=QUICK), 503, "database_unavailable")
        with (
            pytest.raises(DatabaseUnavailable, match="read-only"),
            database_at(standby.url()) as db,
        ):
            db.require_writable()
        as_owner(standby.url(), "SELECT pg_promote()")
        until(lambda: http.post("/jobs", json=QUICK).status_code == 202)
        assert queue.claim(replica).job.id == before.id


def test_no_lease_expires_because_it_could_not_be_renewed(queue_at, postgres, url, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(timers, "time", clock)
    queue = queue_at(url)
    rescuer = timers.LeaseRescuer(queue.settings, queue.db)
    queue.submit(), queue.claim(queue.join()), queue.lapse_leases()
    with postgres.read_only(url):
        for clock.now in (10, 20, 30, 40):
            with pytest.raises(DatabaseUnavailable):
                rescuer.rescue()
    clock.now = 50
    assert rescuer.rescue() == 0


def test_too_many_connections_is_a_passing_fault(url):
    _, limited = new_role(url, "CONNECTION LIMIT 1")
    with database_at(limited) as db:
        with db.connect(), pytest.raises(DatabaseUnavailable, match="too many connections"):
            db.time()
        db.time()


def test_a_full_postgres_is_named_by_health(queue_at, url):
    queue = queue_at(url)
    http = http_to(queue.service)
    as_owner(
        url,
        "CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS "
        "'BEGIN RAISE disk_full; END';"
        "CREATE TRIGGER no_room BEFORE INSERT ON jobs EXECUTE FUNCTION no_room()",
    )
    assert "disk is full" in refusal(http.post("/jobs", json=QUICK), 503)
    assert "disk is full" in refusal(http.get("/health"), 503)


def test_a_missing_table_is_permanent_and_named(queue):
    http, _ = http_to(queue.service), queue.join()
    queue.sql("ALTER TABLE deliveries RENAME TO aside")
    with pytest.raises(DatabaseBroken, match="deliveries"):
        queue.sql("SELECT * FROM deliveries")
    answer = http.get("/webhooks/deliveries")
    assert "deliveries" in refusal(answer, 503, "database_unavailable")
    assert "Retry-After" not in answer.headers
    assert "the table deliveries" in refusal(http.get("/health"), 503, "database_unavailable")
    queue.sql("ALTER TABLE aside RENAME TO deliveries")
    assert http.get("/health").status_code == 200


def test_health_names_an_older_schema_but_allows_a_newer_one(queue):
    http, _ = http_to(queue.service), queue.join()
    queue.sql("UPDATE alembic_version SET version_num = '0004'")
    assert "run `reelq migrate`" in refusal(http.get("/health"), 503)
    queue.sql("UPDATE alembic_version SET version_num = '9999'")
    assert http.get("/health").status_code == 200


def test_a_denied_permission_or_login_is_permanent_and_named(queue_at, url):
    queue_at(url)
    role, own_url = new_role(url)
    queue = queue_at(own_url)
    as_owner(url, f"REVOKE INSERT ON jobs FROM {role}")
    with pytest.raises(DatabaseBroken, match="permission denied for table jobs"):
        queue.submit()
    with pytest.raises(DatabaseBroken, match="permission denied for table jobs"):
        add_rows(queue, 1)
    assert "INSERT on jobs" in refusal(http_to(queue.service).get("/health"), 503)
    with database_at(url.replace("reelq@", "nobody@")) as db, pytest.raises(DatabaseBroken):
        db.time()


def test_options_in_the_url_are_kept(queue_at, url):
    as_owner(url, "CREATE SCHEMA apart")
    queue = queue_at(f"{url}?options=-csearch_path%3Dapart&application_name=mine")
    queue.submit()
    schema.require_usable(queue.db)
    assert as_owner(url, "SELECT count(*) FROM apart.jobs") == [(1,)]
    assert queue.sql("SHOW application_name") == [("mine",)]


def test_everything_works_through_pgbouncer_in_transaction_mode(queue_at, postgres, url):
    with PgBouncer(postgres) as bouncer:
        queue = queue_at(bouncer.url_for(url), lease_seconds=7)
        replica = queue.join()
        with ThreadPoolExecutor(6) as threads:
            list(threads.map(lambda _: queue.submit(), range(30)))
            add_rows(queue, 10)
            for _ in range(40):
                queue.run_next(replica)
        assert queue.sql("SELECT DISTINCT status FROM jobs") == [("succeeded",)]
        show = "SHOW idle_in_transaction_session_timeout"
        with queue.db.transaction() as connection:
            assert connection.exec_driver_sql(show).scalar() == "7s"
        # The pooler's other clients inherit nothing from us.
        assert {as_owner(bouncer.url_for(url), show)[0] for _ in range(4)} == {("0",)}
        assert http_to(queue.service).get("/admin/stats").status_code == 200


def test_an_old_sqlite_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(DatabaseBroken, match=r"reelq needs 3\.35"):
        Queue(tmp_path)


def test_a_second_machine_gets_a_shared_data_folder_only_after_the_first(tmp_path, monkeypatch):
    settings = Settings(data_dir=tmp_path)
    processes = [open_database(settings) for _ in range(2)]
    monkeypatch.setattr(sqlite, "this_machine", lambda: "another")
    while processes:
        with pytest.raises(CannotServe, match=r"is open on .*REELQ_DATABASE_URL"):
            open_database(settings)
        processes.pop(0).close()
        gc.collect()
    with closing(open_database(settings)) as db:
        db.time()
