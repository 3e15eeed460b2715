"""Exports, from a real API whose jobs the test ends as it likes."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import get_args

import pytest

from reelq.client import Client, ReelqError
from reelq.client.export import remote
from reelq.client.export.formats import FORMATS, Format
from reelq.jobs.upkeep import retention
from support.batches import DAY, clip_of, rows
from support.readers import datasets, left_out, media_in, read_back
from support.service import until

pytestmark = pytest.mark.parametrize("database", ["sqlite"])
both_formats = pytest.mark.parametrize("format", ["videofolder", "webdataset"])


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "deep" / "out"


@pytest.fixture
def export(client, folder, format):
    shards = {"shard_size": 4} if format == "webdataset" else {}
    return lambda **more: client.batches.export("b", folder, format=format, **shards, **more)


def changed(count, start=0, **fields):
    return [row | {"prompt": "Changed"} for row in rows(count, start, **fields)]


def ids_in(folder, format):
    """As the real reader sees them, once each clip is found to be its row's and to be listed."""
    samples = read_back(folder, format)
    for record, clip in samples:
        assert clip == clip_of(record) and record["sha256"] == hashlib.sha256(clip).hexdigest()
    listed = dict(
        line.split("  ")[::-1] for line in (folder / "SHA256SUMS").read_text().splitlines()
    )
    files = media_in(folder)
    assert listed == {
        file.relative_to(folder).as_posix(): hashlib.sha256(file.read_bytes()).hexdigest()
        for file in files
    }
    return [record["id"] for record, _ in samples]


def clips_in(folder):
    return [name for *_, names in os.walk(folder) for name in names if name.endswith(".mp4")]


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

    assert export().clips == 5  # Leaving the switch out removes nothing.
    assert len(export(include_flagged=False).removed) == 2
    assert ids_in(folder, format) == ["0", "4", "5"]


@both_formats
def test_a_clip_stays_until_its_replacement_is_in_place(bench, export, folder, format):
    bench.add(rows(6))
    bench.run(*["ok"] * 6)
    export()
    bench.add(changed(6))
    assert len(export().outdated) == 6

    bench.run("ok", "blank", "out_of_memory", "ok")
    bench.queue.service.artifact(bench.rows()[3].job.id, None).unlink()
    bench.queue.service.cancel(bench.rows()[4].job.id, None)
    done = export()
    assert [Path(name).name for name in done.replaced] == ["0000000-0.mp4"]
    assert (done.clips, len(done.outdated), done.unfinished) == (6, 5, 1)
    reasons = {"1": "blank", "2": "out_of_memory", "3": "download_failed", "4": "cancelled"}
    assert left_out(folder) == reasons
    assert ids_in(folder, format) == list("012345")
    prompts = [record["prompt"] for record, _ in read_back(folder, format)]
    assert prompts[:2] == ["Changed", "A robot, take 1"]


@both_formats
def test_the_only_copies_survive_retention_and_a_new_submission(bench, export, folder, format):
    bench.add(rows(5))
    bench.do("close")
    bench.run(*["ok"] * 4, "frozen")
    export(include_flagged=True)
    bench.expire()
    assert len(export().only_here) == 5
    bench.add(rows(6))
    assert len(export().outdated) == 5
    assert ids_in(folder, format) == list("01234")

    # A backup from before the rows were sent is restored.
    bench.queue.sql("DELETE FROM batch_rows"), bench.queue.sql("UPDATE batches SET total = 0")
    assert len(export().only_here) == 5
    assert ids_in(folder, format) == list("01234")


@both_formats
def test_new_metadata_or_a_restored_clip_needs_no_download(bench, export, folder, format):
    bench.add(rows(2))
    bench.run("ok", "ok")
    export()
    bench.add(changed(1))
    export()
    bench.add(rows(2, metadata={"split": "val"}))
    done = export()
    assert (done.downloaded, done.replaced, done.outdated) == (0, [], [])
    assert {record["metadata"] for record, _ in read_back(folder, format)} == {'{"split": "val"}'}


