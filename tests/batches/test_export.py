"""Exports, from a real API whose jobs the test ends as it likes."""

import csv
import hashlib
import json
import os
import subprocess
import sys
import threading

import pytest

from reelq.client import Client, ReelqError
from support.batches import Bench, clip_of, rows, serving
from support.readers import datasets, read_back
from support.service import until

pytestmark = pytest.mark.parametrize("database", ["sqlite"])
both_formats = pytest.mark.parametrize("format", ["videofolder", "webdataset"])


@pytest.fixture
def bench(queue):
    return Bench(queue)


@pytest.fixture
def url(queue):
    with serving(queue) as url:
        yield url


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "deep" / "out"


@pytest.fixture
def export(url, folder, format):
    shards = {"shard_size": 4} if format == "webdataset" else {}
    with Client(url) as client:
        yield lambda **more: client.batches.export("b", folder, format=format, **shards, **more)


def ids_in(folder, format):
    """As the real reader sees them, once each clip is found to be its row's and to be listed."""
    samples = read_back(folder, format)
    for record, clip in samples:
        assert clip == clip_of(record) and record["sha256"] == hashlib.sha256(clip).hexdigest()
    listed = dict(
        line.split("  ")[::-1] for line in (folder / "SHA256SUMS").read_text().splitlines()
    )
    files = [file for file in folder.rglob("*") if file.suffix in (".mp4", ".tar", ".part")]
    assert listed == {
        file.relative_to(folder).as_posix(): hashlib.sha256(file.read_bytes()).hexdigest()
        for file in files
    }
    return [record["id"] for record, _ in samples]


def clips_in(folder):
    return [name for *_, names in os.walk(folder) for name in names if name.endswith(".mp4")]


def left_out(folder):
    with (folder / "left_out.csv").open(encoding="utf-8-sig", newline="") as file:
        return {row["id"]: row["reason"] for row in csv.DictReader(file)}


@both_formats
def test_no_id_escapes_collides_or_hides_its_row(bench, export, folder, format, tmp_path):
    ids = [
        "../../up",
        "/etc/x",
        "a/b",
        "a_b",
        "A_B",
        "a.b.json",
        "..",
        "CON",
        "é",
        "e\u0301",
        "007",
    ]
    ids += ["test_1", "train", "scene-val-2", "eval", "dev.1", "x" * 256, "a\nb", "[red]*"]
    odd = [{"n": 1}, {"n": "one"}, {"n": [{"deep": None}]}, None]
    bench.add(
        [
            {"id": id, "prompt": f"Take {n}", "metadata": odd[n % len(odd)]}
            for n, id in enumerate(ids)
        ]
    )
    bench.run(*["ok"] * len(ids))
    export()
    assert not [path for path in (tmp_path / "deep").iterdir() if path != folder]
    assert ids_in(folder, format) == ids
    records = [record for record, _ in read_back(folder, format)]
    assert [json.loads(record["metadata"]) for record in records[:4]] == [*odd[:3], {}]
    assert json.loads(records[0]["provenance"])["model"] == "random:tiny"


@both_formats
def test_it_follows_a_running_batch_and_accounts_for_every_row(bench, export, folder, format):
    bench.add(rows(8))
    bench.run("ok", "blank", "guardrail_blocked", "frozen", "ok")
    first = export()
    assert (first.clips, first.unfinished) == (2, 3)
    assert left_out(folder) == {"1": "blank", "2": "guardrail_blocked", "3": "frozen"}
    assert ids_in(folder, format) == ["0", "4"]

    bench.run("ok")
    assert export(include_flagged=True).downloaded == 3
    assert ids_in(folder, format) == ["0", "1", "3", "4", "5"]

    bench.add([row | {"prompt": "Changed"} for row in rows(6) if row["id"] in (0, 4, 5)])
    bench.run("ok", "ok", "ok")
    assert export().downloaded == 3
    assert ids_in(folder, format) == ["0", "6", "7"]
    assert read_back(folder, format)[0][0]["prompt"] == "Changed"


