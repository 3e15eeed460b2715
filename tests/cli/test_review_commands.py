"""The commands that list, reject, accept, reseed and score clips, and delete a batch."""

import io
import json

import numpy as np
import pandas as pd
import pytest

from support.batches import outputs, rows

pytestmark = pytest.mark.parametrize("database", ["sqlite"])


def rejected(bench):
    return [(row.id, row.output_index) for row in bench.rows(status=["rejected"])]


def test_clips_are_named_by_id_by_job_or_in_a_file(reelq, bench, tmp_path):
    bench.add(outputs(3, 2, metadata={"scene": "lab"}))
    bench.run(*["ok"] * 5)
    assert "no row or clip" in reelq("batch", "reject", "b", "0", "9", status=1).err
    assert "Name the clips" in reelq("batch", "reject", "b", status=1).err
    said = reelq("batch", "reject", "b", "0", "2", "--reason", "Two arms").out
    assert said == "3 clip(s) rejected, 1 skipped for having no clip.\n"
    (tmp_path / "ids.txt").write_text(f"{bench.rows()[0].job_id}\r\n\r\n2\r\n", "utf-16")
    reelq("batch", "accept", "b", "--file", "ids.txt")
    listed = reelq("batch", "rows", "b", "--status", "rejected", "--where", "scene=lab")
    assert listed.out.split("\n")[1].split() == (
        ["0", "1", "rejected", "-", bench.rows()[1].job_id, "Two", "arms"]
    )
    assert "No row matches" in reelq("batch", "rows", "b", "--where", "scene=yard").err

    (tmp_path / "a.json").write_text(
        reelq("batch", "rows", "b", "--status", "rejected", "--json").out
    )
    assert "1 clip(s) reseeded" in reelq("batch", "reseed", "b", "--file", "a.json").out
    assert "0 clip(s) reseeded" in reelq("batch", "reseed", "b", "--file", "a.json").out
    assert bench.counts() == {"succeeded": 4, "queued": 2}


def test_scores_come_from_a_file_and_need_a_threshold_to_reject(reelq, bench, tmp_path):
    bench.add(outputs(2, 2))
    bench.run(*["ok"] * 4)
    (file := tmp_path / "s.csv").write_text("ID;Output index;Score\n0;0;0,25\n0;1;0,5\n1;0;\n1;1;1")
    assert "pass --below" in reelq("batch", "reject", "b", "--file", file, status=1).err
    reelq("batch", "reject", "b", "--file", file, "--below", 0.5)
    assert rejected(bench) == [("0", 0)]
    assert "1 row(s) of" in reelq("batch", "score", "b", file, "--model", "reward").err
    assert [row.verdict and row.verdict.score for row in bench.rows()] == [0.25, 0.5, None, 1]
    reelq("batch", "reject", "b", "--below", 0.75)
    reelq("batch", "accept", "b", "--at-least", 0.5)
    assert rejected(bench) == [("0", 0)]
    file.write_text("id,score\n0,high\n")
    assert 'line 2: score: "high" is not' in reelq("batch", "score", "b", file, status=1).err
    file.write_text("name,score\n0,1\n")
    assert 'no column named "id"' in reelq("batch", "score", "b", file, status=1).err


def test_a_batch_is_deleted_only_after_a_yes(reelq, bench, monkeypatch):
    bench.add(rows(2))
    bench.run("ok")
    other = bench.queue.submit()
    assert len(json.loads(reelq("jobs", "--batch", "b", "--json").out)) == 2
    monkeypatch.setattr("sys.stdin", io.StringIO(""))
    assert "Nothing was deleted" in reelq("batch", "delete", "b", status=1).err
    reelq("batch", "delete", "b", "--yes")
    assert [job["id"] for job in json.loads(reelq("jobs", "--json").out)] == [other.id]
    assert bench.queue.stored() == set()


def test_clips_are_named_by_a_column_or_by_the_row_that_was_swept(reelq, bench, tmp_path):
    (tmp_path / "a.csv").write_text("id,prompt,speed\na,A {color} ball,1.0\na/b,A cube,10\n")
    said = reelq("submit", "a.csv", "--name", "b", "--vary", "color=red,blue")
    assert said.err.count("\n") == 2  # It prints how it read the file, a hint, and no progress.
    bench.run("ok", "ok", "ok")
    assert "2 clip(s) rejected" in reelq("batch", "reject", "b", "a").out
    reelq("batch", "accept", "b", "--where", "speed=1", "--where", "color=red")
    assert rejected(bench) == [("a/color=blue", 0)]
    refused = reelq("batch", "reject", "b", "--where", "colour=red", status=1).err
    assert 'no row has a column "colour"' in refused and '"color"' in refused


def test_rows_and_scores_pass_through_pandas(bench, client, tmp_path):
    (tmp_path / "a.csv").write_text("id,prompt,scene\n1,A ball,lab\n2,A <b>cube,yard\n")
    client.batches.submit("b", tmp_path / "a.csv")
    bench.run("ok", "ok")
    frame = pd.DataFrame(client.batches.rows("b"))
    assert frame[["id", "status", "prompt", "scene"]].values.tolist() == [
        ["1", "succeeded", "A ball", "lab"],
        ["2", "succeeded", "A <b>cube", "yard"],
    ]
    assert client.batches.score("b", frame.assign(score=[np.float32(0.5), np.nan])).changed == 1
    client.batches.reject("b", frame[frame.scene == "yard"])
    (tmp_path / "s.csv").write_text("id,score\n2,0.25\n")
    client.batches.score("b", str(tmp_path / "s.csv"))
    assert pd.DataFrame(client.batches.rows("b")).score.tolist() == [0.5, 0.25]
    assert rejected(bench) == [("2", 0)]

    job = bench.rows()[1].job
    assert len(repr(job)) < 120 and job._repr_html_().startswith('<video src="http')
    assert "<b>" not in job._repr_html_()


def test_each_command_goes_by_the_score_that_is_named(reelq, bench, client, tmp_path):
    bench.add(rows(3))
    for fidelity in 0.9, 0.2, 0.5:
        bench.end(bench.queue.claim(bench.replica), fidelity=fidelity)
    (file := tmp_path / "s.csv").write_text("id,score\n0,1\n1,3\n")
    reelq("batch", "score", "b", file, "--score", "sharp")
    assert "fidelity=0.2,sharp=3" in reelq("batch", "rows", "b").out
    listed = reelq("batch", "rows", "b", "--score", "fidelity", "--sort", "score").out
    assert [line.split()[3] for line in listed.splitlines()[1:]] == ["0.2", "0.5", "0.9"]
    for mistake in ["--below", 0.6], ["--below", 0.6, "--score", "fidelty"]:
        assert '["fidelity", "sharp"]' in reelq("batch", "reject", "b", *mistake, status=1).err
    assert "give --below" in reelq("batch", "reject", "b", "0", "--score", "sharp", status=1).err
    reelq("batch", "reject", "b", "--score", "fidelity", "--below", 0.6)
    reelq("batch", "accept", "b", "--score", "sharp", "--at-least", 2)
    assert rejected(bench) == [("2", 0)]
    assert pd.DataFrame(client.batches.rows("b"))["scores.fidelity"].tolist() == [0.9, 0.2, 0.5]
