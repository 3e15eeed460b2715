"""`views` on `/jobs`, and vLLM-Omni's `multiview` on `/v1/videos`. No worker runs."""

import base64
import json

import av
import numpy as np
import pytest

from reelq.jobs.queue.upcoming import upcoming_with_inputs
from reelq.jobs.storage import uploads
from support.api import http_to, refusal
from support.drives import AUTO, FRONT, REAR, control, finish, store
from support.samples import frames_of, image, video

on_sqlite = pytest.mark.parametrize("database", ["sqlite"])
UPLOAD = "video_" + "0" * 32
VIEW = {"camera": FRONT, "control": UPLOAD}


@pytest.fixture
def replica(queue):
    return queue.join(card=AUTO)


@pytest.fixture
def http(queue, replica):
    return http_to(queue.service)


def data_url(content):
    return f"data:video/mp4;base64,{base64.b64encode(content).decode()}"


def test_a_views_files_are_kept_as_long_as_its_job_and_each_camera_has_a_clip(http, queue, replica):
    first = data_url(image())
    views = [
        {"camera": REAR, "control": store(queue, control(0)), "input": first, "prompt": "A bus"},
        {"camera": FRONT, "control": data_url(control(1)), "input": first},
    ]
    sent = http.post("/jobs", json={"prompt": "Rain", "size": "64x48", "views": views})
    assert sent.status_code == 202, sent.text
    assert [job.id for job in upcoming_with_inputs(queue.db, "default", 3)] == [sent.json()["id"]]
    assert uploads.expire(queue.db, -1) == 0

    job = finish(queue, replica, frozen=[FRONT])
    found = [(camera, clip.prompt, clip.flag) for camera, clip in job.views.items()]
    assert found == [(REAR, "A bus", None), (FRONT, "Rain", "frozen")]
    assert job.views[FRONT].sha256 == job.artifacts[f"video_{FRONT}"].sha256
    link = http.get(f"/jobs/{job.id}/previews/video_{FRONT}").json()
    frames = frames_of(http.get(link["url"]).content)
    assert frames.shape == (61, 48, 64, 3) and frames[0].mean() == pytest.approx(53, abs=6)

    http.delete(f"/jobs/{job.id}")
    assert uploads.expire(queue.db, -1) == 3


@on_sqlite
def test_bad_views_are_refused_by_name(http):
    for fields, words in [
        ({"views": [VIEW, VIEW]}, f"views.1.camera: {FRONT} is repeated"),
        ({"views": [VIEW], "prompt": " "}, f"views.0.prompt: {FRONT} has no caption"),
        ({"views": [VIEW | {"camera": "lidar_top"}]}, "no LiDAR"),
        ({"views": [VIEW], "lidar": {}}, "no LiDAR"),
        ({"views": [VIEW | {"camera": "../front"}]}, "is not a camera's name"),
        ({"views": [VIEW | {"control": "front.mp4"}]}, "views.0.control: "),
        ({"views": [VIEW | {"vision_path": "a.png"}]}, "the name here is input"),
        ({"views": [VIEW | {"prompt": 4}]}, "views.0.prompt: this is neither"),
        ({"views": [VIEW | {"prompt": "a" * 100_001}]}, "views.0.prompt: this has 100,001"),
        ({"views": [VIEW | {"camera": f"c{n}"} for n in range(12)]}, "the limit is 11"),
        ({"views": [{"control": "data:,"}] * 100_000}, "there are 100,000; the limit is 11"),
        ({"views": {FRONT: VIEW}}, "is not a list"),
        ({"views": [VIEW], "input": UPLOAD}, "give each view its own input"),
        ({"views": [VIEW], "upsample_prompt": True}, "upsample_prompt: this cannot go with views"),
        ({"views": [VIEW]}, f"there is no upload {UPLOAD}"),
    ]:
        answer = http.post("/jobs", json={"prompt": "Rain"} | fields)
        refusal(answer, 422)
        assert words in answer.json()["error"]["message"]


