"""A planted fault for each of the doctor's checks of the database, Redis, the store and links."""

import pytest

from reelq.doctor import machine
from reelq.doctor.redaction import redact
from support.queues import Queue
from support.servers import free_port
from support.tls import TlsRedis

SECRET = "hunter2-pass"


@pytest.fixture(autouse=True)
def no_machine_checks(monkeypatch):
    monkeypatch.setattr(machine.MachineChecks, "run", lambda checks: ())


@pytest.fixture
def cluster(doctor, postgres, redis_server, strict_store, monkeypatch, tmp_path):
    """The settings of a cluster whose API has started once."""
    urls = dict(database_url=postgres.create_database(), storage_url=strict_store.storage_url)
    Queue(tmp_path, **urls).service.close()
    for name, url in (urls | {"redis_url": redis_server.new_url()}).items():
        monkeypatch.setenv(f"REELQ_{name.upper()}", url)
    return urls


def test_a_sound_cluster_passes_and_keeps_no_clip(doctor, cluster, seaweed):
    assert [finding[:2] for finding in doctor().values()] == ["ok"] * 4
    bucket, prefix = cluster["storage_url"].removeprefix("s3://").split("/")
    assert "Contents" not in seaweed.client().list_objects_v2(
        Bucket=bucket, Prefix=f"{prefix}/jobs/"
    )


def test_a_database_that_is_read_only_unmigrated_or_away(doctor, cluster, postgres):
    with postgres.read_only(cluster["database_url"]):
        assert "read-only" in doctor(faults=["database"])["database"]
    empty = postgres.url()
    assert "Run `reelq migrate`" in doctor(faults=["database"], database_url=empty)["database"]
    away = f"postgresql://reelq:{SECRET}@127.0.0.1:{free_port()}/reelq"
    found = doctor(faults=["database"], database_url=away)
    assert "does not answer" in found["database"] and found["link"].startswith("skipped")


def test_a_redis_that_is_away_or_not_trusted(doctor):
    away = f"redis://:{SECRET}@127.0.0.1:{free_port()}/0"
    assert "Connection refused" in doctor(faults=["redis"], redis_url=away)["redis"]
    with TlsRedis() as server:
        assert (
            "certificate verify failed" in doctor(faults=["redis"], redis_url=server.url)["redis"]
        )


@pytest.mark.parametrize("action", ["s3:PutObject", "s3:GetObject", "s3:DeleteObject"])
def test_a_policy_that_lacks_a_permission(doctor, strict_store, action):
    strict_store.denied = {action}
    found = doctor(faults=["store"], storage_url=strict_store.storage_url)
    assert "AccessDenied" in found["store"]


@pytest.mark.slow
def test_a_policy_that_hides_unfinished_uploads_is_a_warning(doctor, cluster, strict_store):
    strict_store.denied = {"s3:ListBucketMultipartUploads"}
    assert doctor()["store"].startswith("warning: Unfinished uploads")


def test_a_store_that_is_not_the_apis(doctor, cluster, tmp_path):
    assert "not the same one" in doctor(faults=["store"], storage_url=tmp_path)["store"]


def test_a_link_that_does_not_play(doctor, cluster, seaweed, strict_store):
    nowhere = f"http://127.0.0.1:{free_port()}"
    assert "gets no answer" in doctor(faults=["link"], storage_public_url=nowhere)["link"]
    found = doctor(faults=["link"], storage_public_url=f"{seaweed.endpoint}/wrong")
    assert "not the clip" in found["link"] and "REELQ_STORAGE_PUBLIC_URL" in found["link"]
    printed = doctor.output.out + doctor.output.err
    assert strict_store.env["AWS_SECRET_ACCESS_KEY"] not in printed and "X-Amz" not in printed


@pytest.mark.slow
@pytest.mark.parametrize("deployment", ["embedded"])
def test_a_folders_link_is_played_through_the_running_api(doctor, live, tmp_path):
    found = doctor("--data-dir", live.folder / "data", "--url", live.url)
    assert found["link"].startswith(f"ok: A clip plays from 127.0.0.1:{live.port}")
    Queue(tmp_path).service.close()  # This is another deployment, with another secret.
    assert "HTTP 403" in doctor("--data-dir", tmp_path, "--url", live.url, faults=["link"])["link"]


def test_a_secret_that_an_error_repeats_is_in_no_output(doctor, postgres):
    doctor(faults=["database"], database_url=postgres.url(SECRET), HF_TOKEN=SECRET)
    assert 'database \\"***\\" does not exist' in doctor.output.out
    assert SECRET not in doctor.output.out + doctor.output.err


@pytest.mark.parametrize(
    ("url", "text"),
    [
        ("redis://:p%40ss-word@host/0", "wrong password p@ss-word"),
        ("postgresql://host/name?password=p@ss-word", "wrong password p@ss-word"),
        ("", "cannot reach postgresql://user:p@ss-word@host/name"),
        ("", "GET /a.mp4?X-Amz-Security-Token=ss-word&X-Amz-Signature=ss-word"),
    ],
)
def test_passwords_and_signatures_are_hidden_in_each_form(monkeypatch, url, text):
    monkeypatch.setenv("REELQ_DATABASE_URL", url)
    assert "ss-word" not in redact(text) and "***" in redact(text)
    assert redact(f"<Key>ASIA{'X' * 16}</Key>") == "<Key>***</Key>"
