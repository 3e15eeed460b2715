"""A LeRobot dataset is restyled whole, with the test in the place of the model."""

import hashlib
import io
import itertools
import json
import shutil
from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from reelq.client import Manifest, ReelqError
from reelq.client.episodes import videos
from reelq.client.episodes.description import VideoFormat
from reelq.client.export.formats.lerobot.statistics import Numbers
from reelq.client.session import Session
from reelq.jobs.queue import transitions
from reelq.jobs.queue.recipes import recipe_of
from support.batches import Bench
from support.queues import OUTPUT, result_at
from support.readers import left_out
from support.samples import counting, frames_of, image, video

FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
FIRST = FILE.format(chunk_index=0, file_index=0)
TOP, WRIST, DEPTH = (f"observation.images.{name}" for name in ("top", "wrist", "depth"))
LENGTHS, TASKS = [10, 7, 5], ["Wipe the {look}", "Öffne"]
LOOKS = {"fog": 120, "snow": 160}
"""The brightness of the first frame of a clip with each look."""
on_sqlite = pytest.mark.parametrize("database", ["sqlite"])


@pytest.fixture
def dataset(tmp_path):
    """Three episodes, of which the last starts between two keyframes. `wrist` is images."""
    root, total = tmp_path / "recorded", sum(LENGTHS)
    kinds = {TOP: "video", WRIST: "image", DEPTH: "video"}
    features = {name: {"dtype": kind, "shape": [48, 64, 3]} for name, kind in kinds.items()}
    features |= {name: {"dtype": "float32", "shape": [2]} for name in ("action", "state")}
    info = dict(codebase_version="v3.0", fps=10, robot_type="arm", features=features)
    info |= dict(data_path=f"data/{FILE}.parquet", video_path=f"videos/{{video_key}}/{FILE}.mp4")
    episodes = {"episode_index": [0, 1, 2], "length": LENGTHS}
    for part in "data", f"videos/{TOP}", f"videos/{DEPTH}":
        episodes |= {f"{part}/chunk_index": 0, f"{part}/file_index": 0}
    for camera in TOP, DEPTH:
        episodes[f"videos/{camera}/from_timestamp"] = [0, 1, 1.7]
    for figure in "min", "max", "mean", "std":
        episodes[f"stats/{DEPTH}/{figure}"] = [[1.0], [2.0], [3.0]]
    episodes[f"stats/{DEPTH}/count"] = [[length] for length in LENGTHS]
    numbers = np.random.default_rng(0).random((2, total, 2), np.float32)
    steps = {
        WRIST: [{"bytes": image(frame), "path": "a.png"} for frame in counting(total)],
        "action": list(numbers[0]),
        "state": list(numbers[1]),
        "episode_index": np.repeat([0, 1, 2], LENGTHS),
        "frame_index": np.concatenate([np.arange(length) for length in LENGTHS]),
        "index": range(total),
        "task_index": [1] * 12 + [0] * 10,
    }
    for name, content in {
        "meta/info.json": json.dumps(info).encode(),
        "meta/tasks.parquet": pd.DataFrame({"task_index": [0, 1]}, TASKS).to_parquet(),
        f"meta/episodes/{FIRST}.parquet": pd.DataFrame(episodes).to_parquet(),
        f"data/{FIRST}.parquet": pd.DataFrame(steps).to_parquet(),
        f"videos/{TOP}/{FIRST}.mp4": video(counting(total), rate=10),
        f"videos/{DEPTH}/{FIRST}.mp4": video(counting(total), rate=10),
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


class Restyler(Bench):
    """Ends each job with a clip whose frames count up from the brightness of its look."""

    def restyle(self, count):
        for _ in range(count):
            claim = self.queue.claim(self.replica)
            recipe = recipe_of(self.queue.db, self.queue.service.texts, claim)
            start = LOOKS[json.loads(claim.job.request)["prompt"].rpartition(" ")[2]]
            clip = video([frame + start for frame in counting(recipe.num_frames)], rate=10)
            self.queue.store.put(key := f"{claim.ticket.prefix}mp4", io.BytesIO(clip), "video/mp4")
            output = OUTPUT | dict(height=48, num_frames=recipe.num_frames, fps=10, bytes=len(clip))
            output["sha256"] = hashlib.sha256(clip).hexdigest()
            transitions.complete(self.queue.db, claim.ticket, result_at(key, output), 1.0)


@pytest.fixture
def bench(queue):
    return Restyler(queue)


@pytest.fixture
def submit(bench, client, dataset):
    def submit(prune=False, **flags):
        usual = dict(controls={"edge": {}}, camera="all", prompt="{task}, {look}", size="64x48")
        with Manifest(dataset, **usual | {"vary": {"look": ["fog"]}} | flags) as manifest:
            return client.batches.submit("b", manifest, prune=prune)

    return submit


@pytest.fixture
def export(client, tmp_path):
    return lambda **flags: client.batches.export("b", tmp_path / "out", format="lerobot", **flags)


def brightness_in(root):
    """The brightness of each frame, by camera, for each episode by the id of its group."""
    info, steps = json.loads((root / "meta/info.json").read_text()), pd.read_parquet(root / "data")
    assert [*steps["index"]] == [*range(info["total_frames"])]
    found = {}
    for _, episode in pd.read_parquet(root / "meta/episodes").iterrows():
        own = steps[episode["dataset_from_index"] : episode["dataset_to_index"]]
        assert {*own["episode_index"]} == {episode["episode_index"]}
        cameras = {WRIST: np.stack([Image.open(io.BytesIO(cell["bytes"])) for cell in own[WRIST]])}
        for camera in TOP, DEPTH:
            place = {
                key: episode[f"videos/{camera}/{key}"] for key in ("chunk_index", "file_index")
            }
            path = root / info["video_path"].format(video_key=camera, **place)
            cameras[camera] = frames_of(path.read_bytes())
        found[episode["row_id"]] = {name: clip.mean((1, 2, 3)) for name, clip in cameras.items()}
    return found


def counts_up(levels, start, length):
    return len(levels) == length and np.allclose(levels, start + 4 * np.arange(length), atol=1.9)


def test_each_camera_is_cut_frame_for_frame_and_its_task_stays_text(dataset):
    flags = dict(controls={"edge": {}}, prompt="{task} in {look}", vary={"look": ["fog", "snow"]})
    with Manifest(dataset, camera=["wrist", TOP], **flags) as manifest:
        requests = list(manifest.requests())
        cuts = [frames_of(Path(request["input"]).read_bytes()) for request in requests[::4]]
        assert not manifest.warnings
    recorded = frames_of((dataset / f"videos/{TOP}/{FIRST}.mp4").read_bytes())
    np.testing.assert_array_equal(cuts[0], recorded[:10])
    assert counts_up(cuts[1].mean((1, 2, 3)), 40, 7) and counts_up(cuts[2].mean((1, 2, 3)), 68, 5)
    assert requests[5]["prompt"] == "Öffne, then Wipe the {look} in snow"
    seeds = [request["seed"] for request in requests]
    assert seeds[:2] == seeds[2:4] and len(set(seeds)) == 6
    assert all(request["match_input"] and "action" not in request for request in requests)
    with Manifest(dataset, camera="all", sample=2, **flags) as pilot:
        assert [request["metadata"]["camera"] for request in pilot.requests()].count("wrist") == 2
        assert len(pilot) == 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (dict(controls={"edge": {}}), "--camera all"),
        (dict(controls={"edge": {}}, camera="depth"), "is depth, which has no look"),
        (dict(camera="all", domain_name="umi"), "a rollout starts from one camera"),
    ],
)
def test_unclear_cameras_are_refused(dataset, flags, message):
    with pytest.raises(ReelqError, match=message), Manifest(dataset, **flags) as manifest:
        manifest.check()


