"""No finished work is lost: not a chosen seed, a score, or bytes that only an export has."""

import itertools
import json

import pytest

from reelq.client import Client, ReelqError
from reelq.client.export.destination import Folder
from reelq.jobs.auth import keys
from reelq.jobs.upkeep import retention
from support.batches import DAY, Bench, outputs, rows
from support.readers import left_out, media_in, read_back

on_sqlite = pytest.mark.parametrize("database", ["sqlite"])
both_formats = pytest.mark.parametrize("format", ["videofolder", "webdataset"])


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "out"


def clips_in(folder, format="videofolder"):
    return [clip for _, clip in read_back(folder, format)]


def finish(bench, table):
    bench.add(table)
    bench.do("close")
    bench.run(*["ok"] * bench.do("get").unfinished)


def test_a_reseeded_clip_is_the_one_that_is_rendered_again(bench, client, folder):
    finish(bench, rows(3))
    bench.review("reseed", "0", "1")
    bench.run("ok", "ok")
    client.batches.export("b", folder)
    chosen = clips_in(folder)
    for take in 1, 2:
        bench.expire()
        finish(bench, rows(3 + take, metadata={"take": take}, crf=18))
        done = client.batches.export("b", folder)
        assert (done.downloaded, done.replaced, done.set_aside) == (1, [], [])
        assert clips_in(folder)[:3] == chosen


def test_reviews_and_scores_outlive_their_jobs(bench, client, folder):
    finish(bench, outputs(2, 3))
    bench.score(0.1, 0.2, 0.9, 0.3, 0.8, 0.4)
    bench.review("accept", {"id": 0, "output_index": 2})
    client.batches.export("b", folder, best=1)
    best, first_jobs = clips_in(folder), [row.job_id for row in bench.rows()]
    bench.expire()
    bench.add(outputs(2, 3, metadata={"take": 2}))
    for _ in range(6):  # The best clips stay while the others overtake them.
        bench.run("ok")
        assert client.batches.export("b", folder).downloaded == 0
    assert clips_in(folder) == best
    assert [row.verdict.score for row in bench.rows()] == [0.1, 0.2, 0.9, 0.3, 0.8, 0.4]
    assert [row.first_job_id for row in bench.rows()] == first_jobs
    assert bench.rows()[2].decision == "accepted"
    assert bench.review("reject", first_jobs[4]) == {"changed": 1}
    assert [row.number for row in bench.rows(status=["rejected"])] == [4]


@on_sqlite
def test_a_reseeding_survives_an_edit_that_cancels_its_job(bench):
    finish(bench, rows(1))
    bench.review("reseed", "0")
    chosen = bench.rows()[0].job.request["seed"]
    bench.add(rows(1, fps=12))
    bench.add(rows(1))
    assert bench.rows()[0].job.request["seed"] == chosen and bench.counts() == {"queued": 1}


@on_sqlite
def test_a_clip_that_is_rendered_again_keeps_its_upsampled_prompt(new_queue):
    bench = Bench(new_queue(llm_url="http://llm.invalid/v1", llm_model="writer"))
    bench.add(rows(1, upsample_prompt=True))
    written = {"subjects": ["A robot"]}
    bench.queue.sql("UPDATE jobs SET upsampled_prompt = :text", text=json.dumps(written))
    bench.queue.service.delete(bench.rows()[0].job_id, None)
    bench.add(rows(1, upsample_prompt=True))
    assert json.loads(bench.queue.claim(bench.replica).job.upsampled_prompt) == written


@on_sqlite
def test_retention_waits_for_the_export_of_a_read_only_key(bench, url, folder):
    def try_retention(done, total):
        assert retention.retire(bench.queue.db, DAY) == 0

    finish(bench, rows(3))
    bench.age()
    with Client(url, keys.create(bench.queue.db, "default", read_only=True)[1]) as reader:
        assert reader.batches.export("b", folder, on_progress=try_retention).clips == 3


@on_sqlite
@both_formats
def test_what_the_server_cannot_give_back_is_set_aside_and_can_return(
    bench, reelq, folder, format, tmp_path
):
    def submit(*ids):
        (tmp_path / "a.csv").write_text("id,prompt\n" + "".join(f"{n},A ball {n}\n" for n in ids))
        return reelq("submit", "a.csv", "--name", "b", "--prune").out

    def export():
        return reelq("export", "b", folder, "--format", format).out

    submit(0, 1, 2, 3)
    bench.run(*["ok"] * 4)
    export()
    before = clips_in(folder, format)
    assert "The server keeps their clips" in submit(0, 1, 2)
    assert ".reelq-removed" not in export()

    bench.expire()
    bench.review("reject", "0")
    said = submit(0, 1)
    assert "The server keeps" not in said and "1 row(s) whose clips the server no longer" in said
    assert "2 file(s) that the server cannot give back are kept in .reelq-removed/" in export()
    kept = sorted(file.read_bytes() for file in folder.glob(".reelq-removed/*.mp4"))
    assert kept == [before[0], before[2]] and clips_in(folder, format) == [before[1]]
    bench.review("accept", "0")
    export()
    assert clips_in(folder, format) == before[:2]


