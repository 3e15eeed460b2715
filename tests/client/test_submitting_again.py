"""Remembered flags, dry runs and undoing, through the command and the Python client."""

import json
import shlex

import pytest
from PIL import Image

from reelq.client import BadRows, Manifest, calls
from reelq.client.submission.submit import Submission
from support.batches import rows
from support.queues import TINY
from support.samples import counting, video

pytestmark = pytest.mark.parametrize("database", ["sqlite"])

FLAGS = shlex.split(
    "--num-frames 5 --num-outputs 2 --lossless --no-system-prompt --guidance-interval 100 900 "
    """--negative-prompt "it's dark" --metadata '{"run": 7}'"""
)


@pytest.fixture
def submit(reelq, bench, tmp_path):
    """Submits a.csv, whose three rows have been rendered with FLAGS."""
    (tmp_path / "a.csv").write_text("id,prompt\na,A ball\nb,A cube\nc,A car\n")

    def submit(*flags):
        return reelq("submit", "a.csv", "--name", "b", *flags).out

    submit(*FLAGS)
    bench.run(*["ok"] * 6)
    return submit


def test_leaving_a_flag_out_changes_nothing(submit, bench, tmp_path):
    before = bench.rows()
    said = submit()
    assert "0 added, 0 changed, 6 unchanged" in said and "--num-frames 5" in said
    requests = [json.loads(line) for line in submit("--dry-run", "--json").splitlines()]
    assert [request["num_frames"] for request in requests] == [5] * 6

    (tmp_path / "a.csv").write_text("id,prompt,split\na,A ball,val\nd,A van,train\n")
    said = submit("--lossless")
    assert "2 added, 0 changed, 2 unchanged" in said and "2 row(s) are updated in place" in said
    assert "4 row(s) that this file lacks" in said
    after = bench.rows()
    assert [row.job.id for row in after[:6]] == [row.job.id for row in before]
    assert after[0].job.metadata == {"run": 7, "split": "val"}
    assert after[-1].job.request["negative_prompt"] == "it's dark"


@pytest.mark.parametrize("mistake", [("--fps", 12), ("--reset-flags", "--num-outputs", 2)])
def test_superseding_is_foretold_reported_and_undone_as_it_says(submit, bench, mistake):
    before = [row.job.id for row in bench.rows()]
    dry = submit(*mistake, "--dry-run")
    assert bench.counts() == {"succeeded": 6} and "6 unchanged" in submit("--dry-run")
    real = submit(*mistake)
    for said in dry, real:
        assert "0 added, 6 changed, 0 unchanged" in said
        assert "6 finished clip(s), which took 0.0017 GPU hours" in said
    assert bench.counts() == {"queued": 6} and "6 unchanged" in submit()

    undo = shlex.split(real.partition("submit the earlier file again with")[2])
    assert "6 row(s) are given back" in submit(*undo)
    assert [row.job.id for row in bench.rows()] == before
    assert bench.do("get").status == "completed"


def test_rendering_expired_rows_again_is_foretold(submit, bench):
    bench.expire()
    assert "6 row(s) would be rendered again" in submit("--dry-run")
    done = json.loads(submit("--json"))
    assert (done["added"], done["redone"], done["others"]) == (6, 6, 0)


def test_a_remembered_flag_that_clashes_is_named(reelq, submit):
    submit("--size", "256p", "--aspect-ratio", "4:3")
    refused = reelq("submit", "a.csv", "--name", "b", "--size", "64x64", status=1)
    assert "aspect_ratio" in refused.err and "--reset-flags" in refused.err


def test_the_client_applies_remembered_flags_to_a_generator(bench, client, monkeypatch):
    class Local(str):
        """Pickle cannot store this."""

    def manifest(count, **flags):
        return Manifest(
            ({"scene": Local("a") if row["id"] else "b"} | row for row in rows(count)), **flags
        )

    monkeypatch.setattr(calls, "MAX_ROWS_A_CALL", 2)
    client.batches.submit("b", manifest(3, fps=12, num_outputs=2))
    with manifest(4) as again:
        done = client.batches.submit("b", again)
        assert (done.added, done.changed, done.unchanged) == (2, 0, 6)
        assert done.inherited_flags == {"fps": 12, "num_outputs": 2}
        assert client.batches.submit("other", again).added == 4
        assert client.batches.compare("b", again, reset_flags=True).changed == 4
    assert {row.job.request["fps"] for row in bench.rows()} == {12}


def test_inputs_are_remembered_and_compared_without_an_upload(bench, client, tmp_path):
    first, own = tmp_path / "first.png", tmp_path / "misnamed.mp4"
    Image.linear_gradient("L").save(first)
    Image.radial_gradient("L").save(own, "PNG")
    table = [*rows(1, model_mode="image2video"), *rows(2, 1, input=str(own))]
    client.batches.submit("b", Manifest(table, input=first))
    first.unlink()
    assert client.batches.compare("b", Manifest(table)).unchanged == 2
    assert client.batches.submit("b", Manifest(table)).unchanged == 2
    Image.new("L", (64, 64)).save(own, "PNG")
    assert client.batches.compare("b", Manifest(table)).changed == 1
    assert bench.queue.sql("SELECT count(*) FROM uploads") == [(2,)]


