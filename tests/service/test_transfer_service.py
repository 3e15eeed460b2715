"""Controls through the service: as the client, commands, manifests and vLLM-Omni give them."""

import io
import json
import re
from pathlib import Path

import numpy as np
import pytest

from reelq.client import Client
from reelq.jobs.storage import uploads
from reelq.media.controls import derive
from reelq.spec.errors import InvalidRequest
from reelq.spec.recipe import Recipe
from reelq.spec.upload import Source
from support.actions import pixels
from support.api import http_to
from support.commands import runner
from support.engines import load_engine
from support.samples import frames_of
from support.transfer import BASE, lossless, run_chunks

SCENE, DEPTH = pixels(20, 48, 32), pixels(20, 48, 32, seed=1)[..., [0, 0, 0]]
QUICK = BASE | dict(num_inference_steps=1)
on_sqlite = pytest.mark.parametrize("database", ["sqlite"])


@pytest.mark.parametrize("deployment", ["embedded"])
def test_generate_derives_one_control_reads_another_and_keeps_the_derived(
    live, monkeypatch, capsys, tmp_path
):
    reelq = runner(live.url, monkeypatch, capsys, tmp_path)
    Path("scene.mp4").write_bytes(lossless(SCENE, fps=10))
    Path("depth.mp4").write_bytes(lossless(DEPTH, fps=10))
    flags = "--size 48x32 --num-inference-steps 1 --num-video-frames-per-chunk 9 --lossless --json"
    command = "generate", "Snow", "--control", "edge,preset=high", *flags.split()
    assert "to derive it from" in reelq(*command, status=1).out
    more = "--input", "scene.mp4", "--control", "depth=depth.mp4,weight=3", "-o", "snow.mp4"
    job = json.loads(reelq(*command, *more).out)
    assert (job["progress"]["steps"], job["output"]["fps"]) == (3, 10)
    assert job["artifacts"].keys() == {"video", "control_edge"}

    edges = np.stack([derive("edge", "high", frame) for frame in SCENE])
    np.testing.assert_array_equal(frames_of(Path("snow.control_edge.mp4").read_bytes()), edges)
    recipe = Recipe(**job["provenance"]["request"])
    videos = {"control_edge": edges, "control_depth": DEPTH}
    expected = run_chunks(load_engine("random:tiny"), recipe, videos).frames
    assert [control.weight for control in recipe.controls] == [0.25, 0.75]
    assert np.abs(frames_of(Path("snow.mp4").read_bytes()).astype(int) - expected).max() <= 1


@pytest.mark.slow
def test_a_derived_control_given_back_makes_the_same_clip(live, tmp_path):
    (tmp_path / "scene.mp4").write_bytes(lossless(SCENE))
    with Client(live.url) as client:
        scene = client.upload(tmp_path / "scene.mp4")
        derived = client.wait(client.submit(**QUICK, input=scene, controls={"blur": {}}))
        blur = client.upload(client.download(derived, tmp_path / "blur.mp4", "control_blur"))
        given = client.wait(client.submit(**QUICK, controls={"blur": {"input": blur}}))
        with pytest.raises(InvalidRequest, match="has no control_blur, only video"):
            client.download(given, tmp_path / "none.mp4", "control_blur")
    assert (given.output.sha256, given.warnings) == (derived.output.sha256, [])


@pytest.mark.parametrize("deployment", ["embedded"])
def test_controls_of_different_rates_are_paired_by_time(live):
    def control(frames, fps):
        return {
            "input": live.http.post("/uploads", files={"file": lossless(frames, fps)}).json()["id"]
        }

    def clip(seg):
        controls = {"depth": control(DEPTH[:6], 10), "seg": seg}
        job = live.succeeded(live.submit(QUICK, controls=controls))
        return job["output"]["sha256"], job["warnings"]

    assert clip(control(SCENE[:18], 30)) == clip(control(SCENE[:18:3], 10))
    assert clip(control(SCENE[:3], 5)) == clip(control(SCENE[:3].repeat(2, axis=0), 10))


def add(queue, content, tenant="default"):
    content = uploads.Content.of(tenant, io.BytesIO(content))
    return uploads.add(queue.db, queue.store, content, "video", Source(48, 32, 20, 24)).id


def test_a_job_keeps_its_controls_from_expiring_and_takes_only_its_tenants(queue):
    controls = {hint: {"input": add(queue, hint.encode())} for hint in ("edge", "wsm")}
    job = queue.submit(controls=controls)
    assert uploads.expire(queue.db, -1) == 0
    with pytest.raises(InvalidRequest, match="there is no upload"):
        queue.submit(tenant="other", controls=controls)
    queue.service.delete(job.id, None)
    assert uploads.expire(queue.db, -1) == 2