@pytest.mark.parametrize("format", ["videofolder"])
def test_it_deletes_a_replaced_clip_but_no_file_that_it_does_not_know(bench, export, folder):
    bench.add(rows(1))
    bench.run("ok")
    export()
    (folder / "clips/0000/0000000-0-edited.mp4").write_text("mine")
    bench.add(changed(1, num_frames=1))
    bench.run("ok")
    assert export().replaced == ["clips/0000/0000000-0.mp4"]
    assert {file.name for file in folder.glob("clips/*/*")} == {
        "0000000-0-edited.mp4",
        "0000000-0.png",
    }


@both_formats
def test_what_an_interrupted_export_fetched_survives_retention(bench, export, folder, format):
    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    bench.add(rows(2))
    bench.run("ok", "ok")
    export()
    bench.add([*changed(1), *rows(6, 2)])
    bench.do("close")
    bench.run(*["ok"] * 5)
    with pytest.raises(KeyboardInterrupt):
        export(on_progress=interrupt)
    bench.expire()
    assert len(export().only_here) == 6
    assert ids_in(folder, format) == list("012345")
    assert read_back(folder, format)[0][0]["prompt"] == "Changed"


@pytest.mark.parametrize("format", ["webdataset"])
def test_retention_waits_for_a_running_export(bench, export, monkeypatch):
    def held_until():
        return bench.queue.sql("SELECT held_until FROM batch_holds")

    def try_retention(done, total):
        first = held_until()
        until(lambda: held_until() != first, "the hold's renewal")
        assert retention.retire(bench.queue.db, DAY) == 0

    bench.add(rows(5))
    bench.do("close")
    bench.run(*["ok"] * 5)
    bench.age()
    monkeypatch.setattr(remote, "RENEW_SECONDS", 0.02)
    assert export(on_progress=try_retention).clips == 5
    assert retention.retire(bench.queue.db, DAY) == 5


def test_the_command_says_what_it_kept_replaced_and_lacks(bench, reelq, monkeypatch):
    bench.add(rows(3))
    bench.run("ok", "ok", "ok")
    reelq("export", "b", "out")
    bench.add(changed(1))
    bench.run("ok")
    service = bench.queue.service
    service.delete(bench.rows()[1].job.id, None)
    said = reelq("export", "b", "out").out
    assert "replaced by their row's new clip: clips/0000/0000000-0.mp4." in said
    assert "the server no longer has them: clips/0000/0000001-1.mp4." in said

    artifact, last = service.artifact, bench.rows()[2].job.id

    def delete_on_the_way(job_id, *more):
        if job_id == last:
            service.delete(last, None)
        return artifact(job_id, *more)

    monkeypatch.setattr(service, "artifact", delete_on_the_way)
    fresh = reelq("export", "b", "fresh", "--json")
    assert json.loads(fresh.out)["left_out"] == {"deleted": 2}
    assert "2 row(s) are missing because the server no longer has their clips" in fresh.err


def test_a_url_is_not_taken_for_a_folder(bench, reelq, client, tmp_path):
    assert "is a URL" in reelq("export", "b", "https://host.invalid/set", status=1).err
    with pytest.raises(ReelqError, match="is a URL"):
        client.batches.export("b", Path("gs://bucket/set"))
    reelq("export", "b", "take:2")
    assert [path.name for path in tmp_path.iterdir()] == ["take:2"]


@pytest.mark.parametrize("format", ["webdataset"])
def test_damage_to_a_shard_costs_only_the_clips_that_it_hit(bench, export, folder, format):
    bench.add(rows(3))
    bench.do("close")
    bench.run("ok", "ok", "ok")
    export()
    bench.expire()
    shard = folder / "train-000000.tar"
    shard.write_bytes(b"x" * 100 + shard.read_bytes()[100:].replace(b"\0A robot", b"\0A ROBOT"))
    assert export().left_out == {"deleted": 1}
    assert ids_in(folder, format) == ["1", "2"]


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
    files = [bench.queue.service.artifact(row.job.id, None) for row in bench.rows()]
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
    artifact, killed = bench.queue.service.artifact, threading.Event()

    def stall_halfway(job_id, *more):
        if job_id in late:
            killed.wait()
        return artifact(job_id, *more)

    monkeypatch.setattr(bench.queue.service, "artifact", stall_halfway)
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


def test_each_export_format_has_an_entry(database):
    assert tuple(FORMATS) == get_args(Format)
