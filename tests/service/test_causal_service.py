"""The causal models as ordinary jobs: through the client and `/v1`, paused, stopped and resumed."""

import json

import numpy as np
import pytest

from reelq.client import Client
from reelq.spec.recipe import Recipe
from support.actions import pixels
from support.causal import DOMAIN_IDS, request_for, run
from support.engines import load_engine
from support.samples import frames_of, image
from support.service import until
from support.transfer import lossless

pytestmark = pytest.mark.slow
TRANSFER, BIMANUAL = "random:tiny-sim-transfer", "random:tiny-sim-bimanual"
WINDOW = dict(kv_cache_inference_size=5, attention_sink_size=1)


def upload(site, content):
    path = site.folder / "upload"
    path.write_bytes(content)
    with Client(site.url) as client:
        return client.upload(path)


def test_a_transfer_is_paused_and_resumed_to_the_same_bytes(new_site):
    site = new_site("embedded", checkpoint_seconds=0)
    server = site.start(model=TRANSFER)
    scene = upload(site, lossless(pixels(90, 48, 32)))
    request = request_for("transfer", 90, input=scene, controls={"edge": {}}, **WINDOW)
    unbroken = site.succeeded(site.submit(request))
    assert unbroken["progress"] == {"step": 96, "steps": 96}
    assert unbroken["output"]["num_frames"] == 90 and unbroken["fidelity"]["score"] is not None

    site.allow_steps(10)
    job = site.running(site.submit(request, priority="bulk"), step=10)
    urgent = site.submit(request, priority="interactive", num_frames=5)
    # The second state is cut short inside a chunk, after a first state of 16 whole chunks.
    steps = iter(range(11, 70))
    until(lambda: site.allow_steps(next(steps, 70)) or site.get(urgent)["finished_at"])
    site.allow_steps(70)
    site.running(job, step=70)
    until(lambda: site.sql("SELECT 1 FROM states WHERE step > 64"))
    server.kill()
    site.allow_steps(None)
    site.start(model=TRANSFER)
    job = site.succeeded(job)
    assert site.succeeded(urgent)["finished_at"] < job["finished_at"]
    resumed_at = job["provenance"]["resumed_at_step"]
    assert 64 < resumed_at <= 70 and site.steps_taken()[f"{job['id']}-2"] == 96 - resumed_at
    assert job["output"]["sha256"] == unbroken["output"]["sha256"]

    site.allow_steps(6)
    doomed = site.running(site.submit(request), step=6)
    site.http.post(f"/jobs/{doomed['id']}/cancel").raise_for_status()
    site.allow_steps(None)
    assert site.ended(doomed)["status"] == "cancelled"

    depth = lossless(pixels(7, 72, 48)[..., [0, 0, 0]])
    mask = image(np.full((48, 72, 3), 255, np.uint8) * (np.arange(72) < 20)[:, None].astype("B"))
    source = pixels(7, 72, 48, seed=1)
    fields = dict(input=upload(site, lossless(source)), keep_mask=upload(site, mask))
    fields |= dict(controls={"depth": {"input": upload(site, depth)}}, match_input=True)
    kept = frames_of(site.download(site.succeeded(site.submit(request, **fields, lossless=True))))
    np.testing.assert_array_equal(kept[:, :, :20], source[:, :, :20])

    extra = {"control_hint": "depth", "control_video": upload(site, depth), "reset": True}
    form = dict(prompt="Snow", size="48x32", extra_params=json.dumps(extra | WINDOW))
    answer = site.http.post("/v1/videos/sync", data=form)
    assert frames_of(answer.raise_for_status().content).shape == (7, 32, 48, 3)


def test_bimanual_takes_the_same_actions_from_the_client_and_from_vllm_omnis_fields(new_site):
    site = new_site("embedded")
    site.start(model=BIMANUAL)
    start = pixels(1, 48, 32)
    request = request_for("bimanual", 15, action_space="normalized_unified_v1", lossless=True)
    with Client(site.url) as client:
        job = client.wait(client.submit(**request | {"input": upload(site, image(start[0]))}))
        ours = client.download(job, site.folder / "clip.mp4").read_bytes()
    assert job.artifacts.keys() == {"video", "actions"}
    expected, _ = run(load_engine(BIMANUAL), Recipe(**job.provenance.request), {"input": start})
    assert np.abs(frames_of(ours).astype(int) - expected.frames).max() <= 1

    extra = {name: request[name] for name in ("action", "action_space", "lossless")}
    extra |= {"domain_id": [DOMAIN_IDS[name] for name in request["domain_names"]]}
    extra |= {"session_id": "a", "reset": True, "close_session": True}
    form = {name: request[name] for name in ("prompt", "size", "seed")} | {"num_frames": 15}

    def post(**more):
        data = form | {"extra_params": json.dumps(extra | more)}
        return site.http.post(
            "/v1/videos/sync", data=data, files={"input_reference": image(start[0])}
        )

    assert post().raise_for_status().content == ours
    assert "keeps no session" in post(reset=False).text
