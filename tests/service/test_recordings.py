"""A simulator's recording through the service: its labels stay true, and its drift is measured."""

import numpy as np
import pytest

from reelq.client import ApiError, Client
from support.samples import frames_of, image, npy, numbered

WIDTH, HEIGHT, FRAMES = 75, 50, 11
ROWS, COLUMNS = np.mgrid[:HEIGHT, :WIDTH]
SCENE = np.random.default_rng(0).integers(0, 256, (FRAMES, HEIGHT, WIDTH, 3), np.uint8)
ROBOT = np.stack([(abs(COLUMNS - 20 - 2 * step) < 9) & (ROWS > 20) for step in range(FRAMES)])
QUICK = dict(size="48x32", num_inference_steps=1, num_video_frames_per_chunk=9, fps=10)

pytestmark = pytest.mark.parametrize("deployment", ["embedded"])


@pytest.fixture
def client(live):
    with Client(live.url) as client:
        yield client


def test_a_matched_clip_has_its_inputs_size_and_the_kept_pixels(client):
    job = client.submit(
        "A kitchen",
        input=numbered(map(image, SCENE)),
        controls={"depth": {"input": npy(np.stack([1.0 + ROWS] * FRAMES)), "format": "metric"}},
        keep_mask=client.upload(npy(ROBOT)),
        match_input=True,
        lossless=True,
        **QUICK,
    )
    job, clip = client.wait(job), frames_of(client.download(job))
    assert clip.shape == SCENE.shape and (job.output.width, job.output.fps) == (WIDTH, 10)
    np.testing.assert_array_equal(clip[ROBOT], SCENE[ROBOT])
    assert (clip[:, :15] != SCENE[:, :15]).mean() > 0.9
    assert job.provenance.geometry.model_dump() == dict(
        input_size=(WIDTH, HEIGHT), scale=(1, 1), offset=(0, 0), input_fps=None
    )
    assert 0 <= job.fidelity.score < 0.9 and job.fidelity.worst_frame in range(FRAMES)


def test_geometry_says_where_a_cropped_inputs_pixels_went(client):
    scene = np.zeros((5, 64, 128, 3), np.uint8)
    scene[:, 20:28, 88:96] = 255
    job = client.submit(
        "A box", input=numbered(map(image, scene)), controls={"blur": {"preset": "none"}}, **QUICK
    )
    geometry = client.wait(job).provenance.geometry
    rows, columns = np.nonzero(frames_of(client.download(job, artifact="control_blur"))[0, ..., 0])
    centre = np.array([92, 24]) * geometry.scale + geometry.offset
    assert centre.tolist() == [columns.mean() + 0.5, rows.mean() + 0.5] == [38, 12]


def test_an_odd_size_is_kept_and_a_still_mask_needs_no_word(client):
    fields = dict(input=npy(SCENE), controls={"edge": {}}, match_input=True)
    job = client.wait(
        client.submit("A", keep_mask=client.upload(image(ROBOT[0])), **fields, **QUICK)
    )
    assert frames_of(client.download(job)).shape == SCENE.shape
    assert [warning[:21] for warning in job.warnings] == ["75x50 has an odd side"]


def test_a_control_that_is_not_what_it_claims_takes_no_step(client):
    with pytest.raises(ApiError, match=r"controls\.depth\.format: the file is in colour"):
        client.submit("A", controls={"depth": {"input": npy(SCENE)}}, **QUICK)
    flat = {"input": npy(np.ones((5, 32, 48))), "format": "metric"}
    job = client.wait(client.submit("A", controls={"depth": flat}, **QUICK))
    assert (job.error.code, job.progress.step) == ("invalid_input", 0)
    assert job.error.message.startswith("control_depth: The depth is 1 everywhere")
