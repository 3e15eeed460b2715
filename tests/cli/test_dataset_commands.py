"""`reelq submit`, `batch` and `export`, and whole datasets from real workers."""

import io
import json
import socket
import subprocess
import sys
from pathlib import Path

import av
import pytest
from PIL import Image

from reelq.bench.queue import bulk, commands
from reelq.client import Client, Manifest
from reelq.jobs.auth import keys
from reelq.jobs.settings import Settings
from reelq.media.gate import check_clip
from reelq.spec.keys import Limits
from reelq.spec.presets import RANDOM_MODELS
from support.batches import rows, serving
from support.commands import runner
from support.readers import read_back
from support.receiver import Receiver
from support.service import PATIENCE, until

QUICK = "--size", "32x32", "--num-frames", "5", "--num-inference-steps", "2"
on_sqlite = pytest.mark.parametrize("database", ["sqlite"])


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_a_dry_run_needs_no_server_and_lists_every_bad_row(tmp_path, monkeypatch, capsys):
    file = write_jsonl(tmp_path / "a.jsonl", [*rows(30, fps=0), *rows(32, 30, seed=4, take=1)])
    (tmp_path / "negative.txt").write_text("blur")
    flags = "--dry-run", "--json", "--negative-prompt-file", tmp_path / "negative.txt"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        reelq = runner(f"http://127.0.0.1:{deaf.getsockname()[1]}", monkeypatch, capsys, tmp_path)
        failed = reelq("submit", file, *flags, status=1)
        skipped = reelq("submit", file, *flags, "--skip-invalid")
    assert all(f"line {line}: fps: 0" in failed.err for line in range(1, 31))
    assert "Rows: 2 text-to-video. Fields: id, prompt, fps, seed. Metadata: take." in failed.err
    assert [json.loads(line) for line in skipped.out.splitlines()] == [
        {"prompt": f"A robot, take {n}", "seed": 4, "metadata": {"take": 1}}
        | {"negative_prompt": "blur"}
        for n in (30, 31)
    ]


@on_sqlite
def test_a_row_that_only_the_server_can_refuse_stops_all_before_any_is_queued(
    queue, reelq, tmp_path
):
    queue.join(card=RANDOM_MODELS["random:edge"])
    file = write_jsonl(tmp_path / "a.jsonl", [*rows(1500), *rows(1501, 1500, enable_sound=True)])
    dry = reelq("submit", file, "--dry-run", status=1)
    assert "GPU hours" in dry.out and "line 1501: generate_sound" in dry.err
    failed = reelq("submit", file, "--name", "b", "--json", status=1)
    assert json.loads(failed.out)["error"]["code"] == "bad_rows" and "line 1501" in failed.err
    assert queue.sql("SELECT count(*) FROM batches") == [(0,)]
    done = json.loads(reelq("submit", file, "--name", "b", "--json", "--skip-invalid").out)
    assert (done["added"], done["skipped"], done["batch"]["closed"]) == (1500, 1, True)


@pytest.mark.parametrize("database", ["postgres"])
def test_submit_killed_halfway_resumes_and_waits_out_a_full_queue(queue, tmp_path, monkeypatch):
    # Rows without ids, each of them twice. The limit keeps the first run from ever finishing.
    prompts = [f"A robot, take {number // 2}" for number in range(2400)]
    file = write_jsonl(tmp_path / "a.jsonl", [{"prompt": prompt} for prompt in prompts])
    monkeypatch.setenv("REELQ_API_KEY", keys.create(queue.db, "alice", max_queued=1500)[1])
    with serving(queue) as url, Client(url) as client:
        submit = [sys.executable, "-m", "reelq", "submit", file, "--name", "b", "--url", url]
        with subprocess.Popen(submit) as process:
            try:
                until(lambda: any(batch.rows for batch in client.batches.list()))
            finally:
                process.kill()
        assert not client.batches.get("b").closed

        write_jsonl(file, [{"prompt": prompt} for prompt in reversed(prompts)])
        with subprocess.Popen(submit, stderr=subprocess.PIPE, text=True) as process:
            try:
                assert any("Waiting for room" in line for line in process.stderr)
                assert client.batches.get("b").rows == 1500
                keys.set_limits(queue.db, "alice", Limits(max_queued=None))
                assert process.wait(PATIENCE) == 0
            finally:
                process.kill()
        batch = client.batches.get("b")
    assert (batch.rows, batch.superseded, batch.closed) == (2400, 0, True)
    requests = [json.loads(request) for (request,) in queue.sql("SELECT request FROM jobs")]
    assert sorted(request["prompt"] for request in requests) == sorted(prompts)
    assert len({(request["prompt"], request["seed"]) for request in requests}) == 2400


@on_sqlite
def test_a_batch_is_followed_and_steered(bench, reelq):
    bench.add([{"id": "[bold]\x1b[2J", "prompt": "A robot"}, *rows(3)])
    bench.do("close")
    bench.run("out_of_memory", "frozen", "ok")
    status = reelq("batch", "status", "b").out
    assert "3/4" in status and "rows an hour" in status and "to go" in status
    assert "out_of_memory  1     [bold] [2J: It was out_of_memory" in status
    for verb, expected in ("pause", "paused"), ("resume", "running"), ("cancel", "cancelled"):
        assert json.loads(reelq("batch", verb, "b", "--json").out)["status"] == expected
    watched = reelq("batch", "watch", "b", "--json", status=1)
    assert json.loads(watched.out)["counts"]["cancelled"] == 1
    assert "3 row(s) queued again" in reelq("batch", "retry", "b", "--reseed").out
    assert "1/4" in reelq("batch", "list").out
    missing = reelq("batch", "status", "c", "--json", status=1)
    assert json.loads(missing.out)["error"]["code"] == "not_found"


