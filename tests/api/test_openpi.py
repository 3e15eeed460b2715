"""The OpenPI websocket, from a client that packs and connects as `openpi-client` does.

That package needs NumPy 1, so it cannot be installed beside reelq.
"""

import pickle
import socket as sockets
from contextlib import contextmanager

import msgpack
import numpy as np
import pytest
import torch
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from reelq.api.capacity import ApiCapacity
from reelq.api.openpi import droid
from reelq.api.openpi.messages import MAX_MESSAGE_BYTES
from reelq.client import Client
from reelq.jobs.auth import keys
from reelq.jobs.storage import observations
from reelq.spec.presets import RANDOM_MODELS
from support.actions import pixels
from support.api import refusal, serving
from support.samples import image
from support.service import PATIENCE, until
from support.service_fixtures import cluster_is_slow

POLICY = RANDOM_MODELS["random:tiny-policy"]
PATH = "/v1/realtime/robot/openpi"
CAMERAS = dict(zip(droid.CAMERAS, pixels(3, 64, 36), strict=True))
SEEN = CAMERAS | {
    "prompt": "Pick up the cup",
    "observation/joint_position": np.linspace(-1, 1, 7),
    "observation/gripper_position": np.float32(0.25),
}
on_sqlite = pytest.mark.parametrize("database", ["sqlite"])


def packed(message):
    def array(value):
        if isinstance(value, np.generic):
            return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
        layout = {b"dtype": value.dtype.str, b"shape": value.shape}
        return {b"__ndarray__": True, b"data": value.tobytes(), **layout}

    return msgpack.packb(message, default=array)


def answer_on(socket):
    def array(value):
        if b"__ndarray__" not in value:
            return value
        return np.ndarray(value[b"shape"], value[b"dtype"], value[b"data"])

    answer = socket.recv(PATIENCE)
    return answer if isinstance(answer, str) else msgpack.unpackb(answer, object_hook=array)


def ask(socket, message):
    socket.send(message if isinstance(message, bytes | str) else packed(message))
    return answer_on(socket)


@contextmanager
def robot(url, path=PATH, key=None, **options):
    headers = {"Authorization": f"Api-Key {key}"} if key else None
    address = str(url).replace("http", "ws") + path
    with connect(address, additional_headers=headers, proxy=None, **options) as socket:
        assert answer_on(socket)["image_resolution"] == [540, 640]
        yield socket


def refused_handshake(*arguments, **options):
    with pytest.raises(InvalidStatus) as refused, robot(*arguments, **options):
        pass
    return refused.value.response.status_code, refused.value.response.body.decode()


@cluster_is_slow
def test_a_call_is_a_job_with_actions_and_no_clip(new_site, deployment):
    live = new_site(deployment)
    live.start(model=POLICY.name)
    quick = "?seed=3&action_chunk_size=4&num_inference_steps=1"
    with robot(live.url, PATH + quick) as socket:
        socket.send(packed(SEEN))  # A second message may follow before the first is answered.
        actions = ask(socket, {"endpoint": "reset"})
        assert answer_on(socket) == {"status": "reset successful"}
    assert (actions.shape, actions.dtype) == ((4, 8), np.float32)
    with robot(live.url, "/" + quick) as socket:
        moved = ask(socket, SEEN | {"observation/joint_position": np.zeros((2, 7))})
    np.testing.assert_array_equal(moved["actions"], moved["action"])
    assert 1e-3 < abs(moved["actions"] - actions).max() < 1  # The seed is the same.

    job = live.http.get("/jobs", params={"limit": 2}).json()["data"][1]
    assert (job["priority"], job["output"], [*job["artifacts"]]) == (
        "interactive",
        None,
        ["actions"],
    )
    stored = np.float32(live.http.get(f"/jobs/{job['id']}/artifacts/actions").json()["data"])
    np.testing.assert_array_equal(actions, np.c_[stored[:, :7], 1 - stored[:, 7]])
    assert not live.sql("SELECT 1 FROM garbage WHERE prefix LIKE 'observations/%'")
    assert not list(live.folder.glob("data/clips/observations/*"))

    assert "only actions" in refusal(live.http.get(f"/jobs/{job['id']}/video"), 404)
    assert live.http.get(f"/v1/videos/{job['id']}/content").status_code == 422
    assert live.http.get(f"/v1/videos/{job['id']}").json()["progress"] == 100
    assert live.http.post("/batches/estimate", json={"requests": [{"prompt": "a"}]}).is_success
    assert "no upload" in refusal(live.http.post("/jobs", json=job["request"]), 422)


def test_three_cameras_are_tiled_as_nvidias_server_tiles_them():
    def resized(image, *size):
        x = torch.tensor(image).permute(2, 0, 1)[None].float()
        return (
            torch.nn.functional.interpolate(x, size, mode="bilinear")[0]
            .permute(1, 2, 0)
            .round()
            .numpy()
        )

    wrist, left, right = pixels(3, 640, 360)
    seen = droid.Observation.of(SEEN | dict(zip(CAMERAS, (wrist, left, right), strict=True)))
    expected = np.vstack([wrist, np.hstack([resized(left, 180, 320), resized(right, 180, 320)])])
    assert abs(seen.picture - expected).max() <= 1
    whole = droid.Observation.of(SEEN | {"observation/image": wrist[:250, :333]})
    assert abs(whole.picture - resized(wrist[:250, :333], 540, 640)).max() <= 1
    np.testing.assert_allclose(seen.state, [*np.linspace(-1, 1, 7), 0.75], atol=1e-7)


