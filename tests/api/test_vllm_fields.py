"""How fields and references become a request. No worker runs."""

import base64
import functools
import json
import os

import pytest

from reelq.jobs.auth import keys
from reelq.spec.presets import PUBLISHED_MODELS
from support.api import http_to
from support.receiver import reply
from support.samples import image, quarters, video

pytestmark = pytest.mark.parametrize("database", ["sqlite"])

NANO, EDGE = (PUBLISHED_MODELS[f"nvidia/Cosmos3-{name}"] for name in ("Nano", "Edge"))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "media").mkdir()
    return tmp_path / "media"


@pytest.fixture
def queue(new_queue, folder):
    return new_queue(allowed_local_media_path=folder, max_upload_mb=0.1)


# Building an app takes longer than all of a test's requests.
app_of = functools.lru_cache(1)(http_to)


def send(queue, form, card=NANO, key=None, **options):
    queue.join(card=card)
    return app_of(queue.service, key).post(
        "/v1/videos", data={"prompt": "A cart"} | form, **options
    )


def job_of(queue, form, **options):
    answer = send(queue, form, **options)
    assert answer.status_code == 200, answer.text
    return queue.get(answer.json()["id"])


def refused(queue, form, status=400, **options):
    answer = send(queue, form, **options)
    assert answer.status_code == status, answer.text
    assert answer.json()["error"].keys() == {"code", "message", "type", "param"}
    assert queue.sql("SELECT id FROM jobs") == []
    return answer.json()["error"]["message"]


def extra(**fields):
    return {"extra_params": json.dumps(fields)}


PASSED_ON = dict(
    use_system_prompt=True,
    system_prompt="Be brief",
    use_resolution_template=True,
    use_duration_template=True,
    negative_metadata_mode="same",
    max_sequence_length=512,
    guidance_interval=[1, 2],
)
TRANSLATIONS = [
    ({"size": "", "fps": ""}, {}, None),
    (extra(**PASSED_ON), PASSED_ON, None),
    ({"width": "832", "height": "480"}, {"size": "832x480"}, None),
    ({"width": "832", "height": "480", "size": "320x192"}, {"size": "320x192"}, None),
    ({"num_outputs_per_prompt": "1", "show_input": "false"}, {}, None),
    ({"size": "1920x1080", "num_frames": "5"}, {"size": "1920x1072", "num_frames": 5}, "down"),
    ({"seconds": "4"}, {"num_frames": 96}, "up from 96 to 97"),
    ({"seconds": "3", "fps": "7"}, {"num_frames": 21, "fps": 7}, None),
    ({"seconds": "4", "num_frames": "9"}, {"num_frames": 9}, None),
    ({"num_frames": "1"}, {"num_frames": 5}, "shortest video"),
    ({"flow_shift": "5"} | extra(flow_shift=3), {"flow_shift": 3}, None),
    (extra(sound_gen=True, audio_duration=2), {"generate_sound": True, "sound_duration": 2}, None),
    ({"extra_params[guidance_interval]": "[1, 2]"}, {"guidance_interval": [1, 2]}, None),
    (extra(video_codec_options={"crf": "30", "preset": "slow"}), {"crf": 30}, "options.preset"),
    (extra(aspect_ratio="9,16"), {"aspect_ratio": "9:16"}, None),
    ({"size": "832x480", "aspect_ratio": "1:1"}, {"size": "832x480"}, "has no effect"),
    ({"user": "ada", "metadata": '{"a": 1}'}, {"metadata": {"user": "ada", "a": 1}}, None),
    ({"priority": "bulk", "model": NANO.name}, {"priority": "bulk", "model": NANO.name}, None),
    ({"true_cfg_scale": "4", "guidance_scale": "5"}, {"guidance_scale": 5}, "was ignored"),
    ({"quality": "high"}, {}, "was ignored"),
    (extra(depth=None, edge=False), {}, None),
]


def test_fields_are_translated(queue):
    for form, fields, warning in TRANSLATIONS:
        job = job_of(queue, form | {"seed": "-1"})
        assert job.request == {"prompt": "A cart", "seed": -1} | fields
        expected = [True] if warning else []
        assert [warning in given for given in job.warnings] == expected, form


def test_bad_fields_get_a_400_that_names_them(queue):
    for form, words in [
        ({"prompt": ""}, "prompt: this is required"),
        ({"prompt": "a\0"}, "NUL"),
        ({"model": "sora-2"}, "use one of nvidia/Cosmos3-Nano"),
        ({"width": "832"}, "give both"),
        ({"aspect_ratio": "21:9"}, "is not one of 16:9"),
        ({"num_outputs_per_prompt": "2"}, "a call makes one video"),
        ({"num_inference_step": "4"}, "did you mean num_inference_steps?"),
        (extra(guardrails=True), "this pool has none"),
        ({"size": "8x8"}, "out of range"),
        ({"size": "0x0"}, "out of range"),
        ({"seconds": "soon"}, "seconds: "),
        ({"seconds": "999999999"}, "num_frames: "),
        ({"num_inference_steps": "201"}, "num_inference_steps: "),
        ({"extra_params": "{"}, "extra_params: this takes a JSON object"),
        ({"extra_params": "[]"}, "not a JSON object"),
        ({"a" + "[a]" * 5000: "1"}, "nests deeper"),
        (extra(action_mode="policy", domain_name="av"), "policy needs an image"),
        (extra(action_mode="policy", domain_id=18), "18 is no published domain"),
        (extra(action_mode="policy", domain_id=1, domain_name="umi"), '1 is av, not "umi"'),
        (extra(action_mode="policy", fps=10, action_fps=30), "one action for each frame"),
        (extra(domain_name="av"), "needs an action_mode"),
        (extra(robot_obs={"prompt": "a"}), "outside the OpenPI websocket"),
        ({"extra_params[edge]": "true"}, "controls.edge: give it an input"),
        ({"lora_path": "/x"}, "lora_path: send lora as"),
        ({"image_reference": '{"file_id": "file-1"}'}, "file_id takes only"),
        ({"image_reference": "[]"}, "send one file"),
        ({"image_reference": "a", "video_reference": "b"}, "starts from one input"),
    ]:
        assert words in refused(queue, form)
    assert "4,194,304" in refused(queue, {"extra_params": " " * 2**22}, 413)
    assert "--form-string" in refused(queue, {}, files={"negative_prompt": b"text"})


