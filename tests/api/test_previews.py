"""A preview shows an input as the model got it, in a form that a browser plays."""

import io

import av
import numpy as np
import pytest
from PIL import Image

from reelq.api import previews
from reelq.jobs.auth import keys
from reelq.jobs.storage import garbage, uploads
from support import samples
from support.actions import request_for
from support.api import bearer, refusal
from support.batches import Bench
from support.transfer import lossless

SIZE = dict(size="32x32", num_frames=9, fps=10)
# Cropping to a square leaves only the middle of these, which gets brighter from frame to frame.
WIDE = [np.pad(frame * 6, ((0, 0), (16, 16), (0, 0))) for frame in samples.counting(9, 32, 32)]


@pytest.fixture
def database():
    return "sqlite"


@pytest.fixture
def made(queue, served):
    """`made(files, **request)` ends a row's job with these more artifacts, and returns its id."""
    bench = Bench(queue)

    def make(files=(), **request):
        bench.add([{"id": len(bench.rows()), "prompt": "A street"} | request])
        claim = queue.claim(bench.replica)
        bench.end(claim, **dict(files))
        return claim.job.id

    return make


def upload(http, content):
    return http.post("/uploads", files={"file": content}).json()["id"]


def preview(http, job_id, name):
    """Return the preview's frames, after checking that every browser could show them."""
    answer = http.get(f"/jobs/{job_id}/previews/{name}")
    assert answer.status_code == 200, answer.text
    content = http.get(answer.json()["url"]).content
    if answer.json()["is_image"]:
        return np.asarray(Image.open(io.BytesIO(content), formats=["PNG"]))[None].astype(int)
    with av.open(io.BytesIO(content)) as container:
        video = container.streams.video[0]
        assert (video.codec_context.name, video.format.name) == ("h264", "yuv420p")
    return samples.frames_of(content).astype(int)


@pytest.mark.parametrize(
    "content",
    [
        lambda: samples.lossless(WIDE),
        lambda: lossless(np.stack(WIDE), fps=10),
        lambda: samples.numbered(map(samples.image, WIDE)),
    ],
    ids=["FFV1", "RGB H.264", "numbered frames"],
)
def test_a_control_is_cropped_like_the_clip_and_keeps_its_frames(served, made, content):
    job_id = made(**SIZE, controls={"wsm": {"input": upload(served, content())}})
    frames = preview(served, job_id, "control_wsm")
    assert frames.shape == (9, 32, 32, 3)
    assert abs(frames - np.stack(WIDE)[:, :, 16:48]).max() <= 4


def test_distances_show_as_the_depth_that_the_model_got(served, made):
    metres = np.tile(np.repeat([2.0, 50.0], 16).astype(np.float32), (9, 32, 1))
    depth = {"input": upload(served, samples.npy(metres)), "format": "metric"}
    frames = preview(served, made(**SIZE, controls={"depth": depth}), "control_depth")
    assert frames[:, :, :12].min() > 245 and frames[:, :, 20:].max() < 10


def test_a_transfer_shows_its_whole_scene_and_its_derived_control(served, made):
    edges = np.stack([samples.quarters(32, 32)] * 9)
    scene = upload(served, samples.lossless(WIDE))
    job_id = made({"control_edge": lossless(edges)}, **SIZE, input=scene, controls={"edge": {}})
    assert abs(preview(served, job_id, "input") - np.stack(WIDE)[:, :, 16:48]).max() <= 4
    last = preview(served, job_id, "control_edge")[8]
    assert abs(samples.corners(last) - samples.QUARTERS).max() <= 6


def test_an_image_shows_as_an_image_also_for_a_job_with_actions(served, made):
    start = upload(served, samples.image(format="TIFF"))
    (frame,) = preview(served, made(**SIZE, input=start), "input")
    assert abs(samples.corners(frame) - samples.QUARTERS).max() <= 2
    (frame,) = preview(served, made(**request_for("policy", input=start)), "input")
    assert abs(samples.corners(frame) - samples.QUARTERS).max() <= 2


def test_a_preview_is_made_once_and_goes_with_its_upload(queue, served, made, monkeypatch):
    start = upload(served, samples.image())
    first, second = (made(**SIZE, input=start, seed=seed) for seed in (1, 2))
    shown = preview(served, first, "input")
    monkeypatch.delattr(previews, "write_preview")
    assert (preview(served, second, "input") == shown).all()

    for job_id in (first, second):
        served.delete(f"/jobs/{job_id}")
    assert len(list(queue.store.path("uploads").glob("*/*"))) == 2
    uploads.expire(queue.db, -1), garbage.sweep(queue.db, queue.store)
    assert list(queue.store.path("uploads").glob("*/*")) == []


def test_only_the_inputs_of_ones_own_started_jobs_have_previews(queue, served, made):
    start = upload(served, samples.image())
    job_id, waiting = made(**SIZE, input=start), queue.submit(input=start).id
    assert "no input" in refusal(served.get(f"/jobs/{job_id}/previews/control_seg"), 404)
    assert "not started" in refusal(served.get(f"/jobs/{waiting}/previews/input"), 409)
    stranger = bearer(keys.create(queue.db, "bob")[1])
    assert "no job" in refusal(served.get(f"/jobs/{job_id}/previews/input", headers=stranger), 404)