def multiview(*views, **more):
    extra = {"wsm": {}, "resolution": "480", "multiview": {"views": views}} | more
    return {"size": "64x48", "extra_params": json.dumps(extra)}


@on_sqlite
def test_vllm_omnis_clients_send_files_by_index_and_get_the_cameras_in_turn(
    http, queue, replica, tmp_path
):
    noise = np.random.default_rng(0).integers(0, 255, (61, 48, 64, 3), np.uint8)
    contents = [video(list(noise), rate=30), video(list(noise[::-1]), rate=30)]
    assert min(map(len, contents)) > 64 << 10  # Other forms may have only one file of this size.
    first, second = (store(queue, content) for content in contents)
    views = [
        dict(camera_key=REAR, prompt="A bus", control_reference_index=1, vision_reference_index=0),
        dict(camera_key=FRONT, prompt="Rain", control_reference_index=0, vision_reference_index=1),
    ]
    inner = {"views": views, "condition_video_as_image": True, "num_frames": 13}
    form = multiview(multiview=inner, per_view_negative_prompt="Blur") | {"num_frames": 13}
    files = [("input_references", ("a.mp4", content)) for content in contents]
    answer = http.post("/v1/videos", data=form, files=files)
    assert answer.status_code == 200, answer.text

    job = finish(queue, replica)
    assert job.request["views"] == [
        dict(camera=REAR, prompt="A bus", control=second, input=first),
        dict(camera=FRONT, prompt="Rain", control=first, input=second),
    ]
    assert job.request["condition_frame_indexes_vision"] == [0]
    assert job.request["negative_prompt"] == "Blur"

    (path := tmp_path / "all.mp4").write_bytes(http.get(f"/v1/videos/{job.id}/content").content)
    own = [frames_of(http.get(f"/jobs/{job.id}/artifacts/video_{c}").content) for c in job.views]
    assert np.array_equal(frames_of(path.read_bytes()), np.concatenate(own))
    with av.open(path) as joined:
        times = [frame.time * 30 for frame in joined.decode(video=0)]
    assert times == pytest.approx(range(26), abs=1e-6)


@on_sqlite
def test_a_form_takes_our_views_too_and_names_what_it_refuses(http, queue):
    view = {"camera_key": FRONT, "prompt": "Rain", "control_reference_index": 0}
    for form, file_count, words in [
        (multiview(view, lidar={"control_reference_index": 1}), 2, "lidar: reelq makes camera"),
        (multiview(view), 2, "no view of multiview names file 1"),
        (multiview(view), 24, "at most two files for each"),
        (multiview(view | {"control_reference_index": 1}), 1, "is none of the form's 1"),
        (multiview(view | {"control_path": "a.mp4"}), 1, "give this or a path"),
        (multiview(view | {"caption_path": "a.json"}), 1, "reads no caption from a file"),
        (multiview(view, edge={}), 1, "controls: this cannot go with views"),
        (multiview(multiview={"views": [view], "root": "/"}), 1, "multiview.root: unknown"),
        (
            multiview({"camera_key": FRONT, "prompt": "Rain"}),
            0,
            "views.0.control: this is required",
        ),
        (multiview({"camera_key": FRONT, "prompt": "A", "control_path": "a"}), 0, "no local files"),
    ]:
        files = [("input_references", ("a.mp4", b"a"))] * file_count
        answer = http.post("/v1/videos", data=form, files=files)
        assert answer.status_code == 400 and words in answer.json()["error"]["message"], answer.text

    upload = store(queue, control(0))
    views = [{"camera": FRONT, "control": upload, "prompt": "Rain"}]
    video = http.post("/v1/videos", data={"views": json.dumps(views)}).json()
    assert video["prompt"] == "Rain" and queue.get(video["id"]).request["views"] == views
