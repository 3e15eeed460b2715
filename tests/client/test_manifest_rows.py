"""What a row's columns mean, and what makes it the same row next time."""

import json

import pytest

from reelq.client import BadRows, Manifest
from reelq.spec.errors import InvalidRequest

STRUCTURED = {"subjects": [{"b": 1, "a": 2}], "resolution": {"W": 64, "H": 64}, "fps": 30}


def requests(*rows, **options):
    manifest = Manifest(rows, **options)
    manifest.check()
    return list(manifest.requests())


def seeds(*rows, **options):
    return [request["seed"] for request in requests(*rows, **options)]


def test_nvidias_names_and_values_map_onto_the_request(tmp_path):
    (tmp_path / "assets").mkdir()
    (tmp_path / "assets/first.png").touch()
    (tmp_path / "assets/negative.json").write_text('{"z": 1, "a": 2}')
    (tmp_path / "assets/prompt.txt").write_text("A hammer falls\n")
    sample = {
        "name": "hammer",
        "model_mode": "image2video",
        "prompt_path": "assets/prompt.txt",
        "negative_prompt_file": "assets/negative.json",
        "vision_path": "assets\\first.png",
        "resolution": "256",
        "aspect_ratio": "16,9",
        "num_steps": 4,
        "guidance": 3.0,
        "shift": 5.0,
        "enable_sound": True,
        "sigma_max": 80.0,
    }
    (tmp_path / "a.json").write_text(json.dumps(sample, indent=2))
    manifest = Manifest(tmp_path / "a.json")
    assert list(manifest.requests()) == [
        {
            "prompt": "A hammer falls",
            "negative_prompt": {"z": 1, "a": 2},
            "input": str(tmp_path / "assets/first.png"),
            "size": "256p",
            "aspect_ratio": "16:9",
            "num_inference_steps": 4,
            "guidance_scale": 3,
            "flow_shift": 5,
            "generate_sound": True,
            "metadata": {"sigma_max": 80},
            "seed": seeds({"id": "hammer", "prompt": "Another"})[0],
        }
    ]
    assert manifest.warnings == [
        'column "sigma_max" is a setting that reelq lacks; it is only kept as metadata'
    ]
    assert requests({"prompt": "A lab", "model_mode": "text2image"})[0]["num_frames"] == 1


def test_a_row_that_is_a_structured_prompt_is_the_prompt_in_its_own_order():
    [request] = requests({"id": "a", **STRUCTURED, "seed": 3})
    assert json.dumps(request) == json.dumps({"prompt": STRUCTURED, "seed": 3})


def test_other_columns_are_metadata():
    row = {"id": 1, "name": "n", "prompt": "A ball", "weather": "wet"}
    [request] = requests(row, metadata={"run": 7, "weather": "dry"})
    assert request["metadata"] == {"run": 7, "name": "n", "weather": "wet"}


def test_defaults_fill_only_what_a_row_leaves_out():
    defaults = {"size": "480p", "aspect_ratio": "4:3", "negative_prompt": "blur", "seed": 5}
    own = {"prompt": "A cube", "size": "64x64", "negative_prompt": "", "seed": 0}
    assert requests({"prompt": "A ball"}, own, **defaults) == [{"prompt": "A ball"} | defaults, own]
    with pytest.raises(InvalidRequest, match="fps"):
        Manifest([own], fps=0)


def test_outputs_take_consecutive_seeds():
    rows = {"prompt": "A ball", "seed": 10}, {"prompt": "A cube", "num_outputs": "2"}
    [derived] = seeds({"prompt": "A cube"})
    assert seeds(*rows, num_outputs=3) == [10, 11, 12, derived, derived + 1]


def test_a_seed_follows_the_row_and_not_its_line_or_the_defaults():
    ball, cube = {"prompt": "A ball", "weight": 0.5}, {"id": 7, "prompt": "A cube"}
    first, second, named = seeds(ball, ball, cube)
    assert len({first, second, named}) == 3
    moved = cube | {"id": "7", "prompt": "A blue cube"}, {"weight": "0,50", "prompt": "A ball"}
    assert seeds(*moved, ball, fps=12) == [named, first, second]
    assert seeds(ball | {"weight": 5})[0] != first


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"id": 1.0}, 'id: "1" is also that of row 1'),
        ({"id": "x" * 300}, "the limit is 256"),
        ({"id": [1]}, "cannot name a row"),
        ({"guidance": 3, "guidance_scale": 4}, "gives it another value"),
        ({"prompt_path": "nowhere.txt"}, "prompt_path gives it too"),
        ({"input": "nowhere.png"}, 'there is no file "nowhere.png"'),
        ({"vision_path": "s3://bucket/a.png"}, "name a file on disk"),
        ({"model_mode": "image2video"}, "needs a file"),
        ({"model_mode": "image2image"}, "not one that reelq has"),
        ({"edge": {"control_path": "a.mp4"}}, "control_edge: there is no file"),
        ({"size": "720p", "num_frames": 2001}, "video tokens"),
        ({"resolution": "1080"}, 'size: "1080p"'),
        ({"priority": "interactive"}, 'a batch runs at "bulk"'),
        ({"webhook_url": "https://example.com/"}, "one webhook"),
        ({"model": "another"}, "not that of the whole batch"),
        ({"num_outputs": 0}, "num_outputs"),
        ({"seed": 2**63 - 1, "num_outputs": 2}, "leaves no room"),
        ({"metadata": [1]}, "metadata"),
        ({"prompt": None}, "prompt: is missing"),
    ],
)
def test_a_row_that_cannot_run_says_why(row, expected):
    manifest = Manifest([{"id": 1, "prompt": "A ball"}, {"prompt": "A cube"} | row])
    with pytest.raises(BadRows) as refusal:
        manifest.check()
    assert "row 2: " in refusal.value.message and expected in refusal.value.message
    assert (len(manifest), manifest.bad_rows) == (1, 1)
