import base64
import io
import json
import zipfile

import pytest
import requests
from PIL import Image

from reelq.spec.presets import PUBLISHED_MODELS
from support.api import http_to
from support.cookbook import IMAGE, PLAIN, SCENE, VIDEOS, curl, extras, small
from support.samples import frames_of, sound_of
from support.service import PATIENCE
from support.service_fixtures import cluster_is_slow

embedded = pytest.mark.parametrize("deployment", ["embedded"])


def post(site, path, **options):
    with requests.Session() as session:
        session.trust_env = False
        return session.post(f"{site.url}/v1/{path}", timeout=PATIENCE, **options)


@embedded
@pytest.mark.parametrize("name", VIDEOS)
def test_curl_and_requests_get_the_same_video(live, name, tmp_path):
    form, reference = VIDEOS[name]
    form, flags = {"seed": "0"} | small(form), ["-H", "Accept: video/mp4"]
    if reference:
        (path := tmp_path / reference[0]).write_bytes(reference[1])
        flags += ["-F", f"input_reference=@{path};type={reference[2]}"]
    by_curl = curl(f"{live.url}/v1/videos/sync", form, *flags)
    answer = post(
        live, "videos/sync", data=form, files=reference and {"input_reference": reference}
    )
    assert (by_curl.returncode, answer.status_code) == (0, 200), answer.text
    assert by_curl.stdout == answer.content
    assert frames_of(answer.content).shape == (9, 48 if "size" in form else 64, 64, 3)
    assert (sound_of(answer.content) is not None) == ("generate_sound" in form)

    job = live.get({"id": answer.headers["X-Request-Id"]})
    assert job["request"]["prompt"] == form["prompt"]
    assert bool(job["provenance"]["request"]["input"]) == bool(reference)
    assert job["warnings"] == []


@pytest.mark.parametrize("database", ["sqlite"])
def test_at_full_size_each_is_what_was_asked_of_nano(queue):
    queue.join(card=PUBLISHED_MODELS["nvidia/Cosmos3-Nano"].model_copy(update={"guardrails": True}))
    http = http_to(queue.service)
    for name, (form, reference) in VIDEOS.items():
        files = reference and {"input_reference": reference}
        video = http.post("/v1/videos", data=form, files=files).json()
        expected = ("832x480", 61, 10) if name == "video" else ("1280x720", 189, 24)
        assert (video["size"], video["num_frames"], video["fps"]) == expected, name
        assert (video["model"], video["warnings"]) == ("nvidia/Cosmos3-Nano", []), name


@cluster_is_slow
def test_the_clip_comes_with_its_timing_headers_and_no_redirect(live):
    answer = post(live, "videos/sync", data=small(PLAIN), allow_redirects=False)
    headers, job = answer.headers, live.get({"id": answer.headers["X-Request-Id"]})
    assert answer.content == live.download(job)
    assert (headers["Content-Type"], headers["X-Model"]) == ("video/mp4", "random:tiny")
    assert headers["X-Inference-Time-S"] == f"{job['timings']['total']:.3f}"
    assert float(headers["X-Peak-Memory-MB"]) == job["provenance"]["peak_memory_mb"] > 0
    assert json.loads(headers["X-Stage-Durations"])["denoise"] == job["timings"]["denoise"]
    assert json.loads(headers["X-Provenance"])["layout"] == "single"


@embedded
def test_a_controls_path_is_refused_by_a_server_that_reads_no_files(live):
    form = PLAIN | extras(depth={"control_path": "depth.mp4"}, resolution="720", control_guidance=2)
    refused = curl(f"{live.url}/v1/videos/sync", form)
    assert b"400" in refused.stderr
    assert json.loads(refused.stdout)["error"]["message"].startswith("depth: ")


@cluster_is_slow
def test_an_image_comes_as_base64(live):
    as_json = ("-H", "Content-Type: application/json", "-d", json.dumps(small(IMAGE)))
    answer = json.loads(curl(f"{live.url}/v1/images/generations", {}, *as_json).stdout)
    picture = Image.open(io.BytesIO(base64.b64decode(answer["data"][0]["b64_json"])))
    assert (picture.format, picture.size, answer["size"]) == ("PNG", (64, 48), "64x48")
    recipe = live.get({"id": answer["data"][0]["job_id"]})["provenance"]["request"]
    assert json.loads(recipe["prompt"]) == SCENE | {"resolution": {"H": 48, "W": 64}}
    assert recipe["guidance_interval"] == [400, 1000]


@embedded
def test_several_images_come_as_a_zip_with_consecutive_seeds(live):
    body = small(IMAGE) | dict(response_format="file", output_format="jpg")
    both = zipfile.ZipFile(
        io.BytesIO(post(live, "images/generations", json=body | {"n": 2}).content)
    )
    second = post(live, "images/generations", json=body | {"seed": 1})
    assert second.headers["Content-Type"] == "image/jpeg"
    assert [both.read(name) == second.content for name in both.namelist()] == [False, True]
