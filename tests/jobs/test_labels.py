"""Attachments, groups and named scores."""

import contextlib
import hashlib
import io
import random

import pytest

from reelq.jobs.batches import selection
from reelq.jobs.errors import Conflict
from reelq.jobs.storage import uploads
from reelq.spec.batch import RowFilter
from reelq.spec.errors import InvalidRequest
from reelq.spec.job import Tenant
from reelq.spec.review import Clips, Scores
from reelq.spec.upload import Source
from support.batches import Bench, outputs, rows


@pytest.fixture
def bench(queue):
    return Bench(queue)


def attach(queue, content, tenant="default"):
    stored = uploads.Content.of(tenant, io.BytesIO(content))
    file = uploads.add_attachment(queue.db, queue.store, stored)
    return {"boxes": {"id": file.id, "name": "boxes.json"}}


def surviving(queue):
    """Let old uploads expire, and return the contents of the others."""
    uploads.expire(queue.db, -60)
    return {queue.store.path(key).read_bytes() for (key,) in queue.sql("SELECT key FROM uploads")}


def cameras(group="e", **fields):
    return [
        {"id": f"{group}/{camera}", "group": group, "prompt": f"A robot from {camera}", **fields}
        for camera in ("left", "top")
    ]


def seeds(bench):
    return [row.job.request["seed"] for row in bench.rows()]


def test_new_attachments_update_a_row_and_render_nothing(bench, queue):
    bench.add(rows(1, attachments=attach(queue, b"first")))
    bench.run("ok")
    (before,) = bench.rows()
    changed = rows(1, attachments=attach(queue, b""))
    assert bench.take(changed) == {"unchanged": 1, "updated": 1}
    assert bench.take(changed) == {"unchanged": 1}
    (after,) = bench.rows()
    file = after.attachments["boxes"]
    assert (after.job_id, file.name, file.bytes) == (before.job_id, "boxes.json", 0)
    assert file.sha256 == hashlib.sha256(b"").hexdigest()
    assert surviving(queue) == {b""}


def test_attachments_last_as_long_as_their_row_or_its_superseded_clip(bench, queue):
    bench.add(rows(1, attachments=attach(queue, b"old")))
    bench.run("ok")
    bench.add(rows(1, attachments=attach(queue, b"new"), prompt="Another"))
    bench.run("ok")
    bench.review("reseed", 0)
    bench.run("ok")
    assert surviving(queue) == {b"old", b"new"}
    bench.do("close")
    bench.expire()
    assert surviving(queue) == {b"new"}
    assert bench.rows()[0].attachments["boxes"].bytes == 3
    bench.do("delete")
    assert surviving(queue) == set()


def test_only_a_dry_run_takes_a_file_that_the_tenant_lacks(bench, queue):
    foreign = rows(1, attachments=attach(queue, b"theirs", "other"))
    assert bench.take(foreign, dry_run=True) == {"added": 1}
    with pytest.raises(InvalidRequest, match=r"attachments: there is no upload .*/attachments"):
        bench.add(foreign)
    for bad in [1], {"a": "x"}, {"a": {"id": f"file_{'0' * 32}", "name": "../x"}}:
        with pytest.raises(InvalidRequest, match="attachments: "):
            bench.take(rows(1, attachments=bad), dry_run=True)


def test_a_row_with_attachments_matches_its_input_unless_told(bench, queue):
    content = uploads.Content.of("default", io.BytesIO(b"picture"))
    image = uploads.add(queue.db, queue.store, content, "image", Source(70, 50)).id
    files = attach(queue, b"labels")
    kinds = [{"input": image}, {"input": image, "match_input": False}, {}]
    bench.add([row | kind for row, kind in zip(rows(3, attachments=files), kinds, strict=True)])
    bench.add(rows(4, start=3, input=image))
    matched = [bool(row.job.request.get("match_input")) for row in bench.rows()]
    assert matched == [True, False, False, False]


