"""What a request with actions resolves to, what is refused, and what gets a warning."""

import dataclasses
import json

import numpy as np
import pytest

from reelq.jobs.queue.new_jobs import forecast
from reelq.spec.actions import DOMAINS
from reelq.spec.architecture import DistilledConfig
from reelq.spec.card import ModelCard
from reelq.spec.errors import InvalidRequest
from reelq.spec.presets import RANDOM_MODELS
from reelq.spec.recipe import Recipe
from reelq.spec.request import parse_request
from reelq.spec.resolve import resolve
from reelq.spec.upload import Source
from support.actions import rows
from support.engines import IMAGE, VIDEO

NANO = RANDOM_MODELS["random:nano"]
FORWARD = dict(action_mode="forward_dynamics", input=IMAGE, action=rows(16))
INVERSE = dict(action_mode="inverse_dynamics", input=VIDEO)
POLICY = dict(action_mode="policy", input=IMAGE)
STATS = {"q01": [-0.02] * 10, "q99": [0.02] * 10}
RAW_DROID = [[0.004, -0.01, 0.002, 1, 0, 0, 0, 1, 0, 1]] * 16


def recipe(fields, card=NANO, source=(832, 480, 33, 24), **more):
    request = parse_request({"prompt": "Pick up the cup", "domain_name": "umi"} | fields | more)
    return resolve(request, card, {"input": Source(*source)})


def nano_with(**changes):
    return NANO.model_copy(update={"architecture": NANO.architecture.model_copy(update=changes)})


def test_defaults_are_those_of_nvidias_framework():
    made = recipe(INVERSE, RANDOM_MODELS["random:edge"])
    assert (made.num_inference_steps, made.guidance_scale, made.flow_shift) == (30, 1, 10)
    assert (made.shape, made.chunk_shape, made.steps) == ((832, 480, 33), (832, 480, 17), 60)
    assert (made.system_prompt, made.warnings) == (None, ())
    assert Recipe.model_validate_json(made.model_dump_json()) == made


@pytest.mark.parametrize("name", DOMAINS)
def test_every_domain_resolves_with_its_width(name):
    made = recipe(FORWARD, domain_name=name.upper(), action=rows(16, name)).actions
    assert (made.domain_name, made.width) == (name, len(made.given[0]))


def test_the_frameworks_newer_domains_are_known():
    assert [DOMAINS[name][:2] for name in ("robocasa", "so101-molmo-midtrain-15hz")] == [
        (30, 10),
        (25, 10),
    ]
    assert recipe(FORWARD, domain_name="robocasa", action=[[0.5] * 15]).actions.width == 15


def test_domains_are_those_of_diffusers():
    from diffusers.pipelines.cosmos import pipeline_cosmos3_omni as theirs

    for name, width in theirs._EMBODIMENT_TO_RAW_ACTION_DIM.items():
        assert DOMAINS[name][:2] == (theirs._EMBODIMENT_TO_DOMAIN_ID[name], width)


@pytest.mark.parametrize(
    ("source", "size", "canvas", "frame"),
    [
        ((1920, 1080), "480p", (832, 480), (832, 464)),
        ((640, 540), "480p", (736, 544), (640, 528)),
        ((224, 224), "256p", (256, 256), (224, 224)),
        ((720, 1280), "704p", (704, 1280), (704, 1248)),
    ],
)
def test_the_input_keeps_its_shape_and_is_never_enlarged(source, size, canvas, frame):
    made = recipe(POLICY, source=source, size=size)
    assert (made.actions.canvas, made.shape[:2]) == (canvas, frame)
    assert json.loads(made.prompt)["resolution"] == {"H": canvas[1], "W": canvas[0]}


def test_a_prompt_that_is_json_already_is_not_wrapped():
    caption = json.loads(recipe(POLICY, prompt={"actions": [{"description": "Wave"}]}).prompt)
    assert (caption["actions"], caption["fps"]) == ([{"description": "Wave"}], 24)


def test_cost_and_steps_grow_with_the_chunks_and_memory_does_not():
    requests = (POLICY | dict(prompt="Go", domain_name="umi", num_chunks=n) for n in (1, 10))
    one, ten = (
        forecast(parse_request(each), NANO, {"input": Source(832, 480)}) for each in requests
    )
    assert ten == dataclasses.replace(one, work=pytest.approx(10 * one.work), steps=300)


