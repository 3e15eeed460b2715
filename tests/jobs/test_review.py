"""Rejecting, accepting, reseeding, scoring and pruning, and deleting a batch, on the server."""

from pathlib import Path

import pytest

from reelq.jobs.auth import keys
from reelq.jobs.batches import control, removal
from reelq.jobs.db import reserve
from reelq.jobs.errors import Conflict, DatabaseFull, NotFound, QueueFull
from reelq.jobs.queue import transitions
from reelq.spec.errors import InvalidRequest
from reelq.spec.job import Tenant
from support.api import bearer, http_to, refusal
from support.batches import Bench, outputs, rows

on_sqlite = pytest.mark.parametrize("database", ["sqlite"])


def seeds(bench):
    return [row.job and row.job.request["seed"] for row in bench.rows()]


def rejected(bench):
    return [(row.id, row.output_index) for row in bench.rows(status=["rejected"])]


def test_a_rejection_follows_the_clip_through_changes_of_its_row(bench):
    bench.add(outputs(3, 2))
    bench.run("ok", "ok", "ok", "frozen", "out_of_memory")
    second = {"id": 1, "output_index": 1, "reason": "Two arms"}
    assert bench.review("reject", "0", second, "2") == {"changed": 3, "skipped": 2}
    assert bench.review("reject", "1") == {"changed": 1, "unchanged": 1}
    assert bench.review("accept", bench.rows()[2].job_id) == {"changed": 1}
    assert rejected(bench) == [("0", 0), ("0", 1), ("1", 1)] and bench.do("get").rejected == 3
    assert bench.rows()[3].reason.message == "Two arms"
    assert [row.number for row in bench.rows(status=["succeeded", "flagged"])] == [2]

    bench.add(outputs(2, 2, metadata={"take": 2}))
    assert len(rejected(bench)) == 3
    bench.add(outputs(2, 2, fps=12))
    assert rejected(bench) == [] and bench.do("get").rejected == 0
    assert len(bench.do("rejections", 10, None).data) == 3
    assert bench.take(outputs(2, 2))["restored"] == 4 and len(rejected(bench)) == 3


def test_a_rejected_clip_is_not_made_again_after_retention(bench):
    bench.add(rows(4))
    bench.do("close")
    bench.run(*["ok"] * 4)
    bench.review("reject", "0", "1")
    bench.review("reseed", "1")
    bench.run("ok")
    before = seeds(bench)
    bench.expire()
    bench.review("reject", "2")
    assert bench.take(rows(4)) == {"unchanged": 2, "added": 2, "redone": 2}
    assert seeds(bench) == [None, before[1], None, before[3]]
    assert bench.take(rows(1, metadata={"take": 2})) == {"unchanged": 1}
    assert bench.take(rows(1, fps=12))["redone"] == 1 and rejected(bench) == [("2", 0)]


def test_reseeding_keeps_the_clip_repeats_no_seed_and_can_be_undone(bench):
    bench.add(rows(2))
    bench.do("close")
    bench.run("ok")
    first, seen = bench.rows()[0].job_id, seeds(bench)[:1]
    assert bench.review("reseed", first, "1") == {"changed": 1, "skipped": 1}
    bench.run("ok", "ok")
    assert bench.review("reseed", first) == {"unchanged": 1}  # As after a lost answer.
    assert bench.add(rows(2)) == (0, 0, 2)
    seen.append(seeds(bench)[0])

    bench.review("accept", first)
    assert bench.rows()[0].job_id == first and bench.counts() == {"succeeded": 2}
    bench.review("reseed", "0")
    assert len({*seen, seeds(bench)[0]}) == 3 and bench.do("get").status == "running"

    bench.add(rows(1, fps=12))
    bench.review("accept", first)
    assert bench.rows()[0].job.request["fps"] == 12


@on_sqlite
def test_reseeding_obeys_the_tenants_limit(queue):
    bench = Bench(queue, Tenant("small", max_queued=1))
    for count in 1, 2:
        bench.add(rows(count))
        bench.run("ok")
    with pytest.raises(QueueFull):
        bench.review("reseed", "0", "1")
    assert bench.counts() == {"queued": 1, "succeeded": 1}