def test_the_cameras_of_a_variant_are_reviewed_together(bench):
    bench.add(cameras() + cameras(output_index=1) + cameras("f"))
    first = seeds(bench)
    assert first[::2] == first[1::2]
    assert len(set(first)) == 3
    bench.run("ok")
    left = {"id": "e/left", "output_index": 0}
    assert bench.review("reject", left) == {"changed": 2}
    assert [row.decision for row in bench.rows()] == ["rejected"] * 2 + [None] * 4
    assert bench.review("accept", left) == {"changed": 2}
    assert bench.review("prune", "f/top") == {"changed": 2}
    bench.service.review(bench.tenant, "b", "prune", Clips(clips=[{"id": "e/top"}], alone=True))
    assert [row.id for row in bench.rows()] == ["e/left"] * 2


def test_reseeding_gives_a_variant_one_seed_and_is_undone_for_all(bench):
    bench.add(cameras())
    bench.run("ok", "ok")
    first, old_job = seeds(bench), bench.rows()[0].job_id
    assert bench.review("reseed", "e/top") == {"changed": 2}
    assert bench.review("reseed", {"job_id": old_job}) == {"unchanged": 2}
    second = seeds(bench)
    assert second[0] == second[1] != first[0]
    assert bench.add(cameras(metadata={"new": 1})) == (0, 0, 2)
    bench.run("blank")
    running = bench.queue.claim(bench.replica)
    assert bench.retry(reseed=True).retried == 2
    assert bench.queue.get(running.job.id).status == "cancelled"
    third = seeds(bench)
    assert third[0] == third[1] not in first + second
    bench.review("accept", {"job_id": old_job})
    assert (seeds(bench), bench.counts()) == (first, {"succeeded": 2})


def test_a_reseeding_is_not_undone_for_only_some_cameras(bench):
    bench.add(cameras())
    bench.run("ok", "internal")
    old_job = bench.rows()[0].job_id
    bench.review("reseed", "e/left")
    reseeded = seeds(bench)
    with pytest.raises(Conflict, match='"e/top" has no clip from before'):
        bench.review("accept", {"job_id": old_job})
    assert seeds(bench) == reseeded


def test_a_call_on_a_huge_group_is_refused(bench, monkeypatch):
    monkeypatch.setattr(selection, "_MOST_SELECTED", 3)
    bench.add(rows(4, group="all"))
    with pytest.raises(InvalidRequest, match="make the groups smaller"):
        bench.review("reject", 0)


def test_a_tenants_limit_does_not_split_a_reseeded_variant(queue):
    bench = Bench(queue, Tenant(max_queued=3))
    for group in "ef":
        bench.add(cameras(group))
        bench.run("blank", "ok")
    assert dict(bench.retry(reseed=True)) == {"retried": 2, "left": 2}
    assert seeds(bench)[::2] == seeds(bench)[1::2]


@pytest.mark.parametrize("seed", [1, 3, 4])
@pytest.mark.parametrize("database", ["sqlite"])
def test_no_history_splits_a_variant_or_loses_an_attachment(bench, queue, seed):
    choose, jobs = random.Random(seed).choice, []
    file = {group: {"prompt": "A robot", "labels": b"0"} for group in "ef"}

    def submit():
        for group, row in file.items():
            bench.add(
                cameras(group, prompt=row["prompt"], attachments=attach(queue, row["labels"]))
            )

    def edit():
        file[choose("ef")] |= choose([{"prompt": choose("AB")}, {"labels": choose([b"1", b"2"])}])
        submit()

    def render():
        for _ in range(min(bench.do("get").unfinished, choose([1, 3]))):
            bench.run(choose(["ok", "ok", "blank", "internal"]))
        jobs.extend(row.first_job_id for row in bench.rows() if row.status == "succeeded")

    def review():
        verb = choose(["reject", "accept", "reseed", "prune"])
        with contextlib.suppress(Conflict):
            bench.review(verb, {"job_id": choose(jobs[-6:])} if jobs else "e/top")

    def retention():
        bench.run(*["ok"] * bench.do("get").unfinished)
        bench.do("close")
        bench.expire()

    submit()
    steps = [submit, edit, render, render, review, review, lambda: bench.retry(True), retention]
    for _ in range(60):
        choose(steps)()
        stored, found = surviving(queue), bench.rows()
        for left, top in zip(found[::2], found[1::2], strict=True):
            assert left.group == top.group
            assert (left.decision == "rejected") == (top.decision == "rejected")
            assert len({row.job.request["seed"] for row in (left, top) if row.job}) <= 1
            labels = file[left.group]["labels"]
            assert labels in stored
            assert left.attachments["boxes"].sha256 == hashlib.sha256(labels).hexdigest()


