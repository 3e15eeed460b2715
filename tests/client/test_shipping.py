"""What an export picks, how it splits and names the clips, and which columns it gives them."""

import hashlib
import json

import pytest

from reelq.client import Manifest, ReelqError
from reelq.client.export import columns
from reelq.client.export.destination import Folder
from reelq.client.export.splits import split_by_share
from support.batches import clip_of, outputs, rows
from support.readers import left_out, media_in, read_back, read_splits

pytestmark = pytest.mark.parametrize("database", ["sqlite"])
both_formats = pytest.mark.parametrize("format", ["videofolder", "webdataset"])


@pytest.fixture
def format():
    return "videofolder"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def export(client, folder, format):
    return lambda **more: client.batches.export("b", folder, format=format, **more)


def clips_in(folder, format):
    """By split, as the real reader sees them, once the folder is found to have no other clip."""
    found = read_splits(folder, format)
    assert all(clip == clip_of(record) for samples in found.values() for record, clip in samples)
    assert all(r.get("split", "train") == name for name in found for r, _ in found[name])
    files = media_in(folder)
    sums = (line.split("  ", 1) for line in (folder / "SHA256SUMS").read_text().splitlines())
    assert {folder / name: sha for sha, name in sums} == {
        file: hashlib.sha256(file.read_bytes()).hexdigest() for file in files
    }
    return {name: [f"{r['id']}.{r['output_index']}" for r, _ in found[name]] for name in found}


def records(folder, name="metadata.jsonl"):
    return [json.loads(line) for line in (folder / name).read_bytes().splitlines()]


@both_formats
def test_a_rejected_or_pruned_clip_leaves_and_can_come_back(bench, export, folder, format):
    bench.add(rows(5))
    bench.run(*["ok"] * 4, "frozen")
    export()
    bench.review("reject", {"id": 0, "reason": "Two arms"}, "1")
    bench.review("reseed", "1")
    bench.review("prune", "2")
    done = export()
    assert (len(done.rejected), len(done.pruned), done.unfinished) == (2, 1, 1)
    assert left_out(folder) == {"0": "rejected", "1": "rejected", "4": "frozen"}
    assert "Two arms" in (folder / "left_out.csv").read_text()
    assert clips_in(folder, format) == {"train": ["3.0"]}

    bench.add(rows(5))
    bench.run("ok")
    bench.review("accept", "4")
    export()
    assert clips_in(folder, format) == {"train": ["1.0", "2.0", "3.0", "4.0"]}


@both_formats
def test_the_best_outputs_are_kept_but_no_only_copy_is_lost(bench, export, folder, format):
    bench.add(sorted(outputs(3, 3), key=lambda row: row["output_index"]))
    bench.do("close")
    bench.run(*["ok"] * 9)
    with pytest.raises(ReelqError, match="none of the 9 clips has a score"):
        export(best=1)
    bench.score(0.1, -1, None, 0.9, None, None, 0.5, -1, None)
    assert export(best=1).left_out == {"unjudged": 4, "not_best": 3}
    assert clips_in(folder, format) == {"train": ["1.0", "0.1"]}
    verdict = json.loads(read_back(folder, format)[0][0]["verdict"])
    assert (verdict["model"], verdict["label"]) == ("a-judge", "model-labelled")

    bench.review("reject", {"id": 0, "output_index": 1})
    bench.score(None, -2)
    done = export()
    assert (done.inherited_flags, len(done.not_best), done.left_out["not_best"]) == (
        {"best": 1},
        1,
        2,
    )
    assert clips_in(folder, format) == {"train": ["0.2", "1.2"]}
    assert export(reset_flags=True).clips == 8
    bench.expire()
    assert len(export(best=1).set_aside) == 6
    assert clips_in(folder, format) == {"train": ["0.2", "1.2"]}
    assert len(export(reset_flags=True).only_here) == 8
    assert len(clips_in(folder, format)["train"]) == 8


def test_a_split_depends_only_on_the_group_and_grows_without_moving_rows(database):
    def split(**shares):
        return [split_by_share(str(n), shares) for n in range(5000)]

    first, later = split(val=0.1), split(test=0.3, val=0.2)
    assert [n for n in range(40) if first[n] == "val"] == [0, 7, 10, 38]
    assert {after for before, after in zip(first, later, strict=True) if before == "val"} == {"val"}
    shares = first.count("val"), later.count("val"), later.count("test")
    assert shares == pytest.approx((500, 1000, 1500), rel=0.1)