def test_a_refused_submission_leaves_the_flags_alone(bench, client):
    client.batches.submit("b", Manifest(rows(1), fps=12))
    with pytest.raises(BadRows):
        client.batches.submit("b", Manifest(rows(1, crf=99), fps=30))
    assert bench.do("flags").defaults == {"fps": 12}


def test_a_batch_remembers_how_its_file_is_read(reelq, bench, tmp_path):
    table = (
        "caption,prompt,size,num_frame\n1969,Ein Ball,large,3\nUkłada {color},Ein Würfel,small,4\n"
    )
    (tmp_path / "a.csv").write_bytes(table.encode("cp1250"))
    flags = "--prompt-column caption --metadata-column size --metadata-column num_frame --verbatim"
    reelq("submit", "a.csv", "--name", "b", *flags.split(), "--encoding=cp1250", "--vary=color=red")
    for given in (), ("--metadata-column", "size"):
        again = reelq("submit", "a.csv", "--name", "b", *given)
        assert "0 added, 0 changed, 2 unchanged" in again.out
        assert "--metadata-column num_frame" in again.out and "{color}" not in again.err


def test_a_remembered_prompt_serves_a_table_that_has_none(reelq, bench, tmp_path):
    (tmp_path / "a.csv").write_text("id,color\na,red\n")
    assert "--prompt-column" in reelq("submit", "a.csv", "--name", "b", status=1).err
    reelq("submit", "a.csv", "--name", "b", "--prompt", "A ball")
    assert "1 unchanged" in reelq("submit", "a.csv", "--name", "b").out


def test_a_column_that_a_batch_has_as_metadata_is_not_taken_unasked(reelq, bench, tmp_path):
    bench.add(rows(1, metadata={"lora": "arm"}))
    bench.run("ok")
    (tmp_path / "a.csv").write_text('id,prompt,lora\n0,"A robot, take 0",arm\n')
    assert "--metadata-column lora" in reelq("submit", "a.csv", "--name", "b", status=1).err
    assert "1 unchanged" in reelq("submit", "a.csv", "--name", "b", "--metadata-column=lora").out


@pytest.mark.parametrize("calls_made", [0, 1])
@pytest.mark.parametrize("way_on", ["finish", "undo"])
def test_an_interrupted_submission_says_so_and_is_finished_or_undone(
    submit, reelq, bench, monkeypatch, calls_made, way_on
):
    before, add_rows = [row.job_id for row in bench.rows()], Submission.queue_rows
    allowed = iter(range(calls_made))

    def press_ctrl_c(*call):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        add_rows(*call)

    with monkeypatch.context() as patch:
        patch.setattr(calls, "MAX_ROWS_A_CALL", 2)
        patch.setattr(Submission, "queue_rows", press_ctrl_c)
        said = reelq("submit", "a.csv", "--name", "b", "--size", "32x32", status=130).err
    status = reelq("batch", "status", "b").out
    assert "was interrupted" in said and "incomplete" in status
    if way_on == "finish":
        status = submit()
        assert bench.counts() == {"queued": 6}
    undo = status.partition("submit the earlier file again with")[2].splitlines()[0]
    assert undo in said and "--size" not in undo
    submit(*shlex.split(undo))
    assert [row.job_id for row in bench.rows()] == before and not bench.do("get").incomplete


def test_an_estimate_counts_the_work_that_is_left(bench, client, tmp_path):
    def hours(rows=({"prompt": "A ball"},), name=None, **flags):
        return client.batches.estimate(Manifest(rows, **shape, **flags), name).gpu_hours

    shape = {"size": "32x32", "num_inference_steps": 100}
    plain = hours()
    assert hours(speedup="cache") < hours(speedup="fp8") < plain
    assert hours([{"prompt": "A ball " * 2000}]) > 2 * plain
    assert hours(negative_prompt="blur " * 2000) > 2 * plain
    assert hours(generate_sound=True, sound_duration=120) > 2 * plain
    for frames in 93, 93 + 9 * 92:
        (tmp_path / f"{frames}.mp4").write_bytes(video([*counting(1)] * frames))
    short, long = (
        hours(input=tmp_path / f"{frames}.mp4", controls={"edge": {}}, num_conditional_frames=1)
        for frames in (93, 921)
    )
    assert long == pytest.approx(10 * short) and bench.queue.sql("SELECT id FROM uploads") == []

    client.batches.submit("b", Manifest(rows(4), **shape))
    bench.run("ok", "ok", "ok")
    assert client.batches.estimate(rows(5), "b").clips == 2
    assert hours(rows(5), "b") == pytest.approx(hours(rows(2))) and hours(rows(3), "b") == 0


def test_a_model_that_needs_an_image_takes_one_that_has_yet_to_be_uploaded(queue, client, tmp_path):
    queue.join(card=TINY.model_copy(update={"task": "image2video"}))
    Image.linear_gradient("L").save(tmp_path / "a.png")
    assert client.batches.submit("b", rows(1, input=tmp_path / "a.png")).added == 1


def test_help_leads_with_the_everyday_flags(reelq):
    shown = reelq("submit", "--help").out
    places = [shown.index(text) for text in ("Everyday:", "--name", "Reading the file:", "--crf")]
    assert places == sorted(places) and "--priority" not in shown and "--expires-after" not in shown
