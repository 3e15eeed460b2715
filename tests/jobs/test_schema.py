from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from reelq.jobs.db import schema
from reelq.jobs.db.database import Database
from reelq.jobs.db.tables import metadata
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
def empty(postgres):
    with closing(Database(postgres.create_database().replace(":", "+psycopg:", 1), 30)) as db:
        yield db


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


def test_migrating_warns_of_workers_that_still_run(empty, caplog):
    schema.upgrade(empty, "0005")
    with empty.transaction() as connection:
        connection.exec_driver_sql(
            "INSERT INTO replicas "
            "(id, worker, layout, gpus, state, started_at, seen_at, live_until) "
            "VALUES ('a.0', 'alive', 'single', 1, 'idle', now(), now(), '2999-01-01'), "
            "('d.0', 'dead', 'single', 1, 'idle', now(), now(), '2020-01-01')"
        )
    schema.upgrade(empty)
    assert "may still be running (alive)" in caplog.text
