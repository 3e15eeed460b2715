"""LeRobot v3 datasets, in and out.

LeRobot itself needs Python 3.12 and an older PyAV, so these tests write and read the files in the
ways that it does.
"""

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

from reelq.client import Client, Manifest, ReelqError
from reelq.jobs.queue import transitions
from reelq.jobs.queue.recipes import recipe_of
from reelq.jobs.storage import uploads
from reelq.spec.actions import Actions
from reelq.spec.upload import Source
from support.actions import request_for, rows
from support.batches import LFS_POINTER, Bench, serving
from support.queues import OUTPUT, PROVENANCE
from support.samples import counting, frames_of, image, video

FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}"
FIRST = FILE.format(chunk_index=0, file_index=0)
ACTIONS = np.float32(rows(17)) / 50
on_sqlite = pytest.mark.parametrize("database", ["sqlite"])


@pytest.fixture
def dataset(tmp_path):
    """Two episodes in one file. The camera `top` is a video, and `wrist` is images in the table."""
    features = {"top": "video", "wrist": "image"}
    features = {f"observation.images.{name}": {"dtype": kind} for name, kind in features.items()}
    info = dict(
        codebase_version="v3.0", fps=10, features=features | {"action": {"dtype": "float32"}}
    )
    info |= dict(data_path=f"data/{FILE}.parquet", video_path=f"videos/{{video_key}}/{FILE}.mp4")
    top, frames = "videos/observation.images.top", counting(17)
    places = {f"{part}/{index}_index": 0 for part in ("data", top) for index in ("chunk", "file")}
    episodes = {"episode_index": [0, 1], "length": [13, 4], f"{top}/from_timestamp": [0, 1.3]}
    steps = {
        "episode_index": [0] * 13 + [1] * 4,
        "frame_index": [*range(13), *range(4)],
        "task_index": [1] * 13 + [0] * 4,
        "action": list(ACTIONS),
        "observation.images.wrist": [{"bytes": image(255 - frame)} for frame in frames],
    }
    stats = {"action": {"q01": [-0.02] * 10, "q99": [0.02] * 10}}
    for name, content in {
        "meta/info.json": json.dumps(info).encode(),
        "meta/stats.json": json.dumps(stats).encode(),
        "meta/tasks.parquet": pd.DataFrame({"task_index": [0, 1]}, ["Öffne", "Wipe"]).to_parquet(),
        f"meta/episodes/{FIRST}.parquet": pd.DataFrame(episodes | places).to_parquet(),
        f"data/{FIRST}.parquet": pd.DataFrame(steps).to_parquet(),
        f"{top}/{FIRST}.mp4": video(frames, rate=10),
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    return tmp_path


def brightness(request):
    return np.asarray(Image.open(request["input"])).mean()


def test_an_episode_is_a_row(dataset):
    with Manifest(dataset, domain_name="umi") as manifest:
        first, second = manifest.requests()
        assert brightness(second) == pytest.approx(4 * 13, abs=1.5)
        assert "--camera chooses observation.images.wrist" in manifest.warnings[0]
    assert not Path(second["input"]).exists()
    assert (first["prompt"], second["prompt"], second["fps"]) == ("Wipe", "Öffne", 10)
    assert (first["action"], second["action"]) == (ACTIONS[:13].tolist(), ACTIONS[13:].tolist())
    assert first["action_mode"] == "forward_dynamics" and "action_stats" not in first
    with Manifest(dataset, domain_name="umi", action_stats="dataset") as manifest:
        assert next(manifest.requests())["action_stats"]["q99"] == [0.02] * 10


def change(dataset, steps=lambda table: table, features=lambda found: found):
    path, info = dataset / f"data/{FIRST}.parquet", dataset / "meta/info.json"
    steps(pd.read_parquet(path)).to_parquet(path)
    described = json.loads(info.read_text())
    info.write_text(json.dumps(described | {"features": features(described["features"])}))


def requests_of(dataset, **flags):
    with Manifest(dataset, **{"domain_name": "umi"} | flags) as manifest:
        manifest.check()
        return list(manifest.requests()), manifest.warnings


def test_actions_may_have_another_name_or_be_missing(dataset):
    def renamed(features):
        return {name.replace("action", "actions"): kind for name, kind in features.items()}

    change(dataset, lambda table: table.rename(columns={"action": "actions"}), renamed)
    assert requests_of(dataset)[0][1]["action"] == ACTIONS[13:].tolist()
    change(dataset, features=lambda found: {name: found[name] for name in found if "." in name})
    assert len(requests_of(dataset, action_mode="policy")[0]) == 2
    with pytest.raises(ReelqError, match="action"):
        requests_of(dataset)


def test_every_task_of_an_episode_is_in_its_prompt_whatever_their_column_is_named(dataset):
    tasks = pd.DataFrame({"task_index": [0, 1], "instruction": ["Open it", "Go to the drawer."]})
    tasks.to_parquet(dataset / "meta/tasks.parquet")
    change(dataset, lambda table: table.assign(task_index=[1] * 2 + [0] * 15))
    prompts = [request["prompt"] for request in requests_of(dataset)[0]]
    assert prompts == ["Go to the drawer, then Open it", "Open it"]


def test_a_column_that_seldom_moves_takes_its_range_from_min_and_max(dataset):
    stats = {"q01": [0] * 10, "q99": [0] * 10, "min": [-0.02] * 10, "max": [0.03] * 10}
    (dataset / "meta/stats.json").write_text(json.dumps({"action": stats}))
    first, _ = requests_of(dataset, action_stats="dataset")[0]
    assert first["action_stats"] == {"q01": stats["min"], "q99": stats["max"]}


def test_a_depth_stream_is_not_taken_for_the_camera(dataset):
    depth = {"observation.images.range": {"dtype": "video", "info": {"video.is_depth_map": True}}}
    change(dataset, features=lambda found: depth | found)
    assert requests_of(dataset)[1][0].startswith("clips start from observation.images.top")


def test_a_few_chunks_may_come_from_an_episode_that_is_too_long(dataset):
    def lengthen(table):
        return pd.concat([table.iloc[[0] * 4500].assign(frame_index=range(4500)), table.iloc[13:]])

    change(dataset, lengthen)
    episodes = dataset / f"meta/episodes/{FIRST}.parquet"
    pd.read_parquet(episodes).assign(length=[4500, 4]).to_parquet(episodes)
    with Manifest(dataset, domain_name="umi", num_chunks=2) as manifest:
        assert next(manifest.requests())["action"][:32] == [ACTIONS[0].tolist()] * 32


def test_flags_win_over_what_the_dataset_suggests(dataset):
    with Manifest(dataset, camera="wrist", domain_name="av", action_mode="policy", fps=5) as rows:
        _, second = rows.requests()
        assert brightness(second) == 255 - 4 * 13
    assert second["fps"] == 5 and not second.keys() & {"action", "action_stats"}


def test_a_damaged_dataset_is_refused_with_the_cause(dataset, monkeypatch):
    (dataset / f"videos/observation.images.top/{FIRST}.mp4").write_text("damaged")
    with Manifest(dataset, domain_name="umi") as manifest:
        assert (
            "episode 1: cannot be read: file-000.mp4 does not decode" in [*manifest.problems()][1]
        )
    with pytest.raises(ReelqError, match=r"no camera side, only observation\.images\.top"):
        requests_of(dataset, camera="side")
    (dataset / f"data/{FIRST}.parquet").write_text(LFS_POINTER)
    with pytest.raises(ReelqError, match=r"file-000\.parquet: is only a Git LFS pointer"):
        requests_of(dataset)
    shutil.rmtree(dataset / "data"), shutil.rmtree(dataset / "videos")
    with pytest.raises(ReelqError, match="meta folder, but not its data"):
        requests_of(dataset)
    (dataset / "meta/info.json").write_text('{"codebase_version": "v2.1"}')
    with pytest.raises(ReelqError, match=r"convert it to v3\.0"):
        requests_of(dataset)


class Rollouts(Bench):
    """Ends each job with its own actions, and a clip whose frames count up."""

    def add_rollouts(self, *changes):
        content = uploads.Content.of("default", io.BytesIO(b"a picture"))
        start = uploads.add(self.queue.db, self.queue.store, content, "image", Source(64, 48)).id
        request = request_for("forward_dynamics", input=start, fps=10)
        self.add([request | {"id": n} | change for n, change in enumerate(changes)])

    def succeed(self, claim):
        recipe = recipe_of(self.queue.db, self.queue.service.texts, claim)
        given, stored = recipe.actions.given, {}
        actions = Actions(data=given, shape=np.shape(given), domain_name="umi", normalized=True)
        clip = video(counting(recipe.num_frames), rate=10)
        for name, content in ("video", clip), ("actions", actions.model_dump_json().encode()):
            self.queue.store.put(key := claim.ticket.prefix + name, io.BytesIO(content), "")
            digest = hashlib.sha256(content).hexdigest()
            stored[name] = dict(key=key, sha256=digest, bytes=len(content), content_type="")
        output = OUTPUT | recipe.model_dump(include={"width", "height", "num_frames", "fps"})
        output["sha256"] = stored["video"]["sha256"]
        result = transitions.Result(stored, output, {}, [], PROVENANCE)
        transitions.complete(self.queue.db, claim.ticket, result, 1.0)


def episodes_of(folder):
    """Each episode's task and actions, once its tables and its clip are found to be in step."""
    info = json.loads((folder / "meta/info.json").read_text())
    frames, tasks = (pd.read_parquet(folder / name) for name in ("data", "meta/tasks.parquet"))
    assert [*frames] == [
        name for name, feature in info["features"].items() if feature["dtype"] != "video"
    ]
    assert [*frames["index"]] == [*range(info["total_frames"])]
    found = []
    for number, episode in pd.read_parquet(folder / "meta/episodes").iterrows():
        own = frames[episode["dataset_from_index"] : episode["dataset_to_index"]]
        assert {*own["episode_index"]} == {episode["episode_index"]} == {number}
        camera = "observation.images.camera"
        indexes = {
            name: episode[f"videos/{camera}/{name}"] for name in ("chunk_index", "file_index")
        }
        path = folder / info["video_path"].format(video_key=camera, **indexes)
        clip = frames_of(path.read_bytes())
        with av.open(path) as file:
            keyframes = [frame.key_frame for frame in file.decode(video=0)]
        assert all(first or second for first, second in itertools.pairwise(keyframes))
        actions, pixels = np.stack(own["action"]), np.stack(clip) / 255
        np.testing.assert_allclose(episode["stats/action/mean"], actions.mean(0), atol=1e-6)
        np.testing.assert_allclose(episode["stats/action/max"], actions.max(0))
        assert episode["stats/index/min"] == episode["dataset_from_index"]
        assert episode[f"stats/{camera}/mean"][0][0][0] == pytest.approx(pixels.mean(), abs=0.01)
        assert len(clip) == len(own) + 1 == episode["length"] + 1
        np.testing.assert_allclose(own["timestamp"], np.arange(len(own)) / info["fps"], atol=1e-4)
        found.append((tasks.iloc[own["task_index"].iloc[0]].name, np.stack(own["action"]).tolist()))
    assert len(found) == info["total_episodes"]
    return found


@on_sqlite
def test_an_export_grows_resumes_and_reads_back(queue, tmp_path):
    bench, given = Rollouts(queue), [np.float32(rows(n, seed=n)).tolist() for n in (4, 7, 5)]
    tasks = [dict(prompt=f"Task {n % 2}", action=actions) for n, actions in enumerate(given)]
    bench.add_rollouts(*tasks, dict(fps=20))
    bench.add([{"id": "plain", "prompt": "No actions"}])
    late, *others = (queue.claim(bench.replica) for _ in range(4))
    for claim in others:
        bench.succeed(claim)
    bench.run("ok")
    expected = [(task["prompt"], task["action"]) for task in tasks]

    with serving(queue) as url, Client(url) as client:
        done = client.batches.export("b", tmp_path, format="lerobot")
        assert done.left_out == {"other_format": 1, "no_actions": 1}
        assert episodes_of(tmp_path) == expected[1:]

        bench.succeed(late)
        client.delete(others[0].job.id)
        next(tmp_path.glob("videos/*/*/file-002.mp4")).write_bytes(b"damaged")
        next(tmp_path.glob("clips/*/0000002-*.mp4")).unlink()
        done = client.batches.export("b", tmp_path, format="lerobot")
        assert (done.clips, done.downloaded, len(done.only_here)) == (3, 2, 1)
        assert episodes_of(tmp_path) == expected

        client.batches.export("b", tmp_path / "folder")
        record = json.loads((tmp_path / "folder/metadata.jsonl").read_text().splitlines()[0])
        assert json.loads(record["actions"])["data"] == given[0]

    with Manifest(tmp_path) as manifest:
        again = list(manifest.requests())
    assert [(request["prompt"], request["action"]) for request in again] == expected
    assert again[0]["domain_name"] == "umi" and "action_stats" not in again[0]
    stats = json.loads((tmp_path / "meta/stats.json").read_text())["action"]
    np.testing.assert_allclose(stats["q99"], np.percentile(np.vstack(given), 99, axis=0), atol=1e-6)