def test_sound_is_refused_by_a_model_without_it(queue):
    assert "makes no sound" in refused(queue, {"generate_sound": "true"}, card=EDGE)


def test_unescaped_utf8_survives_an_urlencoded_form(queue):
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    answer = http_to(queue.service).post("/v1/videos", content="prompt=café+%C3%A9", headers=form)
    assert answer.json()["prompt"] == "café é"


@pytest.mark.parametrize(("card", "size"), [(NANO, "672x1344"), (EDGE, "480x832")])
def test_an_input_shapes_the_size_that_is_left_out(queue, card, size):
    tall = {"input_reference": image(quarters(40, 80))}
    assert send(queue, {}, card, files=tall).json()["size"] == size


def test_seconds_are_counted_at_the_inputs_rate(queue):
    made = send(queue, {"seconds": "2"}, files={"input_reference": video(rate=10)}).json()
    assert (made["fps"], made["num_frames"]) == (10, 21)


def test_a_model_answers_to_its_served_name(queue):
    card = NANO.model_copy(update={"served_names": ("cosmos",)})
    assert job_of(queue, {"model": "cosmos"}, card=card).pool == "default"
    listed = app_of(queue.service, None).get("/v1/models").json()["data"]
    assert [(model["id"], model["root"]) for model in listed] == [
        ("cosmos", NANO.name),
        (NANO.name, NANO.name),
    ]


def url(address, kind="image"):
    return {f"{kind}_reference": json.dumps({f"{kind}_url": str(address)})}


def test_a_reference_becomes_the_same_upload_however_it_comes(queue, folder, receiver):
    path = folder / "a b.png"
    path.write_bytes(image())
    (folder / "link.png").symlink_to(path)
    receiver.answer = lambda got: (
        reply(200, image()) if got.path == "/b" else reply(302, location="/b")
    )
    sent = job_of(queue, {}, files={"input_reference": image()}).request["input"]
    for form in (
        url(f"data:image/png;base64,{base64.b64encode(image()).decode()}"),
        url(path.as_uri()),
        url(folder / "link.png"),
        url(f"{receiver.url}/a"),
        {"input_reference[file_id]": sent},
    ):
        assert job_of(queue, form).request["input"] == sent
    (folder / "lead.mp4").write_bytes(video())
    assert job_of(queue, url(folder / "lead.mp4", "video")).request["input"].startswith("video_")


def test_local_paths_resolve_only_inside_the_folder(queue, new_queue, folder, tmp_path):
    outside = tmp_path / "media-other.png"
    outside.write_bytes(image())
    (folder / "link.png").symlink_to(outside)
    (folder / "up").symlink_to(tmp_path)
    (folder / "loop").symlink_to("loop")
    os.mkfifo(folder / "pipe")
    names = ("link.png", f"up/{outside.name}", f"../{outside.name}", "loop", "pipe", "none", ".")
    for path in (outside, f"file://{folder}/%2e%2e/{outside.name}", *(folder / n for n in names)):
        assert "is not a file inside" in refused(queue, url(path))
    assert "start the server with" in refused(new_queue(), url(outside))


def test_a_url_is_fetched_under_the_guard_and_the_limit(new_queue, receiver):
    queue = new_queue(max_upload_mb=0.1, webhook_allow=f"127.0.0.1:{receiver.port}")
    key = keys.create(queue.db, "alice")[1]
    with type(receiver)() as other:
        answers = {
            "/large": (reply(200, bytes(100_001)), 413, "over the limit"),
            "/gone": (reply(404), 400, "answered 404"),
            "/page": (reply(200, b"<html>"), 400, "image_reference: The file is"),
            "/round": (reply(302, location="/round"), 400, "without end"),
            "/aside": (reply(302, location=other.url), 400, "REELQ_WEBHOOK_ALLOW"),
        }
        receiver.answer = lambda got: answers[got.path][0]
        for path, (_, status, words) in answers.items():
            assert words in refused(queue, url(receiver.url + path), status, key=key)
        assert "REELQ_WEBHOOK_ALLOW" in refused(queue, url(other.url), key=key)
        assert "REELQ_WEBHOOK_ALLOW" in refused(queue, {"webhook_url": other.url}, key=key)
        assert other.received == []