@on_sqlite
def test_the_export_has_all_but_the_look_of_its_source(bench, submit, export, dataset, tmp_path):
    submit(vary={"look": list(LOOKS)})
    bench.restyle(12)
    info = json.loads((dataset / "meta/info.json").read_text())
    recorded = pd.read_parquet(dataset / "data")
    shutil.rmtree(dataset)
    assert export().clips == 12

    out = tmp_path / "out"
    written = json.loads((out / "meta/info.json").read_text())
    assert all(written[key] == info[key] for key in ("features", "fps", "robot_type"))
    steps, tasks = pd.read_parquet(out / "data"), pd.read_parquet(out / "meta/tasks.parquet")
    found = brightness_in(out)
    for place, (number, look) in enumerate(itertools.product(range(3), LOOKS)):
        new, old = steps[steps.episode_index == place], recorded[recorded.episode_index == number]
        for name in "action", "state", "frame_index":
            np.testing.assert_array_equal(np.stack(new[name]), np.stack(old[name]))
        assert [*tasks.index[new.task_index]] == [TASKS[index] for index in old.task_index]
        cameras, length = found[f"episode-{number:06d}/look={look}"], LENGTHS[number]
        assert all(counts_up(cameras[name], LOOKS[look], length) for name in (TOP, WRIST))
        assert counts_up(cameras[DEPTH], 4 * sum(LENGTHS[:number]), length)
    statistics = json.loads((out / "meta/stats.json").read_text())
    np.testing.assert_allclose(statistics["state"]["std"], np.stack(steps.state).std(0), rtol=1e-5)
    assert statistics[DEPTH]["mean"] == pytest.approx([np.average([1, 2, 3], weights=LENGTHS)])