@pytest.mark.parametrize(
    ("fields", "more", "words"),
    [
        (FORWARD, dict(action=rows(16, "av")), "row 0 has 9 values, and umi takes 10"),
        (FORWARD, dict(action=[*rows(3), [0.5]]), "row 3 has 1 values"),
        (FORWARD, dict(action=[[0.5] * 8], domain_name="droid_lerobot"), "set raw_action_dim"),
        (FORWARD, dict(action=[[float("nan")] * 10]), "action.0.0: NaN is not a finite"),
        (FORWARD, dict(action=[[1e39] * 10]), "action.0.0"),
        (FORWARD, dict(action=[[True] * 10]), "action.0.0"),
        (FORWARD, dict(action=[[1e7] * 10]), "check the units"),
        (FORWARD, dict(action=RAW_DROID), "its motion is at most 0.01"),
        (FORWARD, dict(action=[[0.2, 0, 0, 0.8, 0.6, 0, -0.6, 0.8, 0, 1]]), "a true rotation"),
        (FORWARD, dict(action=[[256, 300]] * 16, domain_name="pusht"), "column 1 reaches 300"),
        (FORWARD, dict(action=[[90] * 9] * 16, domain_name="av"), "av takes metres and radians"),
        (FORWARD, dict(action_stats=STATS), "under them, column 0 of action reaches 49"),
        (FORWARD, dict(action_stats="dataset"), 'is neither "none" nor'),
        (FORWARD, dict(action_stats={"q01": [0]}), "action_stats.q99: this is required"),
        (POLICY, dict(state=[0.5] * 10), "state: random:nano takes none"),
        (FORWARD, dict(action=[]), "action: []"),
        (FORWARD, dict(action=None), "needs the actions"),
        (FORWARD, dict(action=[[0.0] * 59] * 2034), "the limit is 120,000"),
        (FORWARD, dict(num_chunks=2), "fill only 1 chunk"),
        (POLICY, dict(domain_name="ur5"), "is not a domain; use one of av, camera_pose"),
        (POLICY, dict(domain_name=None), "action_mode needs one"),
        (POLICY, dict(action_mode=None), "domain_name: this needs an action_mode"),
        (POLICY, dict(input=None), "needs an image or video"),
        (POLICY, dict(raw_action_dim=8), "umi takes 10 values, not 8"),
        (POLICY, dict(action_chunk_size=10), "multiple of 4"),
        (POLICY, dict(size="832x480"), "is not a tier"),
        (POLICY, dict(num_chunks=626), "over the limit of 10,000"),
        (POLICY, dict(num_chunks=2, num_frames=17), "make 33 frames, not 17"),
        (POLICY, dict(generate_sound=True), "has no sound"),
        (POLICY, dict(source=(4000, 20)), "each side needs 16 pixels"),
        (POLICY, dict(action_stats={"q01": [0], "q99": [1]}), "these have 1 values"),
        (POLICY, dict(action_stats={"q01": [1], "q99": [0]}), "q01 above q99 in column 0"),
        (POLICY, dict(card=nano_with(scheduler=DistilledConfig(t_list=[1]))), "distilled"),
        (INVERSE, dict(input=IMAGE), "needs a video"),
        (INVERSE, dict(source=(64, 64, 1)), "two frames or more"),
        (INVERSE, dict(source=(64, 64, None)), "upload it again"),
        (INVERSE, dict(num_chunks=3), "the 32 actions of the input video fill only 2"),
    ],
)
def test_refusal_names_the_cause(fields, more, words):
    with pytest.raises(InvalidRequest) as refusal:
        recipe(fields, **more)
    assert words in refusal.value.message


def test_a_card_from_before_actions_loads_and_has_none():
    stored = NANO.model_dump(mode="json", exclude={"action_stats"})
    for key in ("action_gen", "action_dim", "num_embodiment_domains"):
        del stored["architecture"]["transformer"][key]
    with pytest.raises(InvalidRequest, match="random:nano has no action weights"):
        recipe(POLICY, ModelCard.model_validate(stored))


@pytest.mark.parametrize(
    ("fields", "more", "frames", "words"),
    [
        (FORWARD, dict(action=rows(20)), 21, "12 short of filling its last chunk"),
        (FORWARD, dict(action=rows(32), num_chunks=1), 17, "to the first 16 actions"),
        (INVERSE, dict(num_frames=17), 17, "num_frames cuts the input video"),
        (INVERSE, dict(source=(64, 64, 10, 24)), 10, "the input video is 7 short"),
        (INVERSE, dict(source=(64, 64, 17, 10), fps=24), 17, "the input video runs at 10"),
        (POLICY, dict(action=rows(16)), 17, "action has no effect"),
    ],
)
def test_nothing_doubtful_passes_silently(fields, more, frames, words):
    made = recipe(fields, **more)
    (warning,) = made.warnings
    assert words in warning and made.num_frames == frames


