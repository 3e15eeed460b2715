"""A column whose meaning is clear is taken, and one that is unclear is refused."""

import json

import numpy as np
import pandas as pd
import pytest

from reelq.client import Manifest
from reelq.spec.errors import InvalidRequest
from support.batches import LFS_POINTER


@pytest.fixture
def read(tmp_path):
    """Reads a table, or a JSON row, beside some files."""
    for name in "scene.mp4", "depth.mp4", "seg.mp4", "metres.npy", "0.exr", "frames/0.png":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("Only a server looks inside")

    def read(content, **flags):
        is_table = isinstance(content, str)
        path = tmp_path / ("rows.csv" if is_table else "rows.jsonl")
        path.write_text(content if is_table else json.dumps({"prompt": "Snow"} | content))
        manifest = Manifest(path, **flags)
        manifest.check()
        return manifest

    return read


def controls_of(manifest):
    controls = next(manifest.requests())["controls"].items()
    return {kind: control.get("input", "").rpartition("/")[2] for kind, control in controls}


def test_paths_under_a_controls_name_are_that_control(read):
    manifest = read("prompt,input,depth,Seg,weather\nSnow,scene.mp4,depth.mp4,seg.mp4,wet\n")
    assert controls_of(manifest) == {"depth": "depth.mp4", "seg": "seg.mp4"}
    assert manifest.summary == (
        "Rows: 1 transfer. Fields: prompt, input, depth as control_depth, seg as control_seg. "
        "Metadata: weather."
    )


def test_nvidias_older_names_are_understood(read):
    manifest = read({"video_path": "scene.mp4", "vis": {"control_weight": 0.7}, "edge": {}})
    [request] = manifest.requests()
    assert request["input"].endswith("scene.mp4") and "metadata" not in request
    assert request["controls"] == {"blur": {"weight": 0.7}, "edge": {}}


def test_a_control_from_a_flag_joins_a_rows_own_and_leaves_its_seed(read):
    table = "prompt,input,depth,seg\nSnow,scene.mp4,depth.mp4,seg.mp4\n"
    manifest = read(table, controls={"edge": {}})
    assert controls_of(manifest) == {"edge": "", "depth": "depth.mp4", "seg": "seg.mp4"}
    assert next(manifest.requests())["seed"] == next(read(table).requests())["seed"]


def test_a_name_under_lora_is_the_adapter(read):
    arm, base = read("prompt,lora\nA ball,arm\nA cube,\n").requests()
    assert arm["lora"] == {"name": "arm"} and not base.keys() & {"lora", "metadata"}


def test_ordinary_columns_stay_metadata_without_a_word(read):
    columns = "depth,edge,seg,weather,speed,mode,action,state,prompt_id,control_mode,thumb,video"
    cells = "3,true,road,wet,1,auto,pick up,CA,7,joint,gone.png,front"
    manifest = read(f"prompt,{columns}\nA ball,{cells}\n")
    [request] = manifest.requests()
    assert request["metadata"] == dict(zip(columns.split(","), cells.split(","), strict=True))
    assert manifest.warnings == []


@pytest.mark.parametrize(
    ("column", "value", "expected"),
    [
        ("num_frame", "49", "did you mean num_frames?"),
        ("steps", "4", "did you mean num_inference_steps?"),
        ("fsp", "12", "did you mean fps?"),
        ("contol_depth", "depth.mp4", "did you mean control_depth?"),
        ("control_segmentation", "frames", "did you mean control_seg?"),
        ("first_frame", "frames/0.png", "which no clip would use"),
        ("video_path", "scene.mp4", "did you mean input?"),
        ("depth", "0.exr", '"0.exr": is an array'),
        ("depth", "gone.mp4", 'there is no file "gone.mp4"'),
        ("depth", {"path": "depth.mp4"}, "controls.depth.path: unknown field"),
        ("controls", "keyboard", "is not like"),
        ("control_guidance", 2, "this needs controls"),
        ("upsample_prompt", "later", "upsample_prompt"),
        ("attention_tolerance", "high", "attention_tolerance"),
        ("lora", "rank 16", "lora.name"),
        ("size", "large", "size"),
    ],
)
def test_an_unclear_column_is_refused_with_the_flag_that_settles_it(read, column, value, expected):
    with pytest.raises(InvalidRequest) as refusal:
        read({column: value})
    assert expected in refusal.value.message
    assert f"--metadata-column {column}" in refusal.value.message
    [request] = read({column: value}, metadata_columns=[column]).requests()
    assert request["metadata"] == {column: value}


def test_a_column_has_one_meaning_in_all_rows(read):
    with pytest.raises(InvalidRequest, match='line 2: control_depth: there is no file "3"'):
        read("prompt,depth\nSnow,3\nFog,depth.mp4\n")


@pytest.mark.parametrize("column", ["prompt_path", "input", "control_depth"])
def test_a_pointer_of_git_lfs_is_named(read, tmp_path, column):
    (tmp_path / "pointer.mp4").write_text(LFS_POINTER)
    with pytest.raises(InvalidRequest, match="is only a Git LFS pointer"):
        read({"prompt": None if column == "prompt_path" else "Snow", column: "pointer.mp4"})


def test_seeds_whose_outputs_would_repeat_each_other_are_refused(read):
    table = "prompt,seed\nA ball,1\nA ball,2\nA cube,3\nA ball,6\n"
    assert len(read(table)) == 4
    with pytest.raises(
        InvalidRequest, match=r"1 row.*line 3: seed: 2 would repeat clips of line 2"
    ):
        read(table, num_outputs=4)


def test_python_gives_a_dataframe_prompts_or_numpy_values():
    expected = [
        {"prompt": "A ball", "seed": 7, "num_frames": 9, "metadata": {"mass": 0.5}},
        {"prompt": "A cube", "seed": 8},
    ]
    columns = {"prompt": ["A ball", "A cube"], "seed": [7, 8], "num_frames": [9, None]}
    frame = pd.DataFrame(columns | {"mass": [0.5, np.nan]})
    values = [{name: frame[name].to_numpy()[row] for name in frame} for row in range(2)]
    for source in frame, frame.convert_dtypes(), frame.to_dict("records"), values:
        assert list(Manifest(source).requests()) == expected
    indexed = Manifest(frame.assign(id=["a", "b"]).set_index("id"), fps=np.float32(12))
    assert "Fields: id, prompt" in indexed.summary and next(indexed.requests())["fps"] == 12
    assert [row["prompt"] for row in Manifest(["A ball", "A cube"]).requests()] == columns["prompt"]
    [problem] = Manifest([{"prompt": "A ball", "thing": object()}]).problems()
    assert problem.startswith("row 1: has a value that JSON cannot hold")
    with pytest.raises(InvalidRequest, match="A dict has no rows"):
        Manifest(columns)
