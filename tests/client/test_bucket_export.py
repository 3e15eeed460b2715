"""Exports into a real S3 server."""

import hashlib
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from reelq.client import ReelqError
from reelq.client.export import bucket
from reelq.client.export.exporter import destination_at
from support.batches import clip_of, rows
from support.readers import read_splits
from support.service import until

pytestmark = pytest.mark.parametrize("database", ["sqlite"])
both_formats = pytest.mark.parametrize("format", ["videofolder", "webdataset"])


class Place:
    def __init__(self, seaweed):
        self.url, self.s3, self.name = seaweed.new_url(), seaweed.client(), seaweed.BUCKET
        self.prefix = f"{self.url.split('/', 3)[3]}/"

    def files(self):
        found = self.s3.list_objects_v2(Bucket=self.name, Prefix=self.prefix).get("Contents", [])
        return [entry["Key"].removeprefix(self.prefix) for entry in found]

    def copy_to(self, folder):
        for key in self.files():
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            content = self.s3.get_object(Bucket=self.name, Key=self.prefix + key)["Body"]
            (folder / key).write_bytes(content.read())
        return folder

    def ids(self, folder, format):
        """As the real reader sees them in a copy, whose files must be those of SHA256SUMS."""
        found = read_splits(self.copy_to(folder), format)
        assert all(
            clip == clip_of(record) for samples in found.values() for record, clip in samples
        )
        assert sorted((folder / "SHA256SUMS").read_text().splitlines()) == sorted(
            f"{hashlib.sha256((folder / key).read_bytes()).hexdigest()}  {key}"
            for key in self.files()
            if key.endswith((".mp4", ".tar")) and not key.startswith(".reelq-removed/")
        )
        return {
            name: [int(record["id"]) for record, _ in samples] for name, samples in found.items()
        }


@pytest.fixture
def place(seaweed, monkeypatch):
    for name, value in seaweed.env.items():
        monkeypatch.setenv(name, value)
    return Place(seaweed)


@both_formats
def test_a_bucket_is_repaired_split_and_updated(
    bench, client, place, format, tmp_path, monkeypatch
):
    def export(**more):
        return client.batches.export("b", place.url, format=format, **more)

    bench.add(rows(4))
    bench.do("close")
    bench.run(*["ok"] * 4)
    export()
    assert export().downloaded == 0
    key = place.prefix + min(key for key in place.files() if key.endswith((".mp4", ".tar")))
    content = place.s3.get_object(Bucket=place.name, Key=key)["Body"].read()
    place.s3.put_object(
        Bucket=place.name, Key=key, Body=content.replace(b"of A robot, take 0", b"x" * 18)
    )
    monkeypatch.setattr(bucket, "MAX_PUT_BYTES", 0)
    assert export().downloaded == 1
    bench.review("reject", "3")
    bench.expire()
    assert len(export(split={"val": 0.5}, split_by="id").only_here) == 3
    assert place.ids(tmp_path, format) == {"train": [1], "val": [0, 2]}


def test_of_exports_that_start_together_exactly_one_gets_the_bucket(place, database):
    def contend(start, outcomes):
        start.wait()
        try:
            with destination_at(place.url).locked():
                outcomes.append("held")
                until(lambda: len(outcomes) == 3, "the others to give up")
        except ReelqError as error:
            outcomes.append(error.message.split(" to ")[0])

    for _ in range(4):
        start, outcomes = threading.Barrier(3), []
        with ThreadPoolExecutor(3) as threads:
            [*threads.map(contend, [start] * 3, [outcomes] * 3)]
        assert sorted(outcomes) == ["Another export is writing"] * 2 + ["held"]
    assert place.files() == []


@pytest.mark.slow
def test_a_bucket_that_is_missing_or_in_use_is_named(bench, client, place):
    with pytest.raises(ReelqError, match=r"Cannot write s3://absent/set/: .*NoSuchBucket"):
        client.batches.export("b", "s3://absent/set")
    place.s3.put_object(Bucket=place.name, Key=f"{place.prefix}clips/mine.mp4", Body=b"mine")
    with pytest.raises(ReelqError, match="would be overwritten"):
        client.batches.export("b", place.url)
    assert place.files() == ["clips/mine.mp4"]


@pytest.mark.slow
@both_formats
def test_killed_halfway_it_resumes_with_no_gap_or_repeat(
    bench, url, client, place, format, tmp_path, monkeypatch
):
    bench.add(rows(12))
    bench.run(*["ok"] * 12)
    late = {row.job.id for row in bench.rows()[8:]}
    artifact, killed, fetched = bench.queue.service.artifact, threading.Event(), []

    def stall_halfway(job_id, *more):
        fetched.append(job_id)
        if job_id in late:
            killed.wait()
        return artifact(job_id, *more)

    def stored():
        return sum(key.endswith((".mp4", ".tar")) for key in place.files())

    monkeypatch.setattr(bench.queue.service, "artifact", stall_halfway)
    flags = ["--format", format, *(["--shard-size", "4"] if format == "webdataset" else [])]
    command = [sys.executable, "-m", "reelq", "export", "b", place.url, "--url", url, *flags]
    with subprocess.Popen(command) as process:
        try:
            until(lambda: stored() == (2 if format == "webdataset" else 8), "eight clips")
            with pytest.raises(ReelqError, match="Another export"):
                client.batches.export("b", place.url, format=format)
        finally:
            process.kill()
            killed.set()
    monkeypatch.setattr(bucket, "LEASE_SECONDS", 0.1)
    assert client.batches.export("b", place.url, format=format).downloaded == 4
    assert sum(job_id not in late for job_id in fetched) == 8
    assert place.ids(tmp_path, format) == {"train": [*range(12)]}


def test_a_policy_that_allows_only_a_prefix_is_enough(bench, client, strict_store):
    bench.add(rows(2))
    bench.do("close")
    bench.run("ok", "ok")
    assert client.batches.export("b", strict_store.storage_url).downloaded == 2
    assert client.batches.export("b", strict_store.storage_url).downloaded == 0
    strict_store.denied = {"s3:GetObject"}
    with pytest.raises(ReelqError, match="Cannot write"):
        client.batches.export("b", strict_store.storage_url)
