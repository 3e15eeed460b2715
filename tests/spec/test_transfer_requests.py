"""What a request with controls or chunks resolves to, what it costs, and what is refused."""

import json

import pytest

from reelq.engine.checkpoint.source import describe
from reelq.spec import cost
from reelq.spec.admission import size_of_job
from reelq.spec.architecture import DistilledConfig
from reelq.spec.card import Capacity
from reelq.spec.errors import CannotServe, InvalidRequest
from reelq.spec.presets import RANDOM_MODELS
from reelq.spec.request import parse_request
from reelq.spec.resolve import resolve
from reelq.spec.upload import Source
from support.engines import IMAGE, VIDEO
from support.transfer import given

NANO, EDGE = RANDOM_MODELS["random:nano"], RANDOM_MODELS["random:edge"]
DASHCAM = Source(1920, 1080, 200, 30)


def recipe_of(card=NANO, sources=None, **fields):
    request = parse_request({"prompt": "Snow"} | fields)
    return resolve(request, card, dict.fromkeys(request.inputs, DASHCAM) | (sources or {}))


@pytest.mark.parametrize(
    ("controls", "expected"),
    [
        (given(edge=1), (3, 1.5, 200, 93, 30)),
        (given(blur=1), (3, 1.5, 200, 93, 30)),
        (given(depth=1), (3, 1.5, 200, 93, 30)),
        (given(seg=1), (3, 2, 200, 93, 30)),
        (given(wsm=1), (1, 3, 200, 101, 30)),
        (given(wsm=1, edge=1), (6, 1, 200, 93, 30)),
    ],
)
def test_each_control_has_its_published_defaults(controls, expected):
    made = recipe_of(controls=controls)
    guidance = made.guidance_scale, made.transfer.guidance
    assert (*guidance, made.num_frames, made.chunk_frames, made.fps) == expected
    assert (made.width, made.height, made.flow_shift, made.chunk_overlap) == (1280, 720, 10, 1)


def test_controls_are_ordered_weighted_and_named_in_the_prompt():
    made = recipe_of(input=VIDEO, controls=given(seg=3) | {"edge": {}}, negative_prompt="Rain")
    assert [(c.hint, c.weight, c.preset) for c in made.controls] == [
        ("edge", 0.25, "medium"),
        ("seg", 0.75, None),
    ]
    stated = "The video is 3.1 seconds long and is of 30 FPS. This video is of 720x1280 resolution."
    assert made.prompt.startswith(f"Snow. {stated} Follow the edge, seg control video precisely")
    assert (made.negative_prompt, made.warnings) == (f"Rain. {stated}", ())
    assert "control signals" in made.system_prompt and "input" not in made.inputs

    switches = ("use_duration_template", "use_resolution_template", "use_system_prompt")
    off = dict.fromkeys((*switches, "emphasize_control_in_prompt"), False)
    bare = recipe_of(controls=given(seg=1), **off)
    assert (bare.prompt, bare.system_prompt) == ("Snow", None)
    structured = recipe_of(prompt={"subjects": []}, controls=given(seg=1), **off).prompt
    assert json.loads(structured)["aspect_ratio"] == "16,9"


@pytest.mark.parametrize(
    ("fields", "size"),
    [
        ({"size": "480p"}, (480, 832)),
        ({"size": "480p", "aspect_ratio": "1:1"}, (640, 640)),
        ({"size": "320x160"}, (320, 160)),
    ],
)
def test_a_tier_takes_the_shape_of_the_source(fields, size):
    made = recipe_of(
        sources={"control_seg": Source(1080, 1920, 9, 24)}, controls=given(seg=1), **fields
    )
    assert (made.width, made.height) == size


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        (dict(controls=given(seg=1), num_frames=300), "num_frames is 200, not 300"),
        (dict(controls=given(seg=1), fps=15), "plays at 0.5 times its speed"),
        (
            dict(controls=given(seg=1, depth=1), sources={"control_seg": Source(16, 9, 197, 30)}),
            "controls.depth is cut from 200 to 197 frames",
        ),
        (dict(controls={"edge": {"input": VIDEO, "preset": "low"}}), "preset has no effect"),
        (dict(controls=given(seg=1), input=VIDEO), "input gives only the clip's shape"),
        (dict(num_conditional_frames=5), "num_conditional_frames has no effect"),
        (dict(crf=0), "crf 0 gives H.264 in the High 4:4:4 profile"),
        (dict(lossless=True), "many players"),
    ],
)
def test_what_may_surprise_is_warned_of(fields, warning):
    (only,) = recipe_of(**fields).warnings
    assert warning in only