@pytest.mark.parametrize(
    "deployment", ["embedded", pytest.param("cluster", marks=pytest.mark.slow)]
)
def test_a_prompt_file_becomes_datasets_that_the_real_readers_load(
    live, tmp_path, monkeypatch, capsys
):
    reelq = runner(live.url, monkeypatch, capsys, tmp_path)
    structured = {"subjects": [{"description": "A crane"}], "background_setting": "A dock"}
    table = [{"id": "test_1", "prompt": "A robot", "scene": "lab"}, {"id": "b", **structured}]
    file = write_jsonl(tmp_path / "a.jsonl", table)
    with Receiver() as receiver:
        flags = "--name", "readers", "--num-outputs", 2, "--webhook-url", receiver.url, *QUICK
        reelq("submit", file, *flags)
        reelq("batch", "watch", "readers")
        event = receiver.wait_for(1).json
    assert (event["type"], event["data"]["rows"]) == ("batch.completed", 4)

    for format in "videofolder", "webdataset":
        reelq("export", "readers", format, "--format", format, "--include-flagged")
        samples = read_back(tmp_path / format, format)
        keys = [(record["id"], record["output_index"]) for record, _ in samples]
        assert keys == [("test_1", 0), ("test_1", 1), ("b", 0), ("b", 1)]
        assert json.loads(samples[2][0]["prompt"]) == structured
        for record, clip in samples:
            assert json.loads(record["provenance"])["request"]["seed"] == record["seed"]
            (tmp_path / "clip.mp4").write_bytes(clip)
            assert check_clip(tmp_path / "clip.mp4", 32, 32, 5, 24)
        assert len({clip for _, clip in samples}) == 4


@pytest.mark.parametrize("deployment", ["embedded"])
def test_the_example_makes_a_dataset(live, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", rows(2, size="32x32", num_frames=5, num_steps=2))
    script = Path(__file__).parents[2] / "examples" / "make_dataset.py"
    env = live.env | {"REELQ_URL": live.url}
    subprocess.run([sys.executable, script, file, "example"], cwd=tmp_path, env=env, check=True)
    assert [record["id"] for record, _ in read_back(tmp_path / "example", "videofolder")] == [
        "0",
        "1",
    ]


@pytest.mark.parametrize("deployment", ["embedded"])
def test_rows_may_start_from_an_image_have_sound_or_be_stills(live, tmp_path, monkeypatch):
    Image.linear_gradient("L").save(tmp_path / "first.png")
    (tmp_path / "broken.png").write_bytes(b"not an image")
    (tmp_path / "a.csv").write_text(
        "name,prompt,vision_path,enable_sound,num_frames\n"
        "a,A robot,first.png,,\n"
        "b,A crane,./first.png,TRUE,\n"
        "c,A lab,,,1\n"
        "d,A car,broken.png,,\n"
        f"e,A van,image_{'0' * 32},,\n"
    )
    uploaded, upload = [], Client.upload
    monkeypatch.setattr(Client, "upload", lambda *call: uploaded.append(call[1]) or upload(*call))
    quick = {"size": "32x32", "num_frames": 5, "num_inference_steps": 2}
    with Client(live.url) as client, Manifest(tmp_path / "a.csv", **quick) as manifest:
        assert client.batches.submit("modes", manifest, skip_invalid=True).added == 3
        assert sorted(Path(file).name for file in uploaded) == ["broken.png", "first.png"]
        broken, unknown = manifest.problems()
        assert broken.startswith("line 5: input: broken.png") and unknown.startswith(
            "line 6: input"
        )
        assert client.batches.wait("modes", timeout=PATIENCE).failures == []
        again = Manifest(tmp_path / "a.csv", **quick)
        assert client.batches.submit("modes", again, skip_invalid=True).unchanged == 3
        client.batches.export("modes", tmp_path / "out", format="webdataset")
    (first, _), (second, with_sound), (_, still) = read_back(tmp_path / "out", "webdataset")
    inputs = {json.loads(record["provenance"])["request"]["input"] for record in (first, second)}
    assert len(inputs) == 1 and inputs.pop().startswith("image_")
    with av.open(io.BytesIO(with_sound)) as clip:
        assert clip.streams.audio
    assert Image.open(io.BytesIO(still), formats=["PNG"]).size == (32, 32)


@pytest.mark.slow
def test_the_bulk_benchmark_measures_every_target(postgres):
    figures = bulk.measure(Settings(database_url=postgres.create_database()), rows=3000)
    assert len(figures) == 11 and all(figure.value > 0 for figure in figures)
    assert figures[0].detail.startswith("3,000 rows")


@pytest.mark.slow
def test_the_benchmark_of_commands_runs_each_at_both_sizes(postgres):
    figures = commands.measure(Settings(database_url=postgres.create_database()), rows=100)
    assert len(figures) == 32 and all(figure.value > 0 for figure in figures)