@both_formats
def test_a_damaged_file_is_fetched_again_and_a_retired_clip_is_kept(bench, export, folder, format):
    bench.add(rows(4))
    bench.run(*["ok"] * 4)
    export()
    for file in folder.rglob("*"):
        if file.suffix in (".mp4", ".tar"):
            damaged = file.read_bytes().replace(
                b"clip of A robot, take 1", b"clip of A ROBOT, take 1"
            )
            file.write_bytes(damaged)
    bench.queue.service.delete(bench.rows()[2].job.id, None)
    assert export().downloaded == 1
    assert ids_in(folder, format) == list("0123")


@both_formats
def test_a_clip_that_is_lost_or_wrong_in_the_store_is_listed(bench, export, folder, format):
    bench.add(rows(3))
    bench.run(*["ok"] * 3)
    files = [bench.queue.service.video(row.job.id, None) for row in bench.rows()]
    files[0].unlink()
    files[2].write_bytes(b"bit rot")
    assert export().left_out == {"download_failed": 2}
    assert ids_in(folder, format) == ["1"]


@pytest.mark.parametrize("format", ["webdataset"])
def test_datasets_reads_the_shards_too(bench, export, folder, tmp_path):
    bench.add([row | {"metadata": {f"key{row['id']}": row["id"]}} for row in rows(9)])
    bench.run(*["ok"] * 9)
    export()
    cache = str(tmp_path / "cache")
    table = datasets.load_dataset("webdataset", data_dir=str(folder), cache_dir=cache)["train"]
    assert [record["id"] for record in table["json"]] == list("012345678")


@pytest.mark.parametrize("format", ["videofolder"])
def test_text_in_the_csv_is_no_formula(bench, export, folder):
    ids = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "a;=1", "plain, é"]
    bench.add([{"id": id, "prompt": "A robot"} for id in ids])
    bench.do("cancel")
    export()
    expected = ["'=1+1", "'+1", "'-1", "'@SUM(A1)", "' =1", "'\t'=1", "a;'=1", "plain, é"]
    assert list(left_out(folder)) == expected


def test_it_overwrites_nothing_that_is_not_its_own(bench, url, folder, tmp_path):
    (tmp_path / "metadata.jsonl").write_text("mine")
    with Client(url) as client:
        with pytest.raises(ReelqError, match="would be overwritten"):
            client.batches.export("b", tmp_path)
        client.batches.export("b", folder)
        with pytest.raises(ReelqError, match=r"holds batch b .* as a videofolder"):
            client.batches.export("b", folder, format="webdataset")
        with pytest.raises(ReelqError, match="Cannot write"):
            client.batches.export("b", tmp_path / "metadata.jsonl" / "out")
    assert (tmp_path / "metadata.jsonl").read_text() == "mine"


@both_formats
def test_killed_halfway_it_resumes_with_no_gap_or_duplicate(
    bench, url, export, folder, format, monkeypatch
):
    bench.add(rows(12))
    bench.run(*["ok"] * 12)
    late = {row.job.id for row in bench.rows()[6:]}
    video, killed = bench.queue.service.video, threading.Event()

    def stall_halfway(job_id, tenant):
        if job_id in late:
            killed.wait()
        return video(job_id, tenant)

    monkeypatch.setattr(bench.queue.service, "video", stall_halfway)
    flags = ["--format", format, *(["--shard-size", "4"] if format == "webdataset" else [])]
    command = [sys.executable, "-m", "reelq", "export", "b", folder, "--url", url, *flags]
    with subprocess.Popen(command) as process:
        try:
            loose = {4, 5} if format == "webdataset" else {*range(6)}  # The others are in a shard.
            until(
                lambda: {int(name[:7]) for name in clips_in(folder)} == loose, "half of the clips"
            )
            with pytest.raises(ReelqError, match="Another export"):
                export()
        finally:
            process.kill()
            killed.set()
    assert export().downloaded == 6
    assert ids_in(folder, format) == [str(n) for n in range(12)]