@on_sqlite
def test_a_manifest_takes_controls_in_each_form(queue, cli):
    queue.join()
    Path("scene.mp4").write_bytes(lossless(SCENE))
    Path("depth.mp4").write_bytes(lossless(DEPTH[:7]))
    Path("broken.mp4").write_bytes(b"not a video")
    nvidia = {"model_mode": "video2video", "share_vision_temporal_positions": True}
    rows = [
        nvidia | {"name": "given", "depth": {"control_path": "depth.mp4"}, "control_guidance": 2},
        {"name": "derived", "vision_path": "scene.mp4", "edge": {"preset_edge_threshold": "low"}},
        {
            "name": "column",
            "control_seg": "scene.mp4",
            "num_frames": 5,
            "controls": {"depth": {"input": "depth.mp4"}},
        },
        {"name": "bad", "seg": {"control_path": "broken.mp4"}},
    ]
    Path("rows.jsonl").write_text("\n".join(json.dumps({"prompt": "Snow"} | row) for row in rows))
    assert "broken.mp4" in cli("submit", "rows.jsonl", "--name", "b", status=1).err
    cli("submit", "rows.jsonl", "--name", "b", "--skip-invalid")
    found = {row["id"]: row for row in json.loads(cli("batch", "rows", "b", "--json").out)}
    given, derived, column = (row["job"]["request"] for row in found.values())
    depth, scene = given["controls"]["depth"]["input"], derived["input"]
    assert given["control_guidance"] == 2
    assert derived["controls"] == {"edge": {"preset": "low"}}
    assert column["controls"] == {"seg": {"input": scene}, "depth": {"input": depth}}
    assert found["column"]["sources"] == {"control_depth": "depth.mp4", "control_seg": "scene.mp4"}
    assert uploads.expire(queue.db, -1) == 0

    again = "submit", "rows.jsonl", "--name", "b", "--skip-invalid"
    for dry_run in ([], ["--dry-run"]):
        assert "0 changed, 3 unchanged" in cli(*again, *dry_run).out


@on_sqlite
def test_a_batch_remembers_a_control_that_a_flag_gave(queue, cli):
    queue.join()
    Path("depth.mp4").write_bytes(lossless(DEPTH))
    Path("looks.txt").write_text("Snow\n")
    cli("submit", "looks.txt", "--name", "b", "--control", "depth=depth.mp4")
    Path("depth.mp4").unlink()
    Path("looks.txt").write_text("Snow\nFog\n")
    assert "--control depth=video_" in cli("submit", "looks.txt", "--name", "b").out
    ((uploads_named, jobs),) = queue.sql("SELECT count(DISTINCT control_depth), count(*) FROM jobs")
    assert (uploads_named, jobs) == (1, 2)


@on_sqlite
def test_vllm_omnis_fields_name_controls_by_path_or_as_a_file(new_queue, tmp_path):
    (media := tmp_path / "media").mkdir()
    large = [
        lossless(pixels(9, 256, 192, seed) ^ pixels(9, 257, 193, seed)[:, 1:, 1:])
        for seed in (1, 2)
    ]
    assert min(map(len, large)) > 64 << 10
    for folder in (media, tmp_path):
        (folder / "depth.mp4").write_bytes(lossless(DEPTH))
    queue = new_queue(allowed_local_media_path=media)
    queue.join()
    http = http_to(queue.service)

    def send(files=None, form=(), **extra):
        data = {"prompt": "Snow", "extra_params": json.dumps(extra), **dict(form)}
        return http.post("/v1/videos", data=data, files=files).json()

    depth = {"control_path": str(media / "depth.mp4"), "control_weight": 2}
    files = dict(zip(("input_reference", "control_reference"), large, strict=True))
    options = dict(
        resolution="256", max_frames=5, control_guidance_interval="0,900", show_input=False
    )
    made = send(files, {"control_type": "seg"}, depth=depth, blur=True, edge=False, **options)
    job = queue.get(made["id"])
    request = job.request
    assert (made["size"], request["num_frames"], job.warnings) == ("320x256", 5, [])
    assert {hint: sorted(each) for hint, each in request["controls"].items()} == {
        "blur": [],
        "depth": ["input", "weight"],
        "seg": ["input"],
    }
    assert request["control_guidance_interval"] == [0, 900]

    for refused, cause in [
        (send(depth=str(tmp_path / "depth.mp4")), "depth: .* is not a file inside"),
        (send({"control_reference": large[0]}), "control_type"),
        (send(depth={"path": "depth.mp4"}), "an object of control_path"),
        (send(depth=depth, share_vision_temporal_positions=False), "the clip's own times"),
    ]:
        assert re.search(cause, refused["error"]["message"])