@on_sqlite
def test_a_clip_that_the_user_has_edited_is_set_aside(bench, client, folder):
    finish(bench, rows(1))
    client.batches.export("b", folder)
    (folder / "clips/0000/0000000-0.mp4").write_text("retouched")
    [kept] = client.batches.export("b", folder).set_aside
    assert kept.endswith("-0000000-0.mp4") and (folder / kept).read_text() == "retouched"


def interrupted(monkeypatch, step, export):
    """Runs the export, and stops it before its `step`th change. Returns whether that happened."""
    changes = itertools.count()

    def stopping(method):
        def change(*arguments):
            if next(changes) >= step:
                raise KeyboardInterrupt
            return method(*arguments)

        return change

    with monkeypatch.context() as patch:
        for name in "move", "delete":
            patch.setattr(Folder, name, stopping(getattr(Folder, name)))
        try:
            export()
        except KeyboardInterrupt:
            return True
    return False


@on_sqlite
def test_twins_that_trade_names_survive_an_interruption_anywhere(
    bench, client, folder, monkeypatch
):
    twins = [{"id": n, "prompt": f"A ball {n // 2}", "seed": 1} for n in range(4)]
    finish(bench, [row | {"metadata": {"a": row["id"], "b": 3 - row["id"] ^ 1}} for row in twins])
    client.batches.export("b", folder, name_pattern="{a}")
    expected = clips_in(folder)
    bench.expire()
    for step in itertools.count():
        pattern = "{a}" if step % 2 else "{b}"

        def export(pattern=pattern):
            return client.batches.export("b", folder, name_pattern=pattern)

        was_stopped = interrupted(monkeypatch, step, export)
        assert export().set_aside == []
        records = [
            json.loads(line) for line in (folder / "metadata.jsonl").read_text().splitlines()
        ]
        assert [(folder / record["file_name"]).read_bytes() for record in records] == expected
        assert len(media_in(folder)) == 4
        if not was_stopped:
            break


@on_sqlite
@pytest.mark.parametrize("format", ["videofolder", "webdataset", "cosmos-sft"])
def test_no_list_of_an_interrupted_split_stays(bench, client, folder, format, monkeypatch):
    finish(bench, rows(3, num_frames=61))

    def export(**flags):
        return client.batches.export("b", folder, format=format, **flags)

    export()
    for step in itertools.count():
        was_stopped = interrupted(monkeypatch, step, lambda: export(split={"val": 0.5}))
        assert was_stopped or [*folder.glob("val*")]
        assert export(reset_flags=True).clips == 3 and not [*folder.glob("val*")]
        if not was_stopped:
            break


@on_sqlite
@both_formats
def test_the_best_are_not_replaced_by_unjudged_clips(bench, client, folder, format):
    finish(bench, outputs(2, 2))
    bench.score(0.1, 0.9, 0.8, 0.2)
    client.batches.export("b", folder, format=format, best=1)
    judged = clips_in(folder, format)
    finish(bench, [row | {"prompt": "Edited"} for row in outputs(1, 2)])
    done = client.batches.export("b", folder, format=format)
    assert (done.left_out["unjudged"], len(done.outdated)) == (2, 1)
    assert clips_in(folder, format) == judged and left_out(folder)["0"] == "unjudged"
    bench.score(0.3, 0.2)
    client.batches.export("b", folder, format=format)
    assert [record["score"] for record, _ in read_back(folder, format)] == [0.3, 0.8]


@on_sqlite
def test_an_export_without_any_clip_to_give_fails(bench, reelq, client, folder):
    finish(bench, rows(2))
    for format, cause in (
        ("cosmos-sft", "fewer than 61 frames"),
        ("lerobot", "needs an action_mode"),
    ):
        with pytest.raises(ReelqError, match=f"No clip fits the format.*{cause}"):
            client.batches.export("b", folder, format=format)
    bench.expire()
    assert "The export is empty" in reelq("export", "b", folder, status=1).err
    assert not media_in(folder)