@both_formats
def test_only_copies_survive_an_interrupted_change_of_splits(
    bench, export, folder, format, monkeypatch
):
    bench.add(outputs(6, 2))
    bench.do("close")
    bench.run(*["ok"] * 12)
    export()
    bench.expire()
    move, shares = Folder.move, {"val": 0.5}
    for allowed in range(2, 99, 2):  # Each run gets a little further than the last.
        moves = iter(range(allowed))

        def interrupted(*arguments, moves=moves):
            if next(moves, None) is None:
                raise KeyboardInterrupt
            move(*arguments)

        monkeypatch.setattr(Folder, "move", interrupted)
        try:
            done = export(split=shares)
            break
        except KeyboardInterrupt:
            continue
    monkeypatch.undo()
    expected = {"train": [], "val": []}
    for n in range(6):
        expected[split_by_share(f"A robot, take {n}", shares)] += [f"{n}.0", f"{n}.1"]
    assert allowed > 2 and done.splits == {name: len(ids) for name, ids in expected.items()}
    assert clips_in(folder, format) == expected
    export(reset_flags=True)
    assert len(clips_in(folder, format)["train"]) == 12 and not [*folder.glob("val*")]


@both_formats
def test_a_split_may_come_from_a_column(bench, export, folder, format):
    def submit(*parts):
        bench.add([row | {"metadata": {"Part": parts[row["id"]]}} for row in rows(3)])

    submit("TEST", None, "holdout")
    bench.run("ok", "ok", "ok")
    for column, problem in ("part", 'row "2" has "holdout"'), ("prat", "no row has a value"):
        with pytest.raises(ReelqError, match=problem):
            export(split_column=column)
    submit("TEST", None, "val")
    export(split_column="part")
    submit("val", None, "val")
    assert export().downloaded == 0
    assert clips_in(folder, format) == {"train": ["1.0"], "val": ["0.0", "2.0"]}


def test_no_name_leaves_the_folder_collides_or_overwrites(bench, export, folder, tmp_path):
    def submit(*scenes):
        bench.add([row | {"metadata": {"scene": scenes[row["id"]]}} for row in rows(4)])

    submit("..", "/etc/x", "Lab", "lab")
    bench.run(*["ok"] * 4)
    problems = {
        **dict.fromkeys(["../{id}", "/{id}", "a//{id}", "{id", "C:{id}"], "not a path inside"),
        "{scene}": 'row "2" and output 0 of row "3" would both be',
        "{id.__class__}": "has no",
        "{id:03d}": "does not suit",
        "{request}{provenance}": "too long",
    }
    for pattern, problem in problems.items():
        with pytest.raises(ReelqError, match=problem):
            export(name_pattern=pattern)
    export(name_pattern="{scene}/{prompt}-{row_number:02d}.mp4")
    assert [record["file_name"] for record in records(folder)][:2] == [
        "x../A robot, take 0-00.mp4",
        "_etc_x/A robot, take 1-01.mp4",
    ]
    assert [*tmp_path.iterdir()] == [folder]

    submit("a", "b", "c", "d")
    export(name_pattern="{scene}")
    submit("b", "a", "d", "c")
    assert export().downloaded == 0 and len(clips_in(folder, "videofolder")["train"]) == 4
    (folder / "mine.mp4").write_text("mine")
    submit("mine", "a", "b", "c")
    before = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    with pytest.raises(ReelqError, match="would be overwritten"):
        export(name_pattern="{scene}.mp4", best=1)
    assert {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()} == before


def test_a_name_that_datasets_takes_for_a_split_loses_no_clip(bench, export, folder):
    scenes = "a train passes", "test", "lab"
    bench.add([row | {"metadata": {"scene": scenes[row["id"]]}} for row in rows(3)])
    bench.run("ok", "ok", "ok")
    with pytest.raises(ReelqError, match="would take the folder"):
        export(name_pattern="{scene}/{id}")
    export(name_pattern="{scene}")
    assert clips_in(folder, "videofolder") == {"train": ["0.0", "1.0", "2.0"]}


