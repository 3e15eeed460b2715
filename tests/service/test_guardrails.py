"""NVIDIA's package on stand-ins for its models, behind vLLM-Omni's own launch line."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from better_profanity import Profanity
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from reelq.engine.checkpoint.source import describe
from reelq.spec.errors import GuardrailBlocked, InvalidRequest
from reelq.spec.layout import Layout
from reelq.spec.memory import GIB, Footprint
from reelq.spec.options import EngineOptions
from reelq.spec.presets import PUBLISHED_MODELS, RANDOM_MODELS
from reelq.worker.guardrails.blocklist import censor_prompt
from reelq.worker.guardrails.checker import Guardrails
from reelq.worker.guardrails.detector import remember_priors
from reelq.worker.guardrails.policy import with_policy
from support import guardrail_models
from support.checkpoints import checkpoint
from support.guardrail_models import BAFFLING, BREAKING_WIDTH, EXACT, FACE, LISTED, UNSAFE
from support.queues import TINY
from support.samples import frames_of, image, npy
from support.service import QUICK, until
from support.service_fixtures import make_site

MODEL = "nvidia/Cosmos3-Tiny"
NANO = PUBLISHED_MODELS["nvidia/Cosmos3-Nano"]
CLIP = QUICK | dict(size="64x64", lossless=True, seed=1)


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    if not guardrail_models.PACKAGE.is_dir():
        pytest.skip("needs cosmos-guardrail where `make setup` puts it")
    folder = tmp_path_factory.mktemp("hub")
    guardrail_models.snapshot(folder, MODEL, checkpoint("nano"))
    return guardrail_models.install(folder)


@pytest.fixture(scope="module")
def site(request, hub):
    site = make_site(request, "embedded", max_attempts=2, **hub)
    line = "--omni --model-class-name Cosmos3OmniDiffusersPipeline --init-timeout 1800"
    more = ("--allowed-local-media-path", site.folder, "--cfg-parallel-size", 2, "--device", "cpu")
    try:
        site.serve(*line.split(), *more, model=MODEL).ready()
        yield site
    finally:
        print(site.logs())
        site.close()


@pytest.mark.slow
def test_faces_are_blurred_and_nothing_else_unless_the_request_opts_out(site):
    checked, plain = (site.succeeded(site.submit(CLIP, guardrails=on)) for on in (None, False))
    assert checked["provenance"]["checks"] == ["prompt_guardrail", "frames_guardrail", "validity"]
    assert plain["provenance"]["checks"] == ["validity"]
    blurred, sharp = (frames_of(site.download(job)) for job in (checked, plain))
    for frames, blocks in ((blurred, range(26)), (sharp, range(100, 2000))):
        for face in frames[:, :FACE, :FACE]:
            assert len(np.unique(face.reshape(-1, 3), axis=0)) in blocks
    blurred[:, :FACE, :FACE] = sharp[:, :FACE, :FACE]
    assert np.array_equal(blurred, sharp)


@pytest.mark.slow
def test_a_kept_face_stays_blurred(site):
    def upload(values):
        return site.http.post("/uploads", files={"file": npy(values)}).json()["id"]

    scene = np.random.default_rng(0).integers(0, 256, (5, 64, 64, 3), np.uint8)
    fields = dict(input=upload(scene), keep_mask=upload(scene * 0 + 255), controls={"edge": {}})
    job = site.submit(CLIP, **fields, fps=10, num_frames=5, num_video_frames_per_chunk=5)
    frames = frames_of(site.download(site.succeeded(job)))
    for face in frames[:, :FACE, :FACE]:
        assert len(np.unique(face.reshape(-1, 3), axis=0)) <= 25
    assert np.array_equal(frames[:, FACE + 4 :], scene[:, FACE + 4 :])


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"prompt": f"A cart {LISTED} cart"}, f'"{LISTED}" matches the blocklist'),
        ({"prompt": "A robot sits at a desk top in the background"}, '"desk top" matches'),
        # The package's own code raises IndexError for this one.
        ({"prompt": "a robot on a desk top in a lab whose floor is flat"}, '"desk top" matches'),
        ({"prompt": "A 2*4 beam"}, 'the * in "2*4"'),
        ({"prompt": f"A {EXACT} cart"}, f'guardrails. The prompt has the listed "{EXACT}"'),
        ({"prompt": {"subject": f"A {UNSAFE} cart"}}, "Qwen3Guard"),
        ({"system_prompt": f"Be {UNSAFE}", "use_system_prompt": True}, "Qwen3Guard"),
    ],
)
@pytest.mark.slow
def test_a_blocked_prompt_fails_before_any_step_and_is_not_retried(site, fields, reason):
    job = site.ended(site.submit(CLIP, **fields))
    assert (job["error"]["code"], job["attempts"]) == ("guardrail_blocked", 1)
    assert reason in job["error"]["message"]
    assert (job["progress"]["step"], job["provenance"]["checks"]) == (0, ["prompt_guardrail"])


@pytest.mark.slow
def test_every_rank_and_team_of_an_elastic_node_screens_its_jobs(new_site, hub):
    site = new_site("embedded", **hub)
    site.serve("--replicas", 2, "--elastic", "--device", "cpu", model=MODEL).ready()

    def face_is_blurred(job):
        faces = frames_of(site.download(job))[:, :FACE, :FACE]
        return all(len(np.unique(face.reshape(-1, 3), axis=0)) <= 25 for face in faces)

    lone = [site.submit(CLIP, num_inference_steps=200) for _ in range(2)]
    assert all(face_is_blurred(site.succeeded(job)) for job in lone)
    assert len(site.sql("SELECT DISTINCT replica_id FROM jobs")) == 2
    until(lambda: site.sql("UPDATE paces SET seconds_per_flop = 1 RETURNING 1"))
    blocked = site.ended(site.submit(CLIP, prompt=f"A {UNSAFE} cart", priority="interactive"))
    wide = site.succeeded(site.submit(CLIP, priority="interactive"))
    assert blocked["error"]["code"] == "guardrail_blocked" and face_is_blurred(wide)
    assert [job["provenance"]["layout"] for job in (blocked, wide)] == ["cfg2"] * 2


@pytest.mark.slow
def test_the_negative_prompt_may_name_what_to_avoid(site):
    site.succeeded(site.submit(CLIP, negative_prompt=f"{LISTED}, {UNSAFE}", num_frames=1))


@pytest.mark.parametrize(
    ("fields", "checks"),
    [({"prompt": BAFFLING}, []), ({"size": f"{BREAKING_WIDTH}x32"}, ["prompt_guardrail"])],
)
@pytest.mark.slow
def test_a_checker_that_breaks_releases_nothing_and_costs_no_restart(site, fields, checks):
    ranks, before = site.commands[0].ranks, site.stored()
    job = site.ended(site.submit(CLIP, **fields))
    assert (job["error"]["code"], job["provenance"]["checks"]) == ("guardrail_error", checks)
    site.succeeded(after := site.submit(CLIP))
    assert [after["id"] in key for key in site.stored() - before] == [True, True]
    assert site.commands[0].ranks == ranks


@pytest.mark.slow
def test_on_the_v1_routes_a_block_is_a_400_or_a_failed_video(site):
    (start := site.folder / "start.png").write_bytes(image())
    form = {"prompt": LISTED, "image_reference": f'{{"image_url": "{start.as_uri()}"}}'}
    form |= {"size": "32x32", "num_frames": "5"}
    answer = site.http.post("/v1/videos/sync", data=form)
    assert (answer.status_code, answer.json()["error"]["code"]) == (400, "guardrail_blocked")
    assert answer.json()["error"]["message"].startswith("Input was blocked by Cosmos3 guardrails.")
    job = site.ended(site.http.post("/v1/videos", data=form).json())
    video = site.http.get(f"/v1/videos/{job['id']}").raise_for_status().json()
    assert (video["status"], video["error"]["code"]) == ("failed", "guardrail_blocked")


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(
        st.sampled_from(["flat", "cart", "wheel", "desk", "top", LISTED]), min_size=1, max_size=9
    )
)
def test_a_whitelisted_word_excuses_only_the_match_that_it_starts(words):
    profanity = Profanity([LISTED, "desktop", "flatwheel", "two words"])
    lists = SimpleNamespace(profanity=profanity, whitelist_words=["flat", "cart"])
    prompt = " ".join(words) + " today."
    assume(prompt.count("flat wheel") <= 1)  # Two such matches in a row count as a block.
    assume("desk top" not in profanity.censor(prompt))  # The library itself misses some joins.
    assert censor_prompt(lists, prompt)[0] == (LISTED in prompt or "desk top" in prompt)
    assert not censor_prompt(lists, "A flat wheel on a flat cart")[0]


def test_ordinary_phrases_are_not_joined_into_listed_words():
    profanity = Profanity(["canon", "deskin", "ford", LISTED])
    lists = SimpleNamespace(profanity=profanity, whitelist_words=[])
    for prompt in "Put the Can on the plate", "A desk in a lab", "Wait for d seconds":
        assert censor_prompt(lists, prompt) == (False, "")
    for prompt in (
        "A canon on the plate",
        "Put the ca non the plate",
        f"Put the can on a {LISTED} plate",
    ):
        assert censor_prompt(lists, prompt)[0]


@pytest.mark.slow
def test_the_indexes_change_none_of_the_packages_verdicts(hub):
    env = os.environ | {name: str(value) for name, value in hub.items()}
    command = [sys.executable, "-m", "support.blocklist_verdicts"]
    plain, indexed = json.loads(subprocess.check_output(command, env=env))
    assert indexed == plain
    for kind in ("is safe", "by censorship", "by exact match", "by partial match"):
        assert sum(kind in message for _, message in plain) > 50


def test_a_frame_sizes_prior_boxes_are_built_once():
    package = SimpleNamespace(PriorBox=(real := mock.Mock()))
    real.side_effect = lambda config, image_size: SimpleNamespace(forward=lambda: image_size)
    remember_priors(package)
    sizes = [(16, 32), (16, 32), (32, 16)]
    assert [package.PriorBox({}, image_size=size).forward() for size in sizes] == sizes
    assert real.call_count == 2


def test_rejected_frames_are_withheld():
    guardrails = Guardrails.__new__(Guardrails)  # Today's package has no model that rejects any.
    guardrails._checker = SimpleNamespace(check_video_safety=lambda frames: None)
    with pytest.raises(GuardrailBlocked):
        guardrails.check_frames(np.zeros((1, 16, 16, 3), np.uint8))


@pytest.mark.slow
def test_missing_models_stop_the_start_before_the_weights_are_looked_for(new_site, hub, tmp_path):
    weightless = guardrail_models.snapshot(tmp_path, MODEL, checkpoint("nano"))
    for weights in weightless.glob("*/*.safetensors*"):
        weights.unlink()
    site = new_site("embedded", **hub | {"HF_HOME": tmp_path})
    message = site.serve("--device", "cpu", model=MODEL).refusal()
    for words in ("[guardrails]", "nvidia/Cosmos-1.0-Guardrail", "HF_TOKEN", "--no-guardrails"):
        assert words in message


@pytest.mark.parametrize(
    ("card", "options", "on"),
    [
        (NANO, {}, True),
        (NANO.model_copy(update={"name": "/models/copy"}), {}, True),
        (NANO, {"guardrails": False}, False),
        (RANDOM_MODELS["random:nano"], {}, False),
        (describe("demo"), {}, False),
        (TINY, {"require_guardrails": True}, True),
    ],
)
def test_they_are_on_by_default_for_nvidias_checkpoints_alone(card, options, on):
    assert with_policy(card, EngineOptions(**options)).guardrails is on


@pytest.mark.parametrize("database", ["sqlite"])
def test_the_operator_can_forbid_opting_out(queue):
    queue.join(card=with_policy(TINY, EngineOptions(require_guardrails=True)))
    with pytest.raises(InvalidRequest, match="operator requires them"):
        queue.submit(guardrails=False)


def test_their_models_count_in_the_memory_estimate():
    cards = with_policy(NANO, EngineOptions()), NANO
    on, off = (Footprint(card, Layout(), "bfloat16") for card in cards)
    assert on.weights - off.weights == 1.5 * GIB