def test_pruned_rows_leave_the_counts_and_get_their_clips_back(bench):
    bench.add(rows(4))
    bench.do("close")
    bench.run("ok", "ok")
    running, first = bench.queue.claim(bench.replica), bench.rows()[1].job_id
    assert bench.review("prune", "1", "2", "3") == {"changed": 3}
    assert bench.review("prune", "1") == {"unchanged": 1}
    assert not bench.end(running) and bench.queue.claim(bench.replica) is None
    batch = bench.do("get")
    assert (batch.status, batch.rows, batch.pruned) == ("completed", 1, 3)
    assert bench.counts() == {"succeeded": 1} and len(bench.rows(status=["pruned"])) == 3

    assert bench.take(rows(5)) == {"unchanged": 1, "added": 4, "restored": 1}
    assert bench.rows()[1].job_id == first and bench.counts() == {"succeeded": 2, "queued": 3}


@on_sqlite
def test_a_job_without_a_video_ends_its_row_and_is_restored(bench):
    bench.add(rows(1))
    bench.end(bench.queue.claim(bench.replica), "no video", depth=b"levels")
    assert bench.take(rows(1, fps=12))["superseded_clips"] == 1
    assert bench.take(rows(1))["restored"] == 1 and bench.counts() == {"succeeded": 1}
    assert bench.review("reject", "0") == {"changed": 1}


def test_rows_are_filtered_and_grouped_across_pages(bench):
    columns = [{"n": 1, "wet": True}, {"n": "1", 'a"b': "x=y"}, {"n": 1.5, "fps": "mine"}]
    table = [
        row | {"metadata": metadata, "fps": 12}
        for row, metadata in zip(rows(3), columns, strict=True)
    ]
    bench.add(table)
    bench.add([row | {"output_index": 1} for row in table])
    bench.run(*["ok"] * 6)
    bench.score(0.2, 0.5, None, 0.9)
    http = http_to(bench.queue.service)

    def pages(**query):
        while True:
            page = http.get("/batches/b/rows", params=query).json()
            yield [row["number"] for row in page["data"]]
            if not page["next_cursor"]:
                return
            query["cursor"] = page["next_cursor"]

    for query, expected in [
        (dict(where="n=1"), [[0, 1, 3, 4]]),
        (dict(where=["n=1", "wet=true"]), [[0, 3]]),
        (dict(where='a"b=x=y'), [[1, 4]]),
        (dict(where="fps=mine"), [[2, 5]]),
        (dict(where="prompt=A robot, take 1", limit=1), [[1], [4]]),
        (dict(score_at_least=0.5), [[1, 3]]),
        (dict(score_below=0.5, id="0"), [[0]]),
        (dict(grouped=True, limit=3), [[0, 3], [1, 4], [2, 5]]),
        (dict(grouped=True, limit=1, score_at_least=0), [[0], [3], [1]]),
    ]:
        assert list(pages(**query)) == expected, query
    verdict = http.get("/batches/b/rows").json()["data"][0]["verdict"]
    assert (verdict["score"], verdict["label"]) == (0.2, "model-labelled")
    refusal(http.get("/batches/b/rows?where=n"), 422)


@on_sqlite
def test_a_call_that_names_an_unknown_or_anothers_clip_changes_nothing(queue):
    bench = Bench(queue, Tenant("alice"))
    bench.add(outputs(1, 2))
    bench.run("ok", "ok")
    for wrong in "typo", {"id": "0", "output_index": 2}:
        with pytest.raises(InvalidRequest, match="has no row or clip"):
            bench.review("reject", "0", wrong)
    alice, bob = (bearer(keys.create(queue.db, name)[1]) for name in ("alice", "bob"))
    http, hers = http_to(queue.service), {"clips": [{"job_id": bench.rows()[0].job_id}]}
    score = http.post("/batches/b/scores", json={"clips": [{"id": 0, "score": 1}]}, headers=alice)
    assert "has 2 outputs" in refusal(score, 422)
    refusal(http.post("/batches/b/reject", json={"clips": [{}]}, headers=alice), 422)
    refusal(http.delete("/batches/b", headers=bob), 404)
    http.post("/batches", json={"name": "b"}, headers=bob)
    for verb in "reject", "accept", "reseed", "prune":
        refusal(http.post(f"/batches/b/{verb}", json=hers, headers=bob), 422)
        refusal(http.post(f"/batches/b/{verb}?tenant=alice", json=hers, headers=bob), 403)
    assert http.get("/jobs?batch=b", headers=bob).json()["data"] == []
    assert rejected(bench) == [] and bench.counts() == {"succeeded": 2}


