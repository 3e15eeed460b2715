"""Rows with `views`: from a manifest, through scores and the judge, into each export."""

import base64
import csv
import io
import json
import tarfile
from pathlib import Path

import pytest
from PIL import Image

from reelq.client import Manifest, ReelqError
from support.drives import FRONT, REAR, RIGHT, camera_bench, control, finish, write_drives
from support.llm import completion
from support.readers import datasets, left_out, media_in

on_sqlite = pytest.mark.parametrize("database", ["sqlite"])


def caption_file(*spans):
    chunks = {
        f"chunk_{start}": {"start_frame": start, "end_frame": start + 61, "caption": caption}
        for start, caption in spans
    }
    return json.dumps({"caption_structured": chunks})


@pytest.fixture
def nvidias_row(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "wsm.mp4", "rgb.mp4":
        Path(name).write_bytes(b"video")
    Path("one.json").write_text(caption_file((0, "A street in {weather}")))
    Path("two.json").write_text(caption_file((61, "Later"), (0, "At first")))
    Path("late.json").write_text(caption_file((61, "Later")))

    def row(caption="one.json", inner=(), **fields):
        view = dict(camera_key=FRONT, control_path="wsm.mp4", vision_path="rgb.mp4")
        multiview = dict(load_caption_from_data=True, condition_video_as_image=True, **dict(inner))
        return {
            "name": "day",
            "model_mode": "image2video",
            "prompt": "",
            "resolution": "480",
            "num_frames": 61,
            "num_video_frames_per_chunk": 61,
            "num_conditional_frames": 1,
            "wsm": {},
            "per_view_negative_prompt": "Blur",
            "multiview": multiview | {"views": [view | {"caption_path": caption}]},
        } | fields

    return row


def test_nvidias_request_becomes_ours(nvidias_row, tmp_path):
    rain, fog = Manifest([nvidias_row()], vary={"weather": ["rain", "fog"]}, seed=3).requests()
    files = {"control": str(tmp_path / "wsm.mp4"), "input": str(tmp_path / "rgb.mp4")}
    assert rain == {
        "prompt": "",
        "negative_prompt": "Blur",
        "size": "480p",
        "num_frames": 61,
        "seed": 3,
        "condition_frame_indexes_vision": [0],
        "views": [{"camera": FRONT, "prompt": "A street in rain", **files}],
        "metadata": {"weather": "rain"},
    }
    assert fog["views"][0]["prompt"] == "A street in fog"
    [first] = Manifest([nvidias_row("two.json", {"use_first_chunk_only": True})]).requests()
    assert first["views"][0]["prompt"] == "At first"


def test_what_reelq_cannot_make_of_nvidias_request_is_named(nvidias_row):
    with_lidar = nvidias_row(lidar={"control_path": "a.tar"})
    for row, words in [
        (with_lidar, "no LiDAR; leave it out. If the column is data of your own, pass"),
        (nvidias_row("two.json"), "has 2 captions that follow each other"),
        (nvidias_row("late.json"), "the caption starts at frame 61"),
        (nvidias_row("absent.json"), 'views.0.prompt_path: there is no file "absent.json"'),
        (nvidias_row(inner={"num_frames": 21}), "num_frames: multiview gives it another value"),
        (nvidias_row(inner={"caption_root": "."}), "multiview.caption_root: unknown field"),
        (nvidias_row(num_video_frames_per_chunk=21), "num_video_frames_per_chunk: this cannot"),
        (nvidias_row(edge={}), "controls: this cannot go with views"),
    ]:
        [problem] = Manifest([row]).problems()
        assert words in problem
    assert len(Manifest([with_lidar], metadata_columns=["lidar"])) == 1


def test_a_cell_holds_views_and_other_columns_of_such_names_stay_metadata(nvidias_row):
    views = [{"camera": FRONT, "control": "wsm.mp4", "prompt": "Rain"}]
    with Path("a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["id", "Views"], ["a", json.dumps(views)]])
    [request] = Manifest("a.csv").requests()
    assert request["views"] == [views[0] | {"control": str(Path("wsm.mp4").resolve())}]
    own = {"views": 1200, "view": "front", "cameras": 2, "lidar": {"beams": 64}, "multiview": True}
    [request] = Manifest([{"prompt": "Rain", **own}]).requests()
    assert request["metadata"] == own


@pytest.fixture
def bench(queue):
    return camera_bench(queue)


@pytest.fixture
def drives(bench, client, tmp_path):
    """Submits both drives with two outputs each, and ends their jobs."""
    path = write_drives(tmp_path)
    with Manifest(path, num_outputs=2, seed=0) as manifest:
        client.batches.submit("b", manifest)
    for _ in range(4):
        finish(bench.queue, bench.replica)
    return path


@on_sqlite
def test_a_clip_is_made_again_only_if_a_caption_or_a_controls_bytes_change(drives, reelq, tmp_path):
    def changes():
        return reelq("submit", drives, "--name", "b", "--dry-run").out

    (tmp_path / "1.mp4").rename(tmp_path / "moved.mp4")
    drives.write_text(drives.read_text().replace("1.mp4", "moved.mp4"))
    assert "0 added, 0 changed, 4 unchanged" in changes()
    (tmp_path / "3.mp4").write_bytes(control(5))
    assert "0 added, 2 changed, 2 unchanged" in changes()
    drives.write_text(drives.read_text().replace("A bus", "A van"))
    assert "0 added, 4 changed, 0 unchanged" in changes()


def test_a_clip_has_its_worst_cameras_score_once_all_have_one(drives, bench, client):
    def score(camera, value):
        clip = {"id": "a", "output_index": 0, "camera": camera, "score": value}
        client.batches.score("b", [clip], score="sharp")
        return {name: verdict.score for name, verdict in bench.rows()[0].scores.items()}

    assert score(FRONT, 0.4) == {f"sharp.{FRONT}": 0.4}
    assert score(REAR, 0.7)["sharp"] == 0.4
    bench.do("close"), bench.expire()
    assert score(FRONT, 0.9) == {"sharp": 0.7, f"sharp.{FRONT}": 0.9, f"sharp.{REAR}": 0.7}
    with pytest.raises(ReelqError, match=f'has no camera "{RIGHT}", only {FRONT}, {REAR}'):
        score(RIGHT, 1)


@on_sqlite
def test_the_judge_sees_each_camera_with_its_caption_and_its_control(
    drives, bench, reelq, receiver
):
    bench.review("prune", "b", {"id": "a", "output_index": 1})
    receiver.answer = lambda asked: completion({"score": 0.2 if b"A bus" in asked.body else 0.8})
    flags = "--llm-url", f"{receiver.url}/v1", "--source", "--frames", 1
    reelq("batch", "judge", "b", "--question", "Is {camera} sharp?", *flags)
    expected = [(FRONT, "Rain", [200, 0]), (REAR, "A bus", [170, 50])]
    for asked, (camera, caption, greys) in zip(receiver.received, expected, strict=True):
        picture, text = asked.json["messages"][0]["content"]
        assert f"prompt: {caption}\n" in text["text"] and f"Is {camera} sharp?" in text["text"]
        jpeg = base64.b64decode(picture["image_url"]["url"].partition(",")[2])
        both = Image.open(io.BytesIO(jpeg))
        assert [both.getpixel((x, 24))[0] for x in (32, 96)] == pytest.approx(greys, abs=4)
    scores = {name: verdict.score for name, verdict in bench.rows()[0].scores.items()}
    assert scores == {"default": 0.2, f"default.{FRONT}": 0.8, f"default.{REAR}": 0.2}


@on_sqlite
def test_every_format_has_each_camera_under_its_name(drives, bench, client, tmp_path):
    jobs = [row.job for row in bench.rows()]
    clips = [{c: client.download(job, artifact=f"video_{c}") for c in job.views} for job in jobs]

    for folder, split in (tmp_path / "flat", None), (tmp_path / "split", {"val": 1}):
        client.batches.export("b", folder, split=split)
        cache = tmp_path / "cache"
        [table] = datasets.load_dataset("videofolder", data_dir=folder, cache_dir=cache).values()
        for column in "video", FRONT, RIGHT, REAR:
            table = table.cast_column(column, datasets.Video(decode=False))
        for sample, own in zip(table, clips, strict=True):
            paths = {c: sample[c]["path"] for c in (FRONT, RIGHT, REAR) if sample[c]}
            assert {camera: Path(path).read_bytes() for camera, path in paths.items()} == own
        assert json.loads(table[0]["camera_clips"])[REAR]["prompt"] == "A bus"
        assert table["prompt"][1:3] == [f"{FRONT}: Rain\n{REAR}: A bus", "Fog"]

    client.batches.export("b", tmp_path / "shards", format="webdataset")
    with tarfile.open(tmp_path / "shards/train-000000.tar") as shard:
        assert shard.extractfile(f"0000002-b.{REAR}.mp4").read() == clips[2][REAR]
    assert client.batches.export("b", tmp_path / "shards", format="webdataset").downloaded == 0

    client.batches.export("b", tmp_path / "sft", format="cosmos-sft")
    lines = [json.loads(line) for line in (tmp_path / "sft/train.jsonl").read_text().splitlines()]
    assert len({line["uuid"] for line in lines}) == len(lines) == 10
    rear = lines[1]
    assert (rear["camera"], rear["width"], rear["t2w_windows"][0]["caption"]) == (REAR, 64, "A bus")
    assert (tmp_path / "sft" / rear["vision_path"]).read_bytes() == clips[0][REAR]

    with pytest.raises(ReelqError, match="needs actions, and views have none"):
        client.batches.export("b", tmp_path / "episodes", format="lerobot")


@on_sqlite
def test_a_drives_cameras_are_split_dropped_and_brought_back_together(
    drives, bench, client, tmp_path
):
    [first, _] = map(json.loads, drives.read_text().splitlines())
    twins = [
        first | {"id": n, "prompt": f"Look {n}", "views": first["views"][::-1]} for n in (1, 2)
    ]
    drives.write_text("".join(json.dumps(row) + "\n" for row in twins))
    with Manifest(drives, num_outputs=1) as manifest:
        client.batches.submit("b", manifest)
    finish(bench.queue, bench.replica), finish(bench.queue, bench.replica, frozen=[REAR])
    out = tmp_path / "out"
    for share in 0.2, 0.4, 0.6, 0.8:
        client.batches.export("b", out, split={"val": share})
        of_scene = [file for file in media_in(out) if "-b" not in file.name]
        assert (
            len(of_scene) == 9 and len({file.relative_to(out).parts[0] for file in of_scene}) == 1
        )
    assert left_out(out) == {"2": "frozen"}

    before = {file: file.read_bytes() for file in media_in(out)}
    bench.review("reject", "a"), bench.do("close"), bench.expire()
    client.batches.export("b", out)
    assert len(media_in(out)) == len(before) - 6
    bench.review("accept", "a")
    client.batches.export("b", out)
    assert {file: file.read_bytes() for file in media_in(out)} == before