def paged(bench, **only):
    found, cursor = [], None
    while True:
        page = bench.do("rows", RowFilter(**only), 2, cursor, "http://127.0.0.1")
        found += [row.number for row in page.data]
        if not (cursor := page.next_cursor):
            return found


def test_a_groups_rows_are_listed_together(bench):
    (e_left, e_top), (f_left, f_top) = cameras(), cameras("f")
    bench.add([e_left, f_left, {"id": "e", "prompt": "No group"}, e_top, f_top])
    assert paged(bench, grouped=True) == [0, 3, 1, 4, 2]
    assert [row.group for row in bench.rows()] == ["e", "f", None, "e", "f"]
    bench.run(*["ok"] * 5)
    bench.service.review(bench.tenant, "b", "reject", Clips(clips=[{"id": "e/left"}], alone=True))
    assert paged(bench, grouped=True, status=["succeeded"]) == [3, 1, 4, 2]


def test_rows_are_filtered_sorted_and_counted_by_a_named_score(bench):
    bench.add(outputs(3, 2))
    bench.run(*["ok"] * 6)
    bench.score(0.9)
    given = {1: 1e20, 2: -1e-7, 3: 0.5, 5: 0.5}
    clips = [{"job_id": bench.rows()[n].job_id, "score": score} for n, score in given.items()]
    assert bench.do("score", Scores(clips=clips, name="sharp")).changed == 4
    assert bench.do("score", Scores(clips=clips, name="sharp")).unchanged == 4
    assert bench.do("get").scores == ["default", "sharp"]
    assert [row.verdict and row.verdict.score for row in bench.rows()] == [0.9] + [None] * 5
    assert paged(bench, score="sharp", sort="score") == [2, 3, 5, 1, 0, 4]
    assert paged(bench, score="sharp", sort="-score") == [1, 3, 5, 2, 0, 4]
    assert paged(bench, score="sharp", sort="score", grouped=True) == [2, 3, 4, 5, 0, 1]
    assert paged(bench, score_at_least=0.5) == [0]
    only = RowFilter(score="sharp", score_at_least=0.5, count=True)
    assert bench.do("rows", only, 1, None, "http://127.0.0.1").count == 3
    with pytest.raises(InvalidRequest, match=r'"shrap"; its scores are \["default", "sharp"\]'):
        bench.rows(score="shrap")


def test_fidelity_is_a_score_that_outlives_its_job(bench):
    bench.add(rows(2))
    for fidelity in 0.25, None:
        bench.end(bench.queue.claim(bench.replica), fidelity=fidelity)
    bench.do("close")
    bench.expire()
    (row,) = bench.rows(score="fidelity", score_below=0.5)
    verdict = row.scores["fidelity"]
    assert (row.status, row.verdict) == ("deleted", None)
    assert (verdict.score, verdict.label) == (0.25, "measured")
    with pytest.raises(InvalidRequest, match="use another name"):
        bench.do("score", Scores(clips=[{"id": 0, "score": 1}], name="fidelity"))
    bench.add(rows(1))
    bench.end(bench.queue.claim(bench.replica), fidelity=0.75)
    assert bench.rows()[0].scores["fidelity"].score == 0.75
