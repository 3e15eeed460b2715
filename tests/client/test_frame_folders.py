"""A folder of numbered frames, or an array of them, stands wherever a video does."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from reelq.client import Client, Manifest, ReelqError
from support.samples import counting, image

pytestmark = pytest.mark.parametrize("database", ["sqlite"])
FIELDS = dict(fps=10, size="64x48")


@pytest.fixture
def frames(tmp_path):
    folder = tmp_path / "rgb"
    folder.mkdir()
    for number, frame in enumerate(counting(12)):
        (folder / f"frame{number}.png").write_bytes(image(frame))
    return folder


@pytest.fixture
def uploaded(monkeypatch):
    """The paths that clients upload from now on."""
    paths, upload = [], Client.upload
    monkeypatch.setattr(
        Client, "upload", lambda self, path: paths.append(path) or upload(self, path)
    )
    return paths


def test_a_folders_id_depends_only_on_its_frames(bench, client, frames, tmp_path):
    copy = shutil.copytree(frames, tmp_path / "copy")
    os.utime(copy / "frame3.png", (10**9, 10**9))
    (copy / "frame4.png").chmod(0o600)
    (copy / "notes.txt").write_text("Not a frame")
    first = client.upload(frames)
    assert first.startswith("video_") and client.upload(copy) == first
    job = client.submit("A", input=frames, keep_mask=copy, controls={"edge": {}}, **FIELDS)
    assert job.request["input"] == job.request["keep_mask"] == first


def test_a_folder_is_uploaded_once_for_all_rows_and_submissions(uploaded, queue, client, frames):
    queue.join()
    table = [{"id": n, "prompt": "A yard in {look}", "input": frames} for n in range(3)]
    for looks, added in (["fog"], 3), (["fog", "snow"], 3), (["fog", "snow"], 0):
        with Manifest(table, vary={"look": looks}, controls={"edge": {}}, **FIELDS) as manifest:
            assert client.batches.compare("new", manifest).added == added
            done = client.batches.submit("new", manifest)
        assert (done.added, done.changed, len(uploaded)) == (added, 0, 1)


def test_a_dry_run_names_the_line_with_a_gap(bench, reelq, frames, tmp_path):
    (frames / "frame7.png").unlink()
    (tmp_path / "rows.csv").write_text("prompt,input\nA yard,rgb\n")
    gap = "A frame is missing between frame6.png and frame8.png"
    assert f'line 2: input: "rgb": {gap}' in reelq("submit", "rows.csv", "--dry-run", status=1).err
    assert f"--input: rgb: {gap}" in reelq("generate", "A", "--input", "rgb", status=1).err


def test_the_estimate_knows_the_length_of_a_folder_and_of_an_array(bench, client, frames, tmp_path):
    def estimate(depth, **more):
        with Manifest([{"prompt": "A", "depth": depth}], **FIELDS | more) as manifest:
            forecast = client.batches.estimate(manifest)
            manifest.check()
        assert forecast.unknown_lengths == 0
        return forecast.bytes

    np.save(tmp_path / "short.npy", np.ones((12, 48, 64)))
    np.save(tmp_path / "long.npy", np.ones((120, 48, 64)))
    assert estimate(frames) == estimate(tmp_path / "short.npy") < estimate(tmp_path / "long.npy")
    with pytest.raises(ReelqError, match="set fps"):
        estimate(frames, fps=None)


def test_a_flag_gives_its_format_to_a_column_and_is_remembered(bench, reelq, frames, tmp_path):
    np.save(tmp_path / "depth.npy", np.ones((12, 48, 64)))
    (tmp_path / "mask.png").write_bytes(image())
    (tmp_path / "rows.csv").write_text("prompt,input,depth,keep_mask\nA,rgb,depth.npy,mask.png\n")
    submit = "submit", "rows.csv", "--name", "b", "--fps", 10, "--size", "64x48"
    assert "controls.depth.format" in reelq(*submit, status=1).err
    assert "range=0.5:20" in reelq(*submit, "--control", "depth,range=3", status=1).err
    reelq(*submit, "--control", "depth,format=metric,range=0.5:20")
    request = bench.rows()[0].job.request
    depth = request["controls"]["depth"]
    assert (depth["format"], depth["range"]) == ("metric", [0.5, 20])
    assert request["keep_mask"].startswith("image_")
    assert "--control depth,format=metric,range=0.5:20.0" in reelq(*submit).out


def test_folders_of_frames_are_rows_as_videos_are(bench, frames, tmp_path):
    runs = tmp_path / "runs"
    for name in "a", "b":
        shutil.copytree(frames, runs / name)
    (runs / "b.txt").write_text("A yard")
    for source, expected in (runs, [("A", "a"), ("A yard", "b")]), (frames, [("A", "rgb")]):
        with Manifest(source, prompt="A", controls={"edge": {}}, **FIELDS) as manifest:
            found = [(row["prompt"], Path(row["input"]).name) for row in manifest.requests()]
        assert found == expected
