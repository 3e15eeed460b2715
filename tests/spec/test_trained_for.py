"""Requests outside what a checkpoint was trained for."""

import json
import shutil

import pytest

from reelq.engine.checkpoint.source import describe, fetch
from reelq.spec import models
from reelq.spec.errors import InvalidRequest
from reelq.spec.presets import PUBLISHED_MODELS
from reelq.spec.request import parse_request
from reelq.spec.resolve import resolve

IMAGE, VIDEO = "image_" + "a" * 32, "video_" + "a" * 32


def recipe(card, **fields):
    return resolve(parse_request({"prompt": "A red ball"} | fields), card)


@pytest.fixture
def card_of(tmp_path):
    def describe_copy(name, distilled=True, **index):
        folder, weights = tmp_path / name, shutil.ignore_patterns("*.safetensors")
        shutil.copytree(fetch(describe("demo")), folder, ignore=weights)
        file = folder / "model_index.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | index))
        if distilled:
            scheduler = {
                "_class_name": "FlowMatchEulerDiscreteScheduler",
                "fixed_step_sampler_config": {"t_list": [1, 0.5]},
            }
            (folder / "scheduler/scheduler_config.json").write_text(json.dumps(scheduler))
        return describe(str(folder))

    return describe_copy


@pytest.mark.parametrize(
    ("name", "own", "others", "words"),
    [
        ("Text2Image", {"num_frames": 1}, [{}, {"input": IMAGE}], "set num_frames to 1"),
        ("Image2Video", {"input": IMAGE}, [{}, {"num_frames": 1}, {"input": VIDEO}], "as input"),
    ],
)
def test_a_four_step_checkpoint_does_only_its_own_task(card_of, name, own, others, words):
    card = card_of(f"Cosmos3-Super-{name}-4Step")
    assert recipe(card, **own).warnings == ()
    for fields in others:
        with pytest.raises(InvalidRequest, match=words):
            recipe(card, **fields)
    assert recipe(card.for_probes(), num_frames=5).num_frames == 5


def test_a_distilled_checkpoint_of_another_name_only_warns(card_of):
    card = card_of("mine")
    assert "this clip may be poor" in recipe(card).warnings[0]
    assert recipe(card, input=IMAGE).warnings == recipe(card, num_frames=1).warnings == ()


def test_only_a_distilled_checkpoint_turns_the_system_prompt_on(card_of):
    asking = card_of("asking", default_use_system_prompt=True)
    assert "generate videos" in recipe(asking, input=IMAGE).system_prompt
    assert recipe(asking, input=IMAGE, use_system_prompt=False).system_prompt is None
    quiet = card_of("quiet", default_use_system_prompt=False)
    base = card_of("base", distilled=False, default_use_system_prompt=True)
    assert [recipe(card, input=IMAGE).system_prompt for card in (quiet, base)] == [None, None]


@pytest.mark.parametrize(
    ("fields", "warned_of"),
    [
        ({}, []),
        ({"num_frames": 49}, ["num_frames is 49"]),
        ({"num_frames": 121, "size": "720p"}, ["size is 1280x720"]),
        ({"num_frames": 149, "size": "640x640"}, []),
        ({"num_frames": 1}, []),
    ],
)
def test_edge_warns_outside_its_published_range(fields, warned_of):
    edge, nano = (PUBLISHED_MODELS[f"nvidia/Cosmos3-{name}"] for name in ("Edge", "Nano"))
    assert [each.partition(",")[0] for each in recipe(edge, **fields).warnings] == warned_of
    assert recipe(nano, **fields).warnings == ()


def test_a_model_for_one_task_is_described_with_only_that_and_its_fixed_steps(card_of):
    model = models.describe("pool", card_of("Cosmos3-Super-Text2Image-4Step"), 1, 1)
    assert (model.modes, model.domains) == (["text_to_image"], [])
    assert model.image_defaults["num_inference_steps"] == 2