@on_sqlite
def test_a_bad_message_gets_an_error_and_makes_no_job(queue):
    queue.join(card=POLICY)
    objects = {b"__ndarray__": True, b"dtype": "|O", b"shape": (1,), b"data": pickle.dumps([1])}
    short = {b"__ndarray__": True, b"dtype": "<f4", b"shape": (2**40,), b"data": b"1234"}
    with serving(queue.service) as http, robot(http.base_url) as socket:
        for message, words in [
            ("hello", "is text"),
            (b"\xc1", "not OpenPI's MessagePack"),
            ([1], "not a map"),
            (SEEN | {"observation/image": objects}, "holds objects"),
            (SEEN | {"observation/image": short}, "cannot reshape"),
            (SEEN | {"extra": [[[]] * 100] * 100}, "over 1000 lists"),
            (SEEN | {"prompt": None}, "needs the task"),
            (SEEN | {"observation/joint_position": np.zeros(6)}, "a reading has 7"),
            (SEEN | {"observation/gripper_position": float("nan")}, "not a finite"),
            (SEEN | {"observation/image": np.zeros((3, 8, 8))}, "not [height, width, 3]"),
            (SEEN | {"observation/image": np.full((8, 8, 3), 0.5)}, "from 0 to 255"),
            ({name: SEEN[name] for name in list(SEEN)[1:]}, "or else observation/wrist_image_left"),
        ]:
            assert words in ask(socket, message)
        with pytest.raises(ConnectionClosed):
            ask(socket, bytes(MAX_MESSAGE_BYTES + 1))
    assert not queue.sql("SELECT 1 FROM jobs")


@on_sqlite
def test_only_a_policy_drives_a_robot(queue):
    with serving(queue.service) as http:
        assert "serves a DROID policy" in refused_handshake(http.base_url)[1]
        queue.join()
        assert "serves a DROID policy" in refused_handshake(http.base_url)[1]
        queue.join("arm", ("robots",), POLICY)
        for query in "?pool=default", "?model=random:tiny":
            assert "serves a DROID policy" in refused_handshake(http.base_url, PATH + query)[1]
        with robot(http.base_url, PATH + "?guidance_interval=960,1001") as socket:
            socket.send(packed(SEEN))
            (job,) = until(lambda: queue.service.list(None).data)
            assert (job.pool, job.request["guidance_interval"]) == ("robots", [960, 1001])
        with robot(http.base_url) as socket:
            queue.join("other", ("robots",), rebind=True)
            queue.service.router.cards()
            assert "is no DROID policy" in ask(socket, SEEN)


@on_sqlite
def test_a_program_can_give_the_policy_a_state_over_http(queue):
    queue.join(card=POLICY)
    cameras, state = image(pixels(1, 64, 48)[0]), np.arange(8, dtype="float32") / 8
    with serving(queue.service) as http, Client(str(http.base_url)) as client:
        job = client.submit("Go", action_mode="policy", input=cameras, state=state)
    assert (job.request["state"], job.progress.steps) == (state.tolist(), 4)


@on_sqlite
def test_hanging_up_cancels_the_job_and_deletes_the_observation(queue):
    queue.join(card=POLICY)
    with serving(queue.service) as http:
        with robot(http.base_url) as socket:
            socket.send(packed(SEEN))
            (job,) = until(lambda: queue.service.list(None).data)
            assert job.progress.steps == 4
            picture, state = observations.get(queue.store, job.request["input"])
            assert (picture.shape, state[-1]) == ((1, 540, 640, 3), 0.75)
        until(lambda: not list(queue.store.path("observations").iterdir()))
        assert queue.get(job.id).status == "cancelled"


@on_sqlite
def test_the_handshake_and_each_call_are_held_to_the_rules_of_http(queue, monkeypatch):
    monkeypatch.setattr(keys, "TRUST_SECONDS", 0)
    queue.join(card=POLICY)
    capacity = ApiCapacity()
    capacity.robots.total = 1
    with serving(queue.service, capacity=capacity) as http:
        url = http.base_url
        assert refused_handshake(url, origin="https://example.com")[0] == 403
        with sockets.create_connection((url.host, url.port)) as rebound:
            assert "Host" in refused_handshake("http://example.com", sock=rebound)[1]
        assert "is not a parameter" in refused_handshake(url, PATH + "?steps=2")[1]

        key, secret = keys.create(queue.db, "lab", max_priority="normal")
        assert [refused_handshake(url, key=bad)[0] for bad in (None, "rq_wrong")] == [
            401,
            401,
        ]
        with robot(url, key=secret) as socket:
            assert refused_handshake(url, key=secret)[0] == 503
            assert "above the limit of tenant lab" in ask(socket, SEEN)
            keys.revoke(queue.db, key.id)
            assert "revoked" in ask(socket, SEEN)
    assert not list(queue.store.path("observations").iterdir())
