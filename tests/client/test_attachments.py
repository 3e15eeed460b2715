"""Files that travel with their rows into every export, and the named scores beside them."""

import io
import json
import tarfile
import zipfile

import pytest

from reelq.client import Manifest, ReelqError
from reelq.spec.review import Scores
from support.readers import left_out, read_splits
from support.samples import counting, video

pytestmark = pytest.mark.parametrize("database", ["sqlite"])
both_formats = pytest.mark.parametrize("format", ["videofolder", "webdataset"])
BOXES = [b'{"0": [1, 2]}', b'[["car", 3]]']


@pytest.fixture
def table(tmp_path):
    """Two recordings with boxes. Only the first has a folder of masks."""
    (tmp_path / "masks/cars").mkdir(parents=True)
    (tmp_path / "masks/cars/0.txt").write_text("a mask")
    (tmp_path / "masks/.DS_Store").write_text("hidden")
    for number, boxes in enumerate(BOXES):
        (tmp_path / f"{number}.mp4").write_bytes(video(counting(5 + number)))
        (tmp_path / f"{number}.json").write_bytes(boxes)
    path = tmp_path / "rows.csv"
    path.write_text("id,prompt,input,boxes,test masks\na,A,0.mp4,0.json,masks\nb,B,1.mp4,1.json,\n")
    return path


@pytest.fixture
def submit(bench, client, table):
    def submit(**flags):
        with Manifest(table, **flags) as manifest:
            return client.batches.submit("b", manifest)

    submit(attach=["Boxes", "test masks"], controls={"edge": {}}, size="64x48")
    bench.run("ok", "ok")
    return submit


def attached_in(folder, format):
    """Each row's attachments as the real reader finds them, by the row's id and the column."""
    found = {}
    for samples in read_splits(folder, format).values():
        for record, _ in samples:
            for column, file in json.loads(record["attachments"]).items():
                found[record["id"], column] = content_of(folder, file["file_name"])
    return found


def content_of(folder, name):
    for shard in folder.glob("*.tar"):
        with tarfile.open(shard) as tar:
            if name in tar.getnames():
                return tar.extractfile(name).read()
    return (folder / name).read_bytes()


@both_formats
@pytest.mark.parametrize("split", [None, {"val": 0.5}])
def test_attachments_lie_beside_their_clips(bench, client, submit, tmp_path, format, split):
    client.batches.export("b", tmp_path / "out", format=format, split=split)
    found = attached_in(tmp_path / "out", format)
    masks = zipfile.ZipFile(io.BytesIO(found.pop(("a", "test_masks"))))
    assert (masks.namelist(), masks.read("cars/0.txt")) == (["cars/0.txt"], b"a mask")
    assert found == {("a", "boxes"): BOXES[0], ("b", "boxes"): BOXES[1]}
    assert all(row.job.request["match_input"] for row in bench.rows())


def test_attachments_follow_a_name_pattern_and_reach_a_bucket(
    client, submit, tmp_path, monkeypatch, seaweed
):
    client.batches.export("b", tmp_path / "out", name_pattern="{id}")
    assert (tmp_path / "out/b.boxes.json").read_bytes() == BOXES[1]
    for name, value in seaweed.env.items():
        monkeypatch.setenv(name, value)
    url = seaweed.new_url()
    client.batches.export("b", url)
    key = f"{url.split('/', 3)[3]}/clips/0000/0000001-b.boxes.json"
    assert seaweed.client().get_object(Bucket=seaweed.BUCKET, Key=key)["Body"].read() == BOXES[1]


@both_formats
def test_corrected_labels_replace_the_old_and_render_nothing(client, submit, tmp_path, format):
    client.batches.export("b", tmp_path / "out", format=format)
    assert (submit().unchanged, submit().updated) == (2, 0)
    (tmp_path / "1.json").write_bytes(b"[]")
    done = submit()
    assert (done.unchanged, done.updated) == (2, 1)
    client.batches.export("b", tmp_path / "out", format=format)
    assert attached_in(tmp_path / "out", format)["b", "boxes"] == b"[]"


@both_formats
def test_labels_are_set_aside_and_come_back_with_a_clip(bench, client, submit, tmp_path, format):
    def export():
        return client.batches.export("b", tmp_path / "out", format=format)

    export()
    before = attached_in(tmp_path / "out", format)
    bench.expire()
    bench.queue.sql("DELETE FROM uploads")
    bench.review("reject", "b")
    assert len(export().set_aside) == 2
    assert ("b", "boxes") not in attached_in(tmp_path / "out", format)
    bench.review("accept", "b")
    assert export().downloaded == 0
    assert attached_in(tmp_path / "out", format) == before


def test_labels_that_nothing_uses_or_that_are_missing_are_refused(reelq, table, tmp_path):
    def refusal(*flags):
        return reelq("submit", table, "--dry-run", *flags, status=1).err

    assert "--attach boxes" in refusal()
    assert 'no column "box", only id' in refusal("--attach", "box")
    (tmp_path / "masks/0.txt").touch(), (tmp_path / "masks/1.txt").touch()
    assert "--attach test_masks" in refusal("--attach", "boxes")
    (tmp_path / "1.json").unlink()
    flags = "--attach", "boxes", "--metadata-column", "test masks"
    assert 'line 3: boxes: there is no file "1.json"' in refusal(*flags)


def test_best_goes_by_a_named_score_and_remembers_it(bench, client, submit, tmp_path):
    submit(num_outputs=2)
    bench.run("ok", "ok")
    for name, best in ("default", 0), ("sharp", 1):
        clips = [{"job_id": row.job_id, "score": row.output_index == best} for row in bench.rows()]
        bench.do("score", Scores(clips=clips, name=name))

    def outputs(**flags):
        client.batches.export("b", tmp_path / "out", **flags)
        return [record for record, _ in read_splits(tmp_path / "out", "videofolder")["train"]]

    with pytest.raises(ReelqError, match="--best"):
        outputs(score="sharp")
    with pytest.raises(ReelqError, match='has a score "shrap"'):
        outputs(best=1, score="shrap")
    for records in outputs(best=1, score="sharp"), outputs():
        assert [(record["output_index"], record["score"]) for record in records] == [(1, 0)] * 2
        assert json.loads(records[0]["scores"])["sharp"]["score"] == 1
    assert set(left_out(tmp_path / "out").values()) == {"not_best"}
    assert [record["output_index"] for record in outputs(score="default")] == [0, 0]


def test_an_earlier_releases_column_is_not_taken_for_attachments(bench, client, tmp_path):
    bench.add([{"id": "a", "prompt": "A", "metadata": {"attachments": "a tow bar"}}])
    bench.run("ok")
    client.batches.export("b", tmp_path)
    record = json.loads((tmp_path / "metadata.jsonl").read_text())
    provenance = json.loads(record["provenance"])
    del provenance["geometry"]
    record |= {"attachments": "a tow bar", "provenance": json.dumps(provenance)}
    (tmp_path / "metadata.jsonl").write_text(json.dumps(record))
    bench.expire()
    assert client.batches.export("b", tmp_path).only_here == [record["file_name"]]
