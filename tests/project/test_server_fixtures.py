"""Fault tests prove nothing unless killing and freezing really reach the servers."""

import psycopg
import pytest
import redis


def test_a_killed_postgres_comes_back_with_its_rows(postgres):
    url = postgres.create_database()
    with psycopg.connect(url, autocommit=True) as before:
        before.execute("CREATE TABLE kept AS SELECT 7 AS n")
        postgres.restart()
        with pytest.raises(psycopg.OperationalError):
            before.execute("SELECT 1")
    with psycopg.connect(url) as after:
        assert after.execute("SELECT n FROM kept").fetchone() == (7,)


def test_a_frozen_redis_is_silent_until_thawed(redis_server):
    client = redis.Redis.from_url(redis_server.url, socket_timeout=0.2, retry=None)
    redis_server.freeze()
    try:
        with pytest.raises(redis.TimeoutError):
            client.ping()
    finally:
        redis_server.thaw()
    assert redis_server.client().ping()