@on_sqlite
def test_submitting_again_sends_nothing_and_cameras_may_change(
    bench, submit, export, tmp_path, monkeypatch
):
    submit()
    bench.restyle(6)
    export()
    with monkeypatch.context() as patch:
        routes, ask = [], Session.ask
        patch.setattr(
            Session, "ask", lambda *call, **more: routes.append(call[3]) or ask(*call, **more)
        )
        done = submit()
    assert (done.unchanged, done.updated) == (6, 0)
    assert "/batches" in routes and not {"/uploads", "/attachments"} & set(routes)

    done = submit(camera="wrist", prune=True)
    assert (done.unchanged, done.pruned, export().clips) == (3, 3, 3)
    cameras = brightness_in(tmp_path / "out")["episode-000001/look=fog"]
    assert counts_up(cameras[TOP], 40, 7) and counts_up(cameras[WRIST], LOOKS["fog"], 7)
    assert len(list((tmp_path / "out").glob("videos/*/*/*.mp4"))) == 6


@on_sqlite
def test_an_episode_waits_for_all_cameras_and_never_mixes_looks(bench, submit, export, tmp_path):
    out = tmp_path / "out"
    submit()
    bench.restyle(3)
    bench.run("out_of_memory")
    bench.restyle(1)
    assert export().left_out == {"out_of_memory": 1, "camera_missing": 2}
    assert left_out(out)["episode-000002/camera=top/look=fog"] == "camera_missing"
    assert [*brightness_in(out)] == ["episode-000000/look=fog"]

    submit(prompt="{look} and then snow")
    for look in "fog", "snow":
        bench.restyle(1)
        export()
        [cameras] = brightness_in(out).values()
        assert all(counts_up(cameras[name], LOOKS[look], 10) for name in (TOP, WRIST))


@on_sqlite
def test_cameras_are_picked_split_and_dropped_together(bench, submit, export, tmp_path):
    out = tmp_path / "out"
    submit(num_outputs=2, vary={"look": list(LOOKS)})
    bench.restyle(24)
    # The first output has the best clip of all, but the second has the better worst camera.
    scores = {("top", 0): 1, ("wrist", 0): 0.1, ("top", 1): 0.4, ("wrist", 1): 0.5}
    bench.score(*(scores[row.job.metadata["camera"], row.output_index] for row in bench.rows()))
    export(best=1)
    records = [json.loads(line) for line in (out / "meta/clips.jsonl").read_text().splitlines()]
    assert [record["output_index"] for record in records] == [1] * 12

    with pytest.raises(ReelqError, match="would go to different splits"):
        export(split={"val": 0.5}, split_by="camera")
    export(split={"val": 0.5})
    train, val = ({name[:14] for name in brightness_in(out / side)} for side in ("train", "val"))
    assert train and val and not train & val and len(train | val) == 3
    assert not (out / "data").exists() and not (out / "videos").exists()

    bench.review("reject", "episode-000001/camera=top/look=snow")
    assert export(reset_flags=True).clips == 20
    assert "episode-000001/look=snow" not in brightness_in(out)


@pytest.mark.parametrize("codec", ["av1", "h264", "hevc", "vp9"])
def test_a_cut_keeps_the_codec_and_the_colours_and_repeats_its_bytes(codec, tmp_path):
    colours = [np.full((64, 64, 3), (200, 10 * n, 40), np.uint8) for n in range(9)]
    format = VideoFormat(
        codec=codec, timescale=16384, has_b_frames=True, tags={"colorspace": 1, "color_range": 1}
    )
    videos.encode(map(av.VideoFrame.from_ndarray, colours), tmp_path / "all.mp4", 16, format)
    for first in 2, 3:  # Only the first of these is a keyframe.
        for name in "cut.mp4", "again.mp4":
            with (tmp_path / "all.mp4").open("rb") as file, videos.reading(file) as whole:
                videos.cut(whole, videos.Span(first / 16, 5, 16), tmp_path / name)
        cut = (tmp_path / "cut.mp4").read_bytes()
        assert cut == (tmp_path / "again.mp4").read_bytes()
        np.testing.assert_allclose(frames_of(cut), colours[first : first + 5], atol=4)
        with videos.reading(io.BytesIO(cut)) as written:
            assert videos.format_of(written).codec == codec
            assert written.duration == 5 / 16 * av.time_base


def test_statistics_of_many_steps_stay_close():
    values, numbers = np.random.default_rng(1).normal(3, 2, (90_000, 2)), Numbers()
    for piece in np.split(np.sort(values, axis=0), 90):
        numbers.add(piece)
    figures = numbers.figures()
    np.testing.assert_allclose([figures["mean"], figures["std"]], [values.mean(0), values.std(0)])
    assert abs((values < figures["q90"]).mean() - 0.9) < 0.01