def test_usual_values_get_no_warning():
    driving = [[-0.07, -0.02, 3.2, 1, 0, 0.02, 0, 1, 0]] * 16
    assert not recipe(FORWARD, action=driving, domain_name="av").warnings
    assert not recipe(
        FORWARD, action=(0.02 * np.array(rows(16))).tolist(), action_stats=STATS
    ).warnings


def test_statistics_come_from_the_request_or_else_the_checkpoint():
    two_arms = {"q01": [-1] * 10 + [-5] * 10, "q99": [3] * 20, "mean": [0] * 20}
    for own in (STATS, {"umi": STATS}):
        card = ModelCard.model_validate(NANO.model_dump() | {"action_stats": own})
        assert recipe(POLICY, card).actions.stats.model_dump() == STATS
        assert recipe(POLICY, card, action_stats=two_arms).actions.stats.q01 == [-1] * 10
    assert recipe(POLICY, card, domain_name="fractal").actions.stats is None


def test_none_sends_actions_as_they_are_whatever_the_checkpoint_has():
    card = ModelCard.model_validate(NANO.model_dump() | {"action_stats": STATS})
    made = recipe(FORWARD, card, action=RAW_DROID, action_stats="none")
    assert (made.actions.in_model_units(made.actions.given), made.warnings) == (RAW_DROID, ())


def test_a_declared_raw_domain_may_have_any_units():
    arm = {"domains": {"arm": {"id": 30, "width": 6, "raw": True}}}
    card, degrees = ModelCard.model_validate(NANO.model_dump() | arm), [[90.0] * 6] * 16
    assert recipe(FORWARD, card, domain_name="arm", action=degrees).actions.given == degrees


def test_statistics_may_be_padded_with_zeros_and_nothing_else():
    padded = {name: values + [0] * 22 for name, values in STATS.items()}
    assert recipe(POLICY, action_stats=padded).actions.stats.model_dump() == STATS
    with pytest.raises(InvalidRequest, match="these have 10 values, and av takes 9"):
        recipe(POLICY, action_stats=padded, domain_name="av")


def test_a_flat_column_takes_its_extremes_or_is_named():
    flat = {"q01": [-1, 0], "q99": [1, 0]}
    still, moving = [[0.5, 1e-7]] * 16, [[0.5, 0]] * 15 + [[9, 0.2]]

    def last_row(action, stats):
        made = recipe(FORWARD, domain_name="pusht", action=action, action_stats=stats).actions
        return made.in_model_units(made.given)[-1]

    assert last_row(still, flat) == [0.5, -1]
    assert last_row(moving, flat | {"min": [-9, 0], "max": [9, 0.2]}) == [9, 1]
    with pytest.raises(InvalidRequest, match="q01 and q99 of column 1 are both 0"):
        last_row(moving, flat)


def test_an_episode_over_the_limits_is_taken_if_its_start_is_asked_for():
    episode = rows(4100)
    assert recipe(FORWARD, action=episode, num_chunks=2).actions.given == episode[:32]
    assert recipe(FORWARD, action=episode, num_frames=101).actions.given == episode[:100]


@pytest.mark.parametrize(
    ("model", "source", "canvas"),
    [
        ("nano", (96, 96), (256, 256)),
        ("nano", (640, 480), (736, 544)),
        ("nano", (1920, 1080), (1280, 720)),
        ("edge", (1920, 1080), (832, 480)),
    ],
)
def test_the_input_picks_the_tier(model, source, canvas):
    assert recipe(POLICY, RANDOM_MODELS[f"random:{model}"], source).actions.canvas == canvas


def test_a_plain_caption_is_that_of_nvidias_server():
    assert recipe(POLICY, format_prompt_as_json=False, fps=10).prompt == (
        "Pick up the cup. This video is captured from a first-person perspective looking at the "
        "scene. The video is 1.0 seconds long and is of 10 FPS. "
        "This video is of 480x832 resolution."
    )


def test_libero_takes_its_width_from_the_actions():
    assert recipe(FORWARD, domain_name="libero", action=[[0.5] * 7] * 16).actions.width == 7
    assert recipe(POLICY, domain_name="libero").actions.width == 10
