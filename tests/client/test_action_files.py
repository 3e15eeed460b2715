"""Actions and statistics from files, and the columns of a manifest that name them."""

import json

import numpy as np
import pandas as pd
import pytest

from reelq.client import Manifest
from reelq.client.manifest.action_files import with_action_files
from reelq.spec.errors import InvalidRequest
from support.batches import LFS_POINTER
from support.engines import IMAGE

ROWS = [[0.5, -0.25, 1.0], [0.125, 0.0, -1.0]]
STATS = {"q01": [-1.0, 0.0], "q99": [1.0, 2.0]}
TABLE = pd.DataFrame(ROWS)
FILES = {
    "a list": json.dumps(ROWS),
    "a batch of one": json.dumps([ROWS]),
    "a job's artifact": json.dumps({"data": ROWS, "shape": [2, 3]}),
    "bare CSV": TABLE.to_csv(index=False, header=False),
    "pandas's numbered columns": TABLE.to_csv(index=False),
    "pandas's index": TABLE.to_csv(),
    "a German spreadsheet": "Lauf 1;;\r\n\r\nx;y;z\r\n0,5;-0,25;1\r\n0,125;0;-1\r\n;;\r\n",
    "lists in cells": pd.DataFrame({"action": ROWS}).to_csv(index=False),
    "arrays in cells": pd.DataFrame({"action": [*np.array(ROWS)]}).to_csv(),
    "NumPy's text": "# x y z\n5.0e-01 -2.5e-01 1\n  0.125   0  -1\n",
}


def read(path, field="action"):
    return with_action_files({field: path})[field]


@pytest.mark.parametrize("form", FILES)
def test_actions_are_read_from_text(tmp_path, form):
    (path := tmp_path / "actions").write_text(FILES[form], encoding="utf-8-sig")
    assert read(path) == ROWS


def test_actions_are_read_from_arrays(tmp_path):
    np.save(path := tmp_path / "actions.npy", np.asfortranarray(ROWS, ">f2"))
    assert read(str(path)) == read(np.array(ROWS)) == read([*np.array(ROWS)]) == ROWS


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (np.array([{"a": 1}], object), "array of Python objects"),
        (np.array([["a"]]), "not plain numbers"),
        (np.zeros((150_000, 1)), "the limit is 120,000"),
        (np.zeros(3), "is not a list of rows"),
        (b"\x93NUMPY\x01", "cut short"),
        (b"PK\x03\x04", "binary or packed"),
        (b"", "is not a list of rows"),
        (b"1,2,3\n4,,6\n", 'line 2: "" is not a finite number'),
        (b"1,2,O.5\n4,5,6\n", 'line 1: "O.5"'),
        (b"1,2\n#DIV/0!,4\n", 'line 2: "#DIV/0!"'),
        (b"0,1\n0.5,0.25\n", "may be a header or an action"),
        (b"0,1,2\n1,0,0.5\n", "may be a header or an action"),
        (b"// Two steps\n[[0.5, 1], [1, 0.5]]\n", "line "),
        (LFS_POINTER.encode(), "Git LFS pointer"),
        (b"nan,nan\n4,5\n", 'line 1: "nan"'),
        (b"[[1, NaN]]", "NaN is not a finite number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_by_name(tmp_path, content, words):
    path = tmp_path / "moves.npy"
    path.write_bytes(content) if isinstance(content, bytes) else np.save(path, content)
    with pytest.raises(InvalidRequest, match=r"action: .*moves\.npy") as refusal:
        read(path)
    assert words in refusal.value.message


def test_statistics_are_found_in_each_kind_of_file(tmp_path):
    other, path = {"q01": [0], "q99": [0]}, tmp_path / "meta" / "stats.json"
    path.parent.mkdir()
    lerobot = {"observation.state": other, "action": STATS | {"mean": [0, 0]}}
    for document in (STATS, {"norm_stats": {"state": other, "actions": STATS}}, lerobot):
        path.write_text(json.dumps(document))
        assert read(path, "action_stats") == read(tmp_path, "action_stats") == STATS
    path.write_text(json.dumps({"global": other, "global_raw": STATS}))
    assert read(f"{path}#global_raw", "action_stats") == STATS
    with pytest.raises(InvalidRequest, match="statistics for global, global_raw; choose one"):
        read(path, "action_stats")


def test_a_table_names_its_action_files_relative_to_itself(tmp_path):
    (tmp_path / "a.csv").write_text("0.5,1\n-1,0.25\n")
    (tmp_path / "stats.json").write_text(json.dumps(STATS))
    (manifest := tmp_path / "rows.csv").write_text(
        "Prompt,Action Mode,Domain Name,Action,Action Stats,Num Chunks\n"
        "Push,Forward_Dynamics,pusht,a.csv,stats.json,\n"
        "Push,policy,pusht,push left,,2.0\n"
        "Push,forward_dynamics,av,a.csv,,\n"
    )
    with Manifest(manifest, input=IMAGE) as rows:
        forward, policy = rows.requests()
        [problem] = rows.problems()
    assert problem.startswith("line 4: action: row 0 has 2 values, and av takes 9")
    assert (forward["action"], forward["action_stats"]) == ([[0.5, 1], [-1, 0.25]], STATS)
    assert (policy["num_chunks"], policy["metadata"]) == (2, {"action": "push left"})


def test_without_an_action_mode_those_columns_stay_metadata():
    labels = dict(action="pick", domain_name="kitchen", num_chunks=3)
    with Manifest([{"prompt": "A robot", "image_size": 480, **labels}]) as rows:
        assert next(rows.requests())["metadata"] == {"image_size": 480, **labels}
        assert rows.warnings == []


def test_actions_without_a_mode_are_refused(tmp_path):
    rows = {"action": [[0.5, 1]]}, {"action_mode": "forward_dynamic", "domain_name": "pusht"}
    for row in rows:
        [problem] = Manifest([{"prompt": "Push", "input": IMAGE} | row]).problems()
        assert "action_mode" in problem and "--metadata-column" in problem


def test_of_several_sets_of_statistics_none_is_taken_unasked(tmp_path):
    sets = {"shelf": {"action": STATS}, "drawer": {"action": {"q01": [0], "q99": [9]}}}
    (path := tmp_path / "statistics.json").write_text(json.dumps(sets))
    with pytest.raises(InvalidRequest, match=r"for shelf\.action, drawer\.action; choose one"):
        read(path, "action_stats")
    for key in "shelf", "shelf.action", "shelf/action":
        assert read(f"{path}#{key}", "action_stats") == STATS


def test_a_first_action_that_counts_up_is_kept_below_a_header(tmp_path):
    (path := tmp_path / "actions.csv").write_text("dx,dy\n0,1\n1,0\n")
    assert read(path) == [[0, 1], [1, 0]]
