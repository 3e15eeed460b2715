import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from reelq.jobs.db import schema
from reelq.jobs.db.database import Database
from reelq.jobs.db.tables import metadata
from reelq.jobs.errors import DatabaseUnavailable
from reelq.jobs.outages import every
from reelq.spec.errors import CannotServe

# Alembic's own comparison overlooks checks, the conditions of indexes and collations.
CATALOGUE = """
    SELECT indexdef FROM pg_indexes WHERE schemaname = 'public'
    UNION SELECT conrelid::regclass || ' ' || conname || ' ' || pg_get_constraintdef(oid)
        FROM pg_constraint WHERE connamespace = 'public'::regnamespace
    UNION SELECT concat_ws(
        ' ', table_name, column_name, data_type, is_nullable, collation_name, column_default)
        FROM information_schema.columns WHERE table_schema = 'public'
"""


@pytest.fixture
def address(postgres):
    return postgres.create_database()


@pytest.fixture
def empty(address):
    with closing(Database(address.replace(":", "+psycopg:", 1), 30)) as db:
        yield db


@pytest.fixture
def old_session(address):
    """A session with no name, as those of releases 1 and 2 are."""
    with psycopg.connect(address, autocommit=True) as connection:
        yield connection


@pytest.mark.parametrize("database", ["sqlite"])
def test_migrations_make_the_declared_tables_on_sqlite(queue):
    with queue.db.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


@pytest.mark.parametrize("database", ["postgres"])
def test_migrations_make_the_declared_tables_on_postgres(queue, empty):
    with empty.connect() as connection:
        metadata.create_all(connection)
        declared = set(connection.scalars(sa.text(CATALOGUE)))
    assert {line for (line,) in queue.sql(CATALOGUE) if "alembic_version" not in line} == declared


def test_processes_may_migrate_at_the_same_time(empty):
    with pytest.raises(CannotServe, match=r"has no reelq tables.*run `reelq migrate`"):
        schema.require_current(empty)
    with ThreadPoolExecutor(3) as threads:
        assert len(set(threads.map(schema.upgrade, [empty] * 3))) == 1
    schema.require_current(empty)


def test_a_database_of_a_later_version_is_left_alone(queue):
    queue.sql("UPDATE alembic_version SET version_num = '9999'")
    for step in (schema.upgrade, schema.require_current):
        with pytest.raises(CannotServe, match="at schema 9999"):
            step(queue.db)


def test_migrating_refuses_beside_live_processes_unless_it_is_forced(empty, old_session):
    schema.upgrade(empty, "0005")
    old_session.execute(
        "INSERT INTO replicas (id, worker, layout, gpus, state, started_at, seen_at, live_until) "
        "VALUES ('a.0', 'alive', 'single', 1, 'idle', now(), '2999-01-01', '2999-01-01'), "
        "('d.0', 'dead', 'single', 1, 'idle', now(), '2020-01-01', '2999-01-01')"
    )
    stopped = threading.Event()
    every(0.2, lambda: old_session.execute("SELECT 1"), stopped)
    try:
        with pytest.raises(
            CannotServe, match=r"by the worker alive, a session of 127.0.0.1\. Stop"
        ):
            schema.upgrade(empty)
        with pytest.raises(CannotServe, match="is at schema 0005"):
            schema.require_current(empty)
        schema.upgrade(empty, force=True)
    finally:
        stopped.set()
    schema.require_current(empty)


def test_a_migration_gives_way_to_a_backup(empty, old_session):
    schema.upgrade(empty, "0005")
    with old_session.transaction():
        old_session.execute("LOCK jobs IN ACCESS SHARE MODE")
        with pytest.raises(DatabaseUnavailable, match="such as pg_dump, holds a table"):
            schema.upgrade(empty, force=True)
    with pytest.raises(CannotServe, match="is at schema 0005"):
        schema.require_current(empty)
