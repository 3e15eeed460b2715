"""From a request to a recipe: where our rules are vLLM-Omni's, and differ from diffusers'."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reelq.spec.errors import InvalidRequest
from reelq.spec.presets import PUBLISHED_MODELS
from reelq.spec.recipe import Recipe
from reelq.spec.request import JobRequest, parse_request
from reelq.spec.resolve import check_without_card, resolve

NANO, EDGE = (PUBLISHED_MODELS[f"nvidia/Cosmos3-{name}"] for name in ("Nano", "Edge"))
IMAGE, VIDEO = "image_" + "a" * 32, "video_" + "a" * 32
TEMPLATES = dict(use_resolution_template=True, use_duration_template=True)


def recipe(card=NANO, **fields):
    return resolve(parse_request({"prompt": "A cat"} | fields), card)


@pytest.mark.parametrize(
    ("card", "fields", "expected"),
    [
        (NANO, {}, (1280, 720, 189, 35, 6, 10, None)),
        (EDGE, {}, (832, 480, 121, 35, 5, 3, None)),
        (NANO, dict(num_frames=1), (1024, 1024, 1, 50, 7, 3, (400, 1000))),
        (EDGE, dict(num_frames=1), (640, 640, 1, 50, 7, 3, (400, 1000))),
        (NANO, dict(num_frames=1, aspect_ratio="9:16"), (720, 1280, 1, 50, 7, 3, (400, 1000))),
        (NANO, dict(size="480p", aspect_ratio="3:4"), (544, 736, 189, 35, 6, 10, None)),
        (NANO, dict(guidance_scale=0), (1280, 720, 189, 35, 0, 10, None)),
    ],
)
def test_defaults_follow_the_model_and_the_mode(card, fields, expected):
    r = recipe(card, **fields)
    shape = r.width, r.height, r.num_frames
    sampling = r.num_inference_steps, r.guidance_scale, r.flow_shift, r.guidance_interval
    assert (*shape, *sampling) == expected
    assert (r.prompt, r.negative_prompt, r.system_prompt) == ("A cat", "", None)
    assert not r.warnings


@pytest.mark.parametrize(("asked", "made"), [(2, 5), (5, 5), (6, 9), (120, 121)])
def test_frames_round_up_with_a_warning(asked, made):
    r = recipe(num_frames=asked)
    assert r.num_frames == made
    assert [f"from {asked} to {made}" in each for each in r.warnings] == [True] * (asked != made)


def test_templates_state_the_rounded_clip_and_deny_it_in_the_negative():
    r = recipe(
        prompt="  A cat... ", negative_prompt="blur", num_frames=46, size="256p", **TEMPLATES
    )
    assert r.prompt == (
        "A cat. The video is 2.0 seconds long and is of 24 FPS. "
        "This video is of 192x320 resolution."
    )
    assert r.negative_prompt == (
        "blur. The video is not 2.0 seconds long and is not of 24 FPS. "
        "This video is not of 192x320 resolution."
    )
    assert recipe(negative_metadata_mode="none", **TEMPLATES).negative_prompt == ""
    assert " not " not in recipe(negative_metadata_mode="same", **TEMPLATES).negative_prompt
    image = recipe(num_frames=1, **TEMPLATES)
    assert image.prompt == "A cat. This image is of 1024x1024 resolution."


@pytest.mark.parametrize("as_text", [False, True])
def test_structured_prompt_keeps_its_order_and_takes_the_requests_shape(as_text):
    prompt = {"z": "é", "fps": 1, "aspect_ratio": "1,1", "a": 1}
    sent = json.dumps(prompt) if as_text else prompt
    assert recipe(prompt=sent, **TEMPLATES).prompt == (
        '{"z": "\\u00e9", "fps": 24.0, "aspect_ratio": "16,9", "a": 1, "duration": "7s", '
        '"resolution": {"H": 720, "W": 1280}}'
    )
    assert list(json.loads(recipe(prompt=sent, num_frames=1).prompt)) == [
        "z",
        "aspect_ratio",
        "a",
        "resolution",
    ]


def test_text_that_only_looks_like_json_stays_text():
    assert recipe(prompt="{a cat}").prompt == "{a cat}"


def test_only_an_input_video_brings_the_system_prompt_by_default():
    image, video = recipe(input=IMAGE), recipe(input=VIDEO)
    assert (image.condition_frame_indexes_vision, image.input_frames) == ((0,), 1)
    assert (video.condition_frame_indexes_vision, video.input_frames) == ((0, 1), 5)
    assert image.system_prompt is None and "generate videos" in video.system_prompt
    assert recipe(input=VIDEO, use_system_prompt=False).system_prompt is None
    assert "generate images" in recipe(num_frames=1, use_system_prompt=True).system_prompt


@pytest.mark.parametrize(
    ("card", "fields", "words"),
    [
        (NANO, dict(size="4096x4096"), "786,432 video tokens"),
        (NANO, dict(input="cat.png"), "POST /uploads"),
        (NANO, dict(input=IMAGE, num_frames=1), "takes none"),
        (NANO, dict(input=VIDEO, num_frames=5), "raise num_frames from 5"),
        (NANO, dict(input=VIDEO, condition_frame_indexes_vision=[48]), "0 to 47"),
        (NANO, dict(generate_sound=True, num_frames=1), "has no sound"),
        (NANO, dict(generate_sound=True, fps=1), "limit of 120 s"),
        (EDGE, dict(generate_sound=True), "Cosmos3-Edge makes no sound"),
        (NANO, dict(speedup="fp8,none"), "'none', or one or more of"),
        (NANO, dict(true_cfg_scale=4), "did you mean guidance_scale"),
        (NANO, dict(prompt='{"a": NaN}'), "prompt.a: NaN"),
    ],
)
def test_refusal_names_the_cause(card, fields, words):
    with pytest.raises(InvalidRequest) as refusal:
        recipe(card, **fields)
    assert words in refusal.value.message


@pytest.mark.parametrize(
    "fields",
    [
        dict(flow_shift=3, schedule="checkpoint"),
        dict(system_prompt="Be brief", use_system_prompt=False),
        dict(condition_frame_indexes_vision=[0], input=IMAGE),
        dict(sound_duration=2, generate_sound=False),
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_field_without_effect_gets_a_warning(fields):
    (warning,) = recipe(**fields).warnings
    assert warning.startswith(f"{next(iter(fields))} has no effect")


def test_a_system_prompt_of_ones_own_is_used():
    assert recipe(system_prompt="Be brief").system_prompt == "Be brief"


def test_without_a_card_only_the_impossible_is_refused():
    check_without_card(JobRequest(prompt="a", num_frames=2001))  # fits at a small default size
    check_without_card(JobRequest(prompt="a", size="4096x4096"))  # or at a short default length
    check_without_card(JobRequest(prompt="a", input=VIDEO, condition_frame_indexes_vision=[60]))
    with pytest.raises(InvalidRequest, match="video tokens"):
        check_without_card(JobRequest(prompt="a", size="4096x4096", num_frames=33))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.integers(0, 40) | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=4,
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from(list(JobRequest.model_fields)), JSON, max_size=2))
def test_any_json_is_refused_or_gives_a_recipe_that_survives_storage(fields):
    try:
        made = recipe(**fields)
    except InvalidRequest as refusal:
        assert any(name in refusal.message for name in fields)
    else:
        assert Recipe.model_validate_json(made.model_dump_json()) == made
