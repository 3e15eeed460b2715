"""What a request to a causal model becomes, and what is refused before any GPU time."""

import json

import pytest

from reelq.spec.admission import size_of_job
from reelq.spec.cost import flops
from reelq.spec.errors import InvalidRequest
from reelq.spec.geometry import Geometry
from reelq.spec.layout import Layout
from reelq.spec.memory import GIB, Footprint
from reelq.spec.models import describe
from reelq.spec.presets import RANDOM_MODELS
from reelq.spec.request import MAX_BODY_BYTES, parse_request
from reelq.spec.resolve import check_without_card, resolve
from support.causal import action_rows, recipe_for, request_for
from support.engines import IMAGE, VIDEO

TRANSFER, BIMANUAL = RANDOM_MODELS["random:sim-transfer"], RANDOM_MODELS["random:sim-bimanual"]
HD = dict(source=(1920, 1080), size=None)
STILL = [0.0, 0, 0, 1, 0, 0, 0, 1, 0]
TURNING = [0.0, 0, 0, 0.6, 0.8, 0, -0.8, 0.6, 0]


def test_a_transfer_stretches_its_control_and_states_the_whole_length():
    recipe = recipe_for(TRANSFER, 122, **HD, fps=29.97)
    assert (recipe.shape, recipe.steps, recipe.warnings) == ((832, 480, 122), 32 * 4, ())
    assert (recipe.kv_cache_inference_size, recipe.attention_sink_size) == (30, 3)
    assert recipe.prompt.endswith(
        "is 4.1 seconds long and is of 30 FPS. This video is of 480x832 resolution."
    )
    geometry = Geometry.of(recipe)
    assert (geometry.scale, geometry.offset) == ((832 / 1920, 480 / 1080), (0, 0))
    assert [recipe.chunk(number).length for number in (0, 1, 31)] == [1, 4, 1]


def test_a_picture_of_another_shape_needs_a_size_or_match_input():
    wide = dict(source=(1242, 375), size=None)
    with pytest.raises(InvalidRequest, match=r"by 91%; set match_input .* such as 1152x352"):
        recipe_for(TRANSFER, 9, **wide)
    assert recipe_for(TRANSFER, 9, **wide, match_input=True).width == 832
    assert "stretches" in recipe_for(TRANSFER, 9, **wide | {"size": "832x480"}).warnings[0]


def test_a_minute_of_actions_fits_a_request_and_an_image_is_never_enlarged():
    assert (
        len(json.dumps(request_for("bimanual", 1801, action=[[-1 / 3e5] * 59] * 1800)))
        < MAX_BODY_BYTES
    )
    recipe = recipe_for(BIMANUAL, 1801, source=(640, 360), size=None)
    assert (recipe.shape, recipe.fps, recipe.warnings) == ((640, 352, 1801), 30, ())
    assert (recipe.prompt, recipe.system_prompt) == ("Fold the towel.", None)


def camera(*rows):
    return dict(action=[row + [0.0] * 50 for row in rows], domain_names=["camera_pose"])


@pytest.mark.parametrize(
    ("card", "fields", "message"),
    [
        (TRANSFER, dict(controls=None), "controls: .* exactly one of edge, blur, depth, seg"),
        (TRANSFER, dict(controls={"wsm": {"input": VIDEO}}), "exactly one"),
        (TRANSFER, dict(controls={"edge": {}, "blur": {}}, input=VIDEO), "exactly one"),
        (TRANSFER, dict(input=VIDEO, num_first_chunk_conditional_frames=1), "no given frames"),
        (TRANSFER, dict(guidance_scale=3), "guidance_scale: .* no guidance"),
        (TRANSFER, dict(control_guidance=1.5), "control_guidance: .* no guidance"),
        (TRANSFER, dict(speedup="fast,sparse"), "cannot use sparse"),
        (TRANSFER, dict(generate_sound=True), "no sound"),
        (TRANSFER, dict(kv_cache_inference_size=3), "attention_sink_size: 3 leaves no room"),
        (BIMANUAL, dict(action_mode="policy"), "use forward_dynamics"),
        (BIMANUAL, dict(action=[[0.0] * 29] * 8), "row 0 has 29 values"),
        (BIMANUAL, dict(domain_names=["camera_pose"]), "in column 9, which camera_pose does not"),
        (BIMANUAL, dict(domain_names=["av"]), '"av" is not a domain'),
        (BIMANUAL, dict(domain_names=["hand_pose"] * 2), "2 names do not match the 8 actions"),
        (BIMANUAL, dict(domain_name="hand_pose"), "not both"),
        (BIMANUAL, camera([250.0, *STILL[1:]]), "column 0 is mostly far outside"),
        (BIMANUAL, camera(TURNING) | {"action_space": "normalized_unified_v1"}, "real units"),
        (BIMANUAL, dict(match_input=True), "match_input"),
    ],
)
def test_what_a_model_cannot_do_is_refused(card, fields, message):
    with pytest.raises(InvalidRequest, match=message):
        recipe_for(card, 9, **fields)


def test_only_a_causal_model_takes_its_fields_and_a_pool_without_a_model_may_get_one():
    request = parse_request(request_for("transfer", 9, kv_cache_inference_size=8))
    with pytest.raises(InvalidRequest, match="kv_cache_inference_size: this is for a causal"):
        resolve(request, RANDOM_MODELS["random:nano"])
    check_without_card(request)
    rows = dict(action=action_rows(["agibotworld"] * 4), input=IMAGE)
    check_without_card(parse_request(dict(prompt="", action_mode="forward_dynamics", **rows)))


def test_fast_and_a_pools_default_mean_what_the_model_can_use():
    assert recipe_for(TRANSFER, 9, speedup="fast").speedup == ("fp8", "fp8_attention")
    assert recipe_for(TRANSFER.model_copy(update={"speedup": "cache"}), 9).speedup == "none"


def test_memory_follows_the_window_and_work_the_length():
    capacity = Footprint(TRANSFER, Layout(), "bfloat16").capacity("1 x H100", 78 * GIB)
    card = TRANSFER.model_copy(update={"capacity": capacity})
    short, long = (recipe_for(card, frames, **HD) for frames in (2001, 4001))
    assert size_of_job(card.architecture, short) == size_of_job(card.architecture, long)
    assert flops(long, card) / flops(short, card) == pytest.approx(2, rel=0.02)
    with pytest.raises(InvalidRequest, match=r"500 latent frames of history needs about 5\d"):
        recipe_for(card, 2001, **HD, kv_cache_inference_size=0)


def test_each_model_lists_its_one_mode():
    transfer, bimanual = (describe("default", card, 1, 1) for card in (TRANSFER, BIMANUAL))
    assert (transfer.modes, transfer.domains) == (["transfer"], [])
    assert bimanual.modes == ["forward_dynamics"] and "abc_yam" in bimanual.domains
    assert bimanual.defaults["kv_cache_inference_size"] == 64
