"""Each mode through the service gives what the engine gives, which is held to diffusers."""

import functools
import io

import numpy as np
import pytest
from PIL import Image

from reelq.client import Client
from reelq.media.mp4 import Mp4Writer, Sound
from reelq.spec.recipe import Recipe
from support.commands import runner
from support.engines import load_engine
from support.samples import counting, frames_of, image, quarters, sound_of, video
from support.service_fixtures import cluster_is_slow

SMALL = dict(size="64x48", num_frames=9, num_inference_steps=2, lossless=True, seed=1)


@functools.cache
def engine():
    return load_engine("random:tiny")


def direct(job, given=None):
    """Frames and waveform of the job's recipe, with no service between."""
    inputs = {} if given is None else {"input": given}
    generation = engine().begin(Recipe(**job["provenance"]["request"]), inputs)
    for _ in range(job["progress"]["steps"]):
        engine().step(generation)
    sound = next(engine().decode(generation, "sound")) if generation.recipe.sound_samples else None
    return np.concatenate([*engine().decode(generation, "video")]).astype(int), sound


def upload(site, content):
    return site.http.post("/uploads", files={"file": content}).raise_for_status().json()["id"]


@cluster_is_slow
def test_one_frame_is_a_png(live):
    job = live.succeeded(live.submit(size="64x48", num_frames=1))
    answer = live.http.get(f"/jobs/{job['id']}/video", follow_redirects=True)
    picture = Image.open(io.BytesIO(answer.content))
    assert (answer.headers["content-type"], picture.format) == ("image/png", "PNG")
    assert np.abs(np.asarray(picture) - direct(job)[0][0]).max() <= 1
    assert job["output"]["checks"]["blank"] is job["output"]["checks"]["frozen"] is False


@cluster_is_slow
def test_an_image_starts_the_clip_and_sound_comes_with_it(live, tmp_path):
    wider = np.pad(quarters(), [(0, 0), (20, 20), (0, 0)])
    job = live.succeeded(
        live.submit(**SMALL, input=upload(live, image(wider)), generate_sound=True)
    )
    clip, (frames, waveform) = live.download(job), direct(job, quarters()[None])
    assert np.abs(frames_of(clip) - frames).max() <= 1
    assert np.abs(frames - direct(job, quarters()[None, ::-1].copy())[0]).max() > 10
    assert job["output"]["checks"]["sound_duration"] == 9 / 24
    # AAC keeps little of an untrained model's hiss, so the engine's goes through it too.
    with Mp4Writer(tmp_path / "direct.mp4", 64, 48, 24, sound=Sound(waveform, 48000)) as writer:
        writer.write(frames.astype(np.uint8))
    expected = sound_of((tmp_path / "direct.mp4").read_bytes())
    np.testing.assert_allclose(sound_of(clip), expected, rtol=0, atol=1e-4)
    assert expected.std() > 0.005


@pytest.mark.parametrize("deployment", ["embedded"])
def test_a_video_is_continued_from_its_end_at_its_own_rate(live):
    source = video(counting(9), rate=60)
    fields = SMALL | dict(input=upload(live, source), condition_video_keep="last")
    # Release 1 measured no upload.
    unmeasured = "num_frames = NULL, fps = NULL, pixels = NULL"
    live.sql(f"UPDATE uploads SET {unmeasured} WHERE id = :id", id=fields["input"])
    job = live.succeeded(live.submit(**fields))
    given = np.stack(counting(9))[4:]
    assert np.abs(frames_of(source)[4:].astype(int) - given).max() <= 2
    assert np.abs(frames_of(live.download(job)) - direct(job, given)[0]).mean() < 1
    assert job["output"]["fps"] == 60
    short = fields | {"prompt": "A robot", "input": upload(live, video(counting(3)))}
    assert "it has 3 frame(s)" in live.http.post("/jobs", json=short).text


@pytest.mark.parametrize("deployment", ["embedded"])
def test_a_lost_upload_fails_its_job_at_once_and_can_be_sent_again(live):
    content = image(quarters(32, 32))
    lost = upload(live, content)
    next((live.folder / "data/clips/uploads").glob(f"*/{lost}*")).unlink()
    job = live.ended(live.submit(input=lost))
    assert (job["attempts"], job["error"]["code"]) == (1, "invalid_request")
    live.succeeded(live.submit(input=upload(live, content)))


@pytest.mark.parametrize("deployment", ["embedded"])
def test_the_command_and_the_client_take_files(live, tmp_path, monkeypatch, capsys):
    generate = functools.partial(runner(live.url, monkeypatch, capsys, tmp_path), "generate", "a")
    picture, clip = tmp_path / "start.png", tmp_path / "clip.mp4"
    generate("--num-frames", 1, "-o", picture)
    generate("--input", picture, "-o", clip)
    with Client(live.url) as client:
        assert next(client.jobs()).request["input"] == client.upload(picture)
        assert client.upload(clip).startswith("video_")
    assert "neither a readable file" in generate("--input", tmp_path / "none.png", status=1).err
    assert "add --num-frames 1" in generate("-o", picture, status=1).err