DISTILLED = DistilledConfig.model_construct(t_list=(1.0, 0.5))
FOUR_STEP = NANO.model_copy(
    update={"architecture": NANO.architecture.model_copy(update={"scheduler": DISTILLED})}
)
SEG = dict(controls=given(seg=1))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (SEG | dict(card=EDGE), "not trained for transfer"),
        (SEG | dict(card=FOUR_STEP), "is distilled"),
        (SEG | dict(generate_sound=True), "has no sound"),
        (SEG | dict(num_frames=1), "makes a video"),
        (SEG | dict(input=IMAGE), "must be a video"),
        (SEG | dict(input=VIDEO, action_mode="policy", domain_name="av"), "takes none"),
        (SEG | dict(num_conditional_frames=93), "leaves nothing of a chunk"),
        (SEG | dict(num_first_chunk_conditional_frames=1), "needs a video as input"),
        (SEG | dict(num_video_frames_per_chunk=301), "video tokens"),
        (
            SEG | dict(sources={"control_seg": Source(16, 9, 30_000, 24)}),
            "over the limit of 20,001",
        ),
        (SEG | dict(sources={"control_seg": Source(16, 9, None)}), "upload it again"),
        (dict(controls=given(seg=0)), "every weight is 0"),
        (dict(controls={"depth": {}}, input=VIDEO), "only edge and blur can be derived"),
        (dict(controls={"edge": {}}), "to derive it from"),
        (dict(controls={"edge": {"input": IMAGE}}), "a control is a video"),
        (dict(controls={"edge": {"input": "edge.mp4"}}), "controls.edge.input: .* POST /uploads"),
        (dict(controls={"edge": {"control_path": "a"}}), "a control has input, weight, preset"),
        (dict(controls={"canny": {}}), "controls.canny: .*'edge', 'blur'"),
        (dict(edge=True), "did you mean controls"),
        (dict(sound_duration=2), "needs generate_sound"),
        (dict(control_guidance=2), "needs controls"),
        (dict(size="256p", num_frames=2005), "chain chunks with num_video_frames_per_chunk"),
        (
            dict(num_video_frames_per_chunk=93, generate_sound=True),
            "a chain of chunks has no sound",
        ),
    ],
)
def test_what_cannot_run_is_refused_with_its_cause(fields, cause):
    with pytest.raises(InvalidRequest, match=cause):
        recipe_of(**fields)


def test_a_long_clip_needs_the_memory_of_one_chunk_and_the_work_of_all():
    one = recipe_of(num_frames=93, num_video_frames_per_chunk=93)
    many = recipe_of(num_frames=5 + 88 * 200, num_video_frames_per_chunk=93)
    assert (one.chunk_frames, many.num_chunks, many.steps) == (None, 200, 200 * 35)
    assert size_of_job(NANO.architecture, many) == size_of_job(NANO.architecture, one)
    assert cost.flops(many, NANO) == pytest.approx(200 * cost.flops(one, NANO))


def test_a_step_is_three_passes_of_which_two_are_twice_as_long():
    model, made = NANO.architecture, recipe_of(**SEG)
    tokens = model.video_tokens(1280, 720, 93)
    passes = 2 * cost.pass_flops(model, 2 * tokens) + cost.pass_flops(model, tokens)
    assert (cost.step_flops(model, made), size_of_job(model, made).tokens) == (passes, 2 * tokens)

    room = Capacity(replica="r", memory=tokens, reserved=0, bytes_per_token=0.8, bytes_per_pixel=0)
    small = NANO.model_copy(update={"capacity": room})
    assert recipe_of(small, num_frames=93).warnings == ()
    with pytest.raises(InvalidRequest, match="or lower num_video_frames_per_chunk"):
        recipe_of(small, **SEG)


