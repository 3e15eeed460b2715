"""Splits go by scene, and what the readers get back is whole."""

import json
import math

import pytest

from reelq.client import Manifest, ReelqError
from support.batches import rows
from support.readers import datasets, read_splits
from support.samples import counting, video

pytestmark = pytest.mark.parametrize("database", ["sqlite"])


def sides_of(folder, column):
    """The splits in which each value of a column is."""
    sides = {}
    for split, samples in read_splits(folder, "videofolder").items():
        for record, _ in samples:
            sides.setdefault(record[column], set()).add(split)
    return sides


@pytest.mark.parametrize("column", ["input", "depth"])
def test_the_variants_of_a_recording_are_on_one_side(bench, client, tmp_path, column):
    for number in range(6):
        (tmp_path / f"{number}.mp4").write_bytes(video(counting(5 + number)))
    table = [
        {"id": n, "prompt": "A yard in {look}", column: tmp_path / f"{n}.mp4", "scene": n}
        for n in range(6)
    ]
    client.batches.submit(
        "b", Manifest(table, vary={"look": ["snow", "fog", "rain"]}, size="64x64")
    )
    bench.run(*["ok"] * 18)

    def export(**flags):
        return client.batches.export("b", tmp_path / "out", split={"val": 0.5}, **flags)

    export(split_by="id")
    before = sides_of(tmp_path / "out", "id")
    assert {"train", "val"} in sides_of(tmp_path / "out", "scene").values()
    done = export(reset_flags=True)
    assert all(len(sides) == 1 for sides in sides_of(tmp_path / "out", "scene").values())
    moved = [
        name for name, side in sides_of(tmp_path / "out", "id").items() if side != before[name]
    ]
    assert (done.moved, done.downloaded) == (len(moved), 0) and moved
    export(split_by="Look")
    assert all(len(sides) == 1 for sides in sides_of(tmp_path / "out", "look").values())
    with pytest.raises(ReelqError, match='split_by: no row has a value in a column named "lok"'):
        export(split_by="lok")


def test_equal_requests_are_one_scene_and_an_empty_split_is_named(bench, reelq):
    bench.add([{"id": n, "prompt": "A robot"} for n in range(8)])
    bench.run(*["ok"] * 8)
    said = reelq("export", "b", "out", "--split", "val=0.5")
    assert "Splits: 8 " in said.out and "is empty, since too few scenes" in said.err
    said = reelq("export", "b", "out", "--split-by", "id")
    assert "clip(s) moved to another split" in said.out and said.err == ""
    assert "add one, as in --split" in reelq("export", "b", "new", "--split-by", "id", status=1).err


def test_a_column_named_split_gives_the_splits_without_a_warning(bench, client, tmp_path):
    bench.add(rows(1) + rows(2, 1, metadata={"split": "val"}))
    bench.run("ok", "ok")
    done = client.batches.export("b", tmp_path / "out", split_column="split")
    assert (done.splits, done.warnings) == ({"train": 1, "val": 1}, [])


def test_datasets_reads_what_only_a_late_sample_of_a_webdataset_has(bench, client, tmp_path):
    late = {"count": 3, "wet": True, "note": "late"}
    bench.add(rows(6) + rows(7, 6, metadata=late))
    bench.run(*["ok"] * 6)
    bench.end(bench.queue.claim(bench.replica), control_edge=b"edges")
    bench.score(*[None] * 6, 0.5)
    for _ in range(2):
        client.batches.export("b", tmp_path / "out", format="webdataset", shard_size=4)
        bench.do("close"), bench.expire()
    files, cache = [str(shard) for shard in sorted(tmp_path.glob("out/*.tar"))], tmp_path / "cache"
    table = datasets.load_dataset("webdataset", data_files=files, cache_dir=str(cache))["train"]
    first, *_, last = table["json"]
    assert [last[name] for name in ("count", "wet", "note", "score")] == [3, "true", "late", 0.5]
    assert math.isnan(first["score"]) and first["note"] == first["verdict"] == ""
    assert json.loads(last["metadata"]) == late
    assert list(table["control_edge.mp4.bytes"]) == [b""] * 6 + [b"edges"]
