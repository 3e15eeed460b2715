"""What a request with `views` resolves to, what it costs, and what is refused before it runs."""

import pytest

from reelq.spec import cost
from reelq.spec.driving import CAMERAS
from reelq.spec.errors import InvalidRequest
from reelq.spec.layout import Layout
from reelq.spec.memory import GIB, Footprint
from reelq.spec.models import describe
from reelq.spec.mosaic import Mosaic
from reelq.spec.presets import RANDOM_MODELS
from reelq.spec.recipe import Recipe
from reelq.spec.request import parse_request
from reelq.spec.resolve import check_without_card, resolve
from reelq.spec.upload import Source
from reelq.worker.ranks.allowances import screened_texts

TRANSFER, SIM = RANDOM_MODELS["random:transfer-auto"], RANDOM_MODELS["random:sim-auto"]
IMAGE, VIDEO = "image_" + "0" * 32, "video_" + "0" * 32
CONTROL = Source(1920, 1080, 201, 30)
FRONT, RIGHT = CAMERAS[:2]


def request_of(cameras=(FRONT, RIGHT), first=None, second=None, **fields):
    views = [{"camera": camera, "control": VIDEO} for camera in cameras]
    for view, changes in zip(views, (first, second), strict=False):
        view.update(changes or {})
    return parse_request({"prompt": "Rain at dusk.", "views": views} | fields)


def recipe_of(card=TRANSFER, control=CONTROL, other=None, **fields):
    """`other` describes the second camera's control, if it differs."""
    request = request_of(**fields)
    sources = {
        name: control if upload == VIDEO else Source(1920, 1080)
        for name, upload in request.inputs.items()
    }
    return resolve(request, card, sources | ({"views.1.control": other} if other else {}))


def on_h100s(card, layout):
    capacity = Footprint(card, layout, "bfloat16", hopper=True).capacity("H100", 78 * GIB)
    return card.model_copy(update={"capacity": capacity})


def test_the_controls_set_the_clip_and_each_camera_gets_its_own_prompt():
    recipe = recipe_of(second={"prompt": "A bus"}, negative_prompt="Blur")
    assert (recipe.shape, recipe.fps, recipe.guidance_scale) == ((832, 480, 201), 30, 3)
    assert recipe.warnings == () and Recipe(**recipe.model_dump(mode="json")) == recipe
    stated = "The video is 6.0 seconds long and is of 30 FPS. This video is of 480x832 resolution."
    front, right = recipe.prompts
    assert "2 vehicle-mounted cameras: front wide-angle camera (forward-facing" in right
    assert f"Rain at dusk. {stated} Follow the wsm" in front and "is facing forward" in front
    assert f"A bus. {stated}" in right and "is facing right" in right
    assert recipe.negative_prompt == f"Blur. {stated}"
    assert recipe_of(negative_prompt=recipe.negative_prompt).negative_prompt.count(stated) == 1
    assert screened_texts(recipe)[1:] == ("Rain at dusk.", "A bus")

    (lone,) = recipe_of(SIM, cameras=[FRONT]).prompts
    assert "1 vehicle-mounted camera: " in lone and lone.endswith(stated)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(card=RANDOM_MODELS["random:nano"]), "views: random:nano makes one camera"),
        (dict(card=RANDOM_MODELS["random:sim-transfer"]), "makes one camera"),
        (dict(views=None), "views: random:transfer-auto only follows"),
        (dict(views=None, card=SIM), "views: random:sim-auto only follows"),
        (dict(cameras=[FRONT, "roof"]), f"views.1.camera: roof is not .* use {FRONT}, "),
        (dict(cameras=["front_wide_120fov"]), f"did you mean {FRONT}"),
        (dict(second={"control": IMAGE}), f"views.1.control: that of {RIGHT} is an image"),
        (dict(other=Source(1920, 1080, 200, 30)), f"{FRONT} 201, {RIGHT} 200. .* to 200 or less"),
        (dict(other=Source(1920, 1080, 201, 24)), f"{RIGHT} runs at 24 fps"),
        (dict(other=Source(640, 480, 201, 30), match_input=True), f"{RIGHT} 640x480"),
        (dict(control=Source(1920, 1080, 900, 30)), "set num_frames"),
        (dict(first={"input": IMAGE}), f"{RIGHT} lack"),
        (dict(first={"input": VIDEO}, card=SIM), f"{RIGHT} lack"),
        (dict(first={"input": IMAGE}, second={"input": VIDEO}), "all of one kind"),
        (dict(first={"input": VIDEO}, condition_frame_indexes_vision=[0]), "leave this out"),
        (dict(generate_sound=True), "generate_sound"),
        (dict(num_video_frames_per_chunk=93), "num_video_frames_per_chunk"),
        (dict(kv_cache_inference_size=5), "this is for a causal model"),
        (dict(card=SIM, kv_cache_inference_size=6), "use 5, 8 and so on"),
        (dict(card=SIM, attention_sink_size=0), "use 1, 4, 7"),
        (dict(card=SIM, guidance_scale=3), "has no guidance"),
    ],
)
def test_a_request_that_cannot_run_is_refused_by_name(fields, message):
    with pytest.raises(InvalidRequest, match=message):
        recipe_of(**fields)


def test_num_frames_takes_the_start_of_unequal_controls_and_the_untrained_is_warned_of():
    assert recipe_of(other=Source(1920, 1080, 150, 30), num_frames=100).num_frames == 100
    warnings = recipe_of(control=Source(64, 64, 900, 10), num_frames=401, size="256p").warnings
    assert [warning.split()[0] for warning in warnings] == ["num_frames", "fps", "size"]


def test_without_a_card_only_what_neither_model_takes_is_refused():
    check_without_card(request_of(guidance_scale=3))
    check_without_card(request_of(num_frames=3001))
    with pytest.raises(InvalidRequest, match="roof is not a camera"):
        check_without_card(request_of(cameras=["roof"]))


@pytest.mark.parametrize("card", [TRANSFER, SIM], ids=["transfer", "sim"])
def test_one_gpu_admits_seven_cameras_at_480p_and_eleven_at_720p_need_several(card):
    one, four = on_h100s(card, Layout()), on_h100s(card, Layout(ulysses=4))
    assert recipe_of(one, cameras=CAMERAS[:7]).warnings == ()
    assert recipe_of(four, cameras=CAMERAS, size="720p").warnings == ()
    with pytest.raises(InvalidRequest, match=r"views: .* 11 camera.* more GPUs"):
        recipe_of(one, cameras=CAMERAS, size="720p")


def test_a_step_costs_each_cameras_own_pass_and_what_it_sees_of_the_others():
    model, tokens = TRANSFER.architecture, 51 * 390
    one, seven = (cost.step_flops(model, recipe_of(cameras=CAMERAS[:count])) for count in (1, 7))
    assert one == 2 * cost.pass_flops(model, 2 * tokens)
    pairs_of_frames = 1 + 2 + 3 + 4 * 48
    across = 2 * 7 * 6 * pairs_of_frames * cost.attention_flops(model, 390, 390)
    assert seven == pytest.approx(7 * one + across)


def test_the_models_list_their_cameras():
    for card in TRANSFER, SIM:
        model = describe("default", card, 1, 1)
        assert (model.modes, model.cameras) == (["views"], list(CAMERAS))


def test_the_cameras_side_by_side_stay_within_a_screen():
    sizes = [Mosaic.of(count, (1280, 720)).size for count in (1, 3, 7, 11)]
    assert sizes == [(1280, 720), (1920, 360), (2560, 720), (2560, 1080)]