def test_cosmos_sft_lists_each_split_and_leaves_out_what_the_loader_drops(bench, reelq, folder):
    structure = {"subjects": ["A robot"]}
    shapes = [(61, 24), (57, 24), (1, 24), (65, 1), (65, 24)]
    table = [
        row | dict(zip(("num_frames", "fps"), shapes[row["id"]], strict=True)) for row in rows(5)
    ]
    bench.add([table[0] | {"prompt": structure, "metadata": {"part": "val"}}, *table[1:]])
    bench.run(*["ok"] * 5)
    said = reelq("export", "b", folder, "--format", "cosmos-sft", "--split-column", "part")
    assert "Splits: 1 train, 1 val." in said.out
    assert left_out(folder) == dict.fromkeys("123", "other_format")
    [line] = records(folder, "val.jsonl")
    [window] = line["t2w_windows"]
    assert (line["duration"], window["start_frame"], window["end_frame"]) == (61 / 24, 0, 60)
    assert window["caption_json"]["subjects"] == ["A robot"]
    assert (folder / line["vision_path"]).is_file()
    reelq("export", "b", folder, "--format", "cosmos-sft", "--reset-flags")
    assert len(records(folder, "train.jsonl")) == 2 and not (folder / "val.jsonl").exists()
    for flag, problem in ("val=10", "a tenth is 0.1"), ("part", "--split-column"), ("x=.1", "val"):
        assert problem in reelq("export", "b", "other", "--split", flag, status=1).err


def test_users_columns_are_typed(bench, client, export, folder, tmp_path):
    (file := tmp_path / "a.csv").write_text(
        "id,prompt,n,mass,wet,code,mixed,scene_id,sha256,thumb_file_name\n"
        "007,A ball,1,1,TRUE,007,1,4,mine,a.png\n8,A cube,,2.5,false,12,one,5,,\n"
    )
    client.batches.submit("b", Manifest(file))
    client.batches.submit("b", Manifest([{"id": 9, "prompt": "A van", "mixed": [1], "tags": {}}]))
    bench.run("ok", "ok", "ok")
    assert '["sha256", "thumb_file_name"] are only inside metadata' in export().warnings[0]
    names = "id", "n", "mass", "wet", "code", "mixed", "scene_id", "tags"
    table = [record for record, _ in read_back(folder, "videofolder")]
    assert repr([[record[name] for name in names] for record in table]) == repr(
        [
            ["007", 1, 1.0, True, "007", "1", "4", None],
            ["8", None, 2.5, False, "12", "one", "5", None],
            ["9", None, None, None, None, "[1]", None, "{}"],
        ]
    )
    assert json.loads(table[0]["metadata"])["sha256"] == "mine" != table[0]["sha256"]


def test_types_that_datasets_would_misguess_come_from_parquet(bench, export, folder, monkeypatch):
    bench.add(rows(1) + rows(2, 1, metadata={"late": 1}))
    bench.run("ok", "ok")
    monkeypatch.setattr(columns, "TYPE_SAMPLE_CHARACTERS", 100)
    export()
    assert (folder / "train/metadata.parquet").exists()
    monkeypatch.undo()
    dates = ["2025-03-01", "2025-03-01T09:30:00+01:00"]
    bench.add([{"id": date, "prompt": "A cart"} for date in dates])
    bench.run("ok", "ok")
    bench.review("prune", "0", "1")
    export()
    assert [record["id"] for record, _ in read_back(folder, "videofolder")] == dates


@both_formats
def test_every_artifact_and_warning_is_exported(bench, export, folder, format):
    bench.add(rows(2, num_frames=6))
    for edges in b"edges 0", b"edges 1":
        bench.end(bench.queue.claim(bench.replica), control_edge=edges)
    assert export().job_warnings[0].rows == 2
    for file in [*folder.glob("artifacts/*/*1.*"), *folder.glob("*.tar")]:
        file.write_bytes(file.read_bytes().replace(b"edges 1", b"EDGES 1"))
    assert export().downloaded == 1
    record, _ = read_back(folder, format)[1]
    name = json.loads(record["artifacts"])["control_edge"]["file_name"]
    holder = folder / (name if format == "videofolder" else "train-000000.tar")
    assert b"edges 1" in holder.read_bytes() and "rounded up" in record["warnings"]
    bench.review("reject", "0", "1")
    export()
    assert not media_in(folder)
    [damaged] = folder.glob(".reelq-removed/*")
    assert b"EDGES 1" in damaged.read_bytes()


def test_an_edited_record_cannot_reach_a_file_outside(bench, export, folder, tmp_path):
    bench.add(rows(1))
    bench.run("ok")
    export()
    [record] = records(folder)
    (folder / record["file_name"]).rename(outside := tmp_path / "outside.mp4")
    (folder / "metadata.jsonl").write_text(json.dumps(record | {"file_name": "../outside.mp4"}))
    bench.review("reject", "0")
    assert export().clips == 0 and outside.exists()