def test_a_batchs_jobs_are_listed_and_their_warnings_counted(bench):
    silent = rows(3, 2, num_frames=10, sound_duration=1, generate_sound=False)
    bench.add([*rows(2, num_frames=6), *silent, *rows(4, 3)])
    bench.queue.submit(priority="bulk")
    bench.run(*["ok"] * 5)
    bench.review("reseed", "3")
    http = http_to(bench.queue.service)
    first = http.get("/jobs?batch=b&limit=3").json()
    rest = http.get("/jobs", params={"batch": "b", "cursor": first["next_cursor"]}).json()
    assert [job["request"]["prompt"][-1] for job in first["data"] + rest["data"]] == list("33210")
    assert len(http.get("/jobs?batch=b&status=queued").json()["data"]) == 1
    counted = http.get("/batches/b/warnings").json()["data"]
    assert [(count["message"][:10], count["rows"]) for count in counted] == [
        ("num_frames", 3),
        ("sound_dura", 1),
    ]


def test_deleting_a_batch_leaves_nothing_of_it_and_frees_its_name(bench, monkeypatch):
    monkeypatch.setattr(removal, "JOBS_A_DELETION", 2)
    monkeypatch.setattr(removal, "ROWS_A_DELETION", 2)
    single = bench.queue.submit(priority="bulk")
    bench.run("ok")
    bench.add(rows(5))
    bench.run("ok", "ok")
    bench.review("reject", "0"), bench.review("reseed", "0"), bench.review("prune", "1")
    running = bench.queue.claim(bench.replica)
    bench.do("hold", "an export", 60)
    with pytest.raises(Conflict, match="being exported"):
        bench.do("delete")
    bench.do("hold", "an export", 0)
    bench.do("delete")

    assert not transitions.heartbeat(bench.queue.db, running.ticket, 30, 1, 1)
    assert bench.queue.sql("SELECT id FROM jobs") == [(single.id,)]
    assert len(bench.queue.stored()) == 1
    for table in "batches", "batch_rows", "clips":
        assert bench.queue.sql(f"SELECT * FROM {table}") == []
    with pytest.raises(NotFound):
        bench.do("get")
    again = Bench(bench.queue)
    again.add(rows(1))
    again.run("ok")
    assert again.counts() == {"succeeded": 1} and rejected(again) == []


@on_sqlite
def test_a_batch_is_deleted_with_the_reserved_room_on_a_full_disk(bench, monkeypatch):
    bench.add(rows(2))
    bench.queue.db.reserve.fill()
    filler, changing = Path(f"{bench.queue.settings.sqlite_path}-reserve"), control.changing

    def needs_the_room(*call):
        if filler.stat().st_size:
            raise DatabaseFull("The disk is full")
        return changing(*call)

    monkeypatch.setattr(control, "changing", needs_the_room)
    monkeypatch.setattr(reserve, "RESERVE_BYTES", 1)
    bench.do("delete")
    assert bench.queue.sql("SELECT * FROM batches") == [] and filler.stat().st_size


def test_one_export_does_not_end_anothers_hold(bench):
    bench.add(rows(1))
    bench.do("close")
    bench.run("ok")
    bench.do("hold", "first", 60), bench.do("hold", "second", 60), bench.do("hold", "first", 0)
    assert bench.expire() == 0
    bench.do("hold", "second", 0)
    assert bench.expire() == 1
