"""A clip's rate and shape follow its input, and the videos of one job are paired by time."""

import pytest

from reelq.spec.errors import InvalidRequest
from reelq.spec.presets import RANDOM_MODELS
from reelq.spec.request import parse_request
from reelq.spec.resolve import resolve
from reelq.spec.upload import Source
from support.engines import IMAGE, VIDEO
from support.transfer import given


def recipe_of(sources, **fields):
    request = parse_request({"prompt": "Snow"} | fields)
    return resolve(request, RANDOM_MODELS["random:nano"], sources)


def video(num_frames, fps):
    return Source(832, 480, num_frames, fps)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"controls": {"edge": {}}},
        {"action_mode": "inverse_dynamics", "domain_name": "av"},
        {"action_mode": "policy", "domain_name": "av"},
    ],
    ids=str,
)
def test_a_clip_keeps_its_inputs_rate_unless_told_otherwise(fields):
    made = recipe_of({"input": video(17, 60)}, input=VIDEO, **fields)
    assert (made.fps, made.warnings) == (60, ())
    assert recipe_of({"input": video(17, 240)}, input=VIDEO, fps=30, **fields).fps == 30
    with pytest.raises(InvalidRequest, match="fps: the video runs at 240"):
        recipe_of({"input": video(17, 240)}, input=VIDEO, **fields)


@pytest.mark.parametrize(
    ("depth", "seg", "frames"),
    [((10, 10), (30, 30), 10), ((30, 30), (10, 10), 30), ((121, 24), (120, 24), 120)],
)
def test_the_first_control_sets_the_rate_at_which_lengths_are_counted(depth, seg, frames):
    sources = {"control_depth": video(*depth), "control_seg": video(*seg)}
    made = recipe_of(sources, controls=given(depth=1, seg=1))
    assert (made.num_frames, made.fps, made.input_fps) == (frames, depth[1], depth[1])


@pytest.mark.parametrize(
    ("sources", "fields"),
    [
        ({"control_depth": video(60, 30), "control_seg": video(60, 60)}, given(depth=1, seg=1)),
        ({"input": video(60, 30), "control_seg": video(30, 30)}, given(seg=1)),
        ({"input": video(30, 30), "control_seg": video(60, 30)}, given(seg=1) | {"edge": {}}),
    ],
)
def test_clearly_different_lengths_are_refused_unless_num_frames_settles_it(sources, fields):
    fields = {"controls": fields, "input": VIDEO if "input" in sources else None}
    for num_frames in None, 31:
        with pytest.raises(InvalidRequest, match="set num_frames to 30 or less"):
            recipe_of(sources, **fields, num_frames=num_frames)
    assert recipe_of(sources, **fields, num_frames=30).num_frames == 30


def test_an_input_that_gives_only_the_first_frames_may_be_short():
    sources = {"input": video(5, 30), "control_seg": video(60, 30)}
    fields = {"input": VIDEO, "controls": given(seg=1)}
    assert recipe_of(sources, **fields, num_first_chunk_conditional_frames=5).num_frames == 60
    with pytest.raises(InvalidRequest, match="input has only 5 frame"):
        recipe_of(sources, **fields, num_first_chunk_conditional_frames=9)


def test_a_chain_without_controls_overlaps_by_enough_to_show_motion():
    overlaps = [recipe_of({}, num_video_frames_per_chunk=n).chunk_overlap for n in (93, 9, 5)]
    assert overlaps == [5, 5, 1]


def test_a_tier_takes_the_shape_of_an_image():
    portrait = {"input": Source(3000, 4000)}
    assert recipe_of(portrait, input=IMAGE).shape[:2] == (832, 1104)
    assert recipe_of(portrait, input=IMAGE, aspect_ratio="16:9").shape[:2] == (1280, 720)


def test_an_image_that_release_1_stored_needs_no_rate():
    assert recipe_of({"input": Source(832, 480, None)}, input=IMAGE).fps == 24