@pytest.mark.parametrize("database", ["sqlite"])
def test_the_older_causal_checkpoints_are_refused_by_name(queue, tmp_path):
    with pytest.raises(InvalidRequest, match="one of NVIDIA's older causal checkpoints"):
        queue.submit(model="nvidia/CosmosDreams")
    (tmp_path / "model_index.json").write_text('{"_class_name": "CosmosDreamsPipeline"}')
    with pytest.raises(CannotServe, match="one of NVIDIA's older causal checkpoints"):
        describe(str(tmp_path))


@pytest.mark.parametrize(
    ("hint", "pixels", "format", "conversion"),
    [
        ("depth", "grey_in_color", None, None),
        ("depth", "one_channel", None, None),
        ("depth", None, None, "grey"),
        ("depth", "color", "levels", None),
        ("depth", "deep", "metric", "metric"),
        ("seg", "color", None, "colors"),
        ("seg", "one_channel", None, "ids"),
        ("seg", "deep", None, "ids"),
        ("seg", "color", "ids", "ids"),
    ],
)
def test_a_controls_format_follows_from_its_file(hint, pixels, format, conversion):
    sources = {f"control_{hint}": DASHCAM._replace(pixels=pixels)}
    controls = {hint: {"input": VIDEO, "format": format}}
    assert recipe_of(sources=sources, controls=controls).controls[0].conversion == conversion


def test_release_2_takes_any_control_as_a_picture():
    sources = dict.fromkeys(("control_depth", "control_seg"), DASHCAM._replace(pixels="deep"))
    recipe = recipe_of(sources=sources, controls=given(depth=1, seg=1), as_release=2)
    assert [control.conversion for control in recipe.controls] == [None, None]


def depth(**fields):
    return {"depth": {"input": VIDEO, **fields}}


@pytest.mark.parametrize(
    ("fields", "source", "words"),
    [
        (dict(controls=depth()), dict(pixels="color"), "depth.format: the file is in colour"),
        (dict(controls=depth()), dict(pixels="deep"), "depth.format: .* more than 8 bits"),
        (dict(controls=depth(format="ids")), {}, "no format of depth; use levels or"),
        (dict(controls=depth(range=[1, 9])), {}, "needs the format metric"),
        (dict(controls=depth(format="metric", range=[9, 1])), {}, "near distance first"),
        (dict(controls=depth()), dict(fps=None), "fps: numbered frames"),
        (dict(controls=depth(), keep_mask=IMAGE), {}, "needs a video as input"),
        (dict(input=VIDEO, keep_mask=IMAGE), {}, "keep_mask: this needs controls"),
        (dict(match_input=True), {}, "needs an input or a control"),
        (dict(controls=depth(), match_input=True, fps=24), {}, "keeps the input's rate of 30"),
        (dict(controls=depth(), match_input=True), dict(width=5000), "each side"),
    ],
)
def test_what_would_move_or_misread_a_recording_is_refused(fields, source, words):
    sources = {"control_depth": DASHCAM._replace(**source)} if "controls" in fields else {}
    with pytest.raises(InvalidRequest, match=words):
        recipe_of(sources=sources, **fields)


def test_numbered_frames_take_the_rate_of_the_request_or_of_the_video_beside_them():
    sources = {"control_depth": DASHCAM._replace(fps=None)}
    alone = recipe_of(sources=sources, controls=depth(), fps=12)
    beside = recipe_of(sources=sources, controls=depth(), input=VIDEO)
    assert [(recipe.fps, recipe.num_frames) for recipe in (alone, beside)] == [(12, 200), (30, 200)]
