"""`reelq bench serve` against a server whose every answer the test chooses."""

import hashlib
import json
import threading
import time
import xml.etree.ElementTree as ET
from collections import Counter
from email import message_from_bytes
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

from reelq.bench.serving.figures import derive
from reelq.bench.serving.record import read
from reelq.bench.serving.request import Request
from reelq.bench.serving.run import Benchmark, Target
from reelq.media.mp4 import Mp4Writer
from reelq.spec.errors import ReelqError
from reelq.spec.layout import parse_layouts
from support.commands import runner
from support.receiver import whole_body
from support.servers import free_port

SHAPE = dict(size="64x64", num_frames=9)
FLAGS = ("--size", "64x64", "--num-frames", "9")
FORMAT_1 = Path(__file__).with_name("serve-format-1.json")


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    path = tmp_path_factory.mktemp("clips") / "clip.mp4"

    def clip(frames=9, width=64, fps=24, speed=4, level=255):
        pictures = np.zeros((frames, 64, width, 3), np.uint8)
        for number, picture in enumerate(pictures):
            picture[16:40, number * speed : number * speed + 16] = level
        with Mp4Writer(path, width, 64, fps) as writer:
            writer.write(pictures)
        return path.read_bytes()

    return dict(
        good=clip(),
        truncated=clip()[:-150],
        blank=clip(level=0),
        frozen=clip(speed=0),
        wide=clip(width=80),
        short=clip(frames=5),
        slow=clip(fps=12),
        empty=b"",
        page=b"<html>Hello</html>",
    )


class Omni(ThreadingHTTPServer):
    """A mock server that answers as `script` says, and after that with good clips."""

    def __init__(self, clips, script, together):
        super().__init__(("127.0.0.1", 0), Handler)
        self.clips, self.script, self.forms = clips, iter(script), []
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock, self.in_flight, self.most_in_flight = threading.Lock(), 0, 0
        self.together = threading.Barrier(together)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, whole_body(self)
        if body is None:
            return
        message = message_from_bytes(
            f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode() + body
        )
        form = {
            part.get_param("name", header="content-disposition"): part.get_payload()
            for part in message.get_payload()
        }
        with server.lock:
            server.forms.append(form)
            answer = next(server.script, "good")
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        if answer == "together":
            server.together.wait(60)
        time.sleep(0.3 if answer == 500 else 0.01)
        with server.lock:
            server.in_flight -= 1
        if isinstance(answer, int):
            return self.send_error(answer)
        clip = server.clips.get(answer, server.clips["good"])
        self.send_response(200)
        self.send_header("Content-Length", len(clip) + (answer == "hang up"))
        self.send_header("X-Model", "nvidia/Cosmos3-Nano")
        self.send_header("X-Peak-Memory-MB", f"{1000 + len(server.forms):.3f}")
        self.end_headers()
        self.wfile.write(clip)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def omni(clips):
    servers = []

    def start(*script, together=1):
        server = Omni(clips, script, together)
        servers.append(server)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def reelq(monkeypatch, capsys, tmp_path):
    command = runner("", monkeypatch, capsys, tmp_path)

    def bench(*arguments, status=0):
        output = command("bench", *arguments, status=status)
        return output.out if status == 0 else output.err

    return bench


def run(*servers, requests=24, concurrency=1, **target):
    benchmark = Benchmark(Request.of(SHAPE), requests, 60, print)
    return benchmark.run(Target([server.url for server in servers], **target), concurrency)


def test_only_clips_that_pass_the_gate_earn_seconds(reelq, omni, clips, tmp_path):
    bad = ["truncated", "blank", "frozen", "wide", "short", "slow", "empty", "page", "hang up"]
    server, file = omni("good", "good", *bad, *["good"] * 13, 500), tmp_path / "run.json"
    shown = reelq("serve", "--url", server.url, *FLAGS, "-o", file)
    assert "14/24" in shown and "6 invalid, 1 blank, 1 frozen, 1 no_answer, 1 http_error" in shown

    (written,) = json.loads(file.read_text())["runs"]
    attempts = written["attempts"]
    assert [attempt["verdict"] for attempt in attempts[:4]] == [
        "valid",
        "invalid",
        "blank",
        "frozen",
    ]
    assert attempts[2]["sha256"] == hashlib.sha256(clips["blank"]).hexdigest()
    assert written["warm_ups"][0]["finished"] <= attempts[0]["sent"]
    assert written["environment"]["model"] == "nvidia/Cosmos3-Nano"

    (figures,) = json.loads(reelq("report", file, "--json", "--node-price", 30))
    window = attempts[-1]["finished"] - attempts[0]["sent"]  # The last one failed, and slowly.
    assert window > 0.3 + 23 * 0.01
    assert figures["video_seconds_per_node_hour"] == pytest.approx(14 * 9 / 24 / window * 3600)
    assert figures["cost_per_video_second"] == pytest.approx(30 * window / 3600 / (14 * 9 / 24))
    assert figures["peak_memory_mb"] == 1024


def test_figures_of_a_first_format_file():
    first, second, rerun = derive(read(FORMAT_1), node_price=36)
    # Valid after 10, 20 and 30 s, then a failure of 40 s: three clips of 8 s in 100 s.
    assert (first.attempts, first.valid, first.failures) == (4, 3, {"frozen": 1})
    assert (first.mean_latency_seconds, first.p50_latency_seconds) == (20, 20)
    assert first.p95_latency_seconds == pytest.approx(29)
    assert first.video_seconds_per_node_hour == pytest.approx(864)
    assert first.cost_per_video_second == pytest.approx(1 / 24)
    assert (second.video_seconds_per_node_hour, second.mean_latency_seconds) == (0, None)
    assert second.cost_per_video_second is None
    assert (first.drift, rerun.drift) == (None, pytest.approx(720 / 864 - 1))


def test_the_default_request_is_the_studys():
    form = Request.of({}).form(17)
    assert form.items() >= dict(size="1280x720", num_frames="189", fps="24", seed="17").items()
    assert form["num_inference_steps"] == "35"
    assert json.loads(form["extra_params"])["guardrails"] is False
    other = Request.of(dict(size="256p", num_frames=10, speedup="fp8", flow_shift=3.0)).form(1)
    assert (other["size"], other["num_frames"], other["flow_shift"]) == ("320x192", "13", "3.0")
    assert json.loads(other["extra_params"])["speedup"] == "fp8"


def test_each_replica_gets_a_warm_up_and_one_request_at_a_time(omni):
    steady, broken = omni(), omni("good", *[503] * 12)
    result = run(steady, broken)
    assert [(len(server.forms), server.most_in_flight) for server in (steady, broken)] == [
        (13, 1)
    ] * 2
    measured = steady.forms[1:] + broken.forms[1:]
    assert Counter(form["seed"] for form in measured) == {"17": 8, "23": 8, "41": 8}
    assert len({(form["prompt"], form["negative_prompt"]) for form in measured}) == 1
    assert Counter(attempt.verdict for attempt in result.attempts) == {
        "valid": 12,
        "http_error": 12,
    }


def test_concurrency_counts_for_each_replica(omni):
    server = omni("good", "good", *["together"] * 12, together=6)
    result = run(server, requests=12, concurrency=3, replicas=2)
    assert (len(result.warm_ups), server.most_in_flight) == (2, 6)


def test_a_mistake_ends_the_benchmark_at_its_warm_up(reelq, omni):
    assert "No answer" in reelq("serve", "--url", f"http://127.0.0.1:{free_port()}", status=1)
    with pytest.raises(ReelqError, match="refuses the request: HTTP 401"):
        run(omni(401))


def test_the_chart_names_each_run_as_text(reelq, tmp_path):
    reelq("report", FORMAT_1, "--chart", tmp_path / "chart.svg")
    texts = set(ET.parse(tmp_path / "chart.svg").getroot().itertext())
    assert {"<b>$1 x $8", "Valid video-seconds per node-hour"} <= texts


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-40], "not a whole file"),
        (lambda data: b"\xff\xfe\xfd", "it is not text"),
        (lambda data: data.replace(b'"serve"', b'"engine"'), "benchmark: Input should be"),
        (lambda data: data.replace(b'"format": 1', b'"format": 2'), "upgrade reelq"),
    ],
)
def test_another_file_is_refused(tmp_path, change, message):
    file = tmp_path / "run.json"
    file.write_bytes(change(FORMAT_1.read_bytes()))
    with pytest.raises(ReelqError, match=message):
        read(file)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again_reads_the_same(tmp_path, encoding):
    file = tmp_path / "run.json"
    file.write_text(FORMAT_1.read_text(), encoding, newline="\r\n")
    assert read(file) == read(FORMAT_1)


def test_layouts_are_the_studys_unless_degrees_are_given():
    parsed = parse_layouts("1x8, 2x4,4x2,8x1,1xtp8,2xcfg2-ulysses2-offload", "--layouts")
    assert [f"{replicas} {layout.label}" for replicas, layout in parsed] == [
        *("1 cfg2-ulysses4-hsdp8", "2 tp4", "4 tp2", "8 single"),
        *("1 tp8", "2 cfg2-ulysses2-offload"),
    ]
    for wrong in ("8", "0x1", "1x0", "1x8,", "1xring2", "1xtp2-tp4"):
        with pytest.raises(ReelqError, match="--layouts"):
            parse_layouts(wrong, "--layouts")


def test_a_sweep_refuses_its_last_layout_before_it_starts_the_first(reelq):
    said = reelq("serve", "--model", "random:tiny", "--layouts", "1x1,1x3", status=1)
    assert "does not divide" in said and "Starting" not in said


@pytest.mark.slow
def test_a_sweep_on_cpu_ranks_runs_each_layout_and_the_first_again(reelq, tmp_path):
    file, model = tmp_path / "sweep.json", ("--model", "random:tiny", "--device", "cpu")
    quick = ("--num-inference-steps", 2, "--requests", 3)
    reelq("serve", *model, *FLAGS, *quick, "--layouts", "1x1,1x2", "-o", file)
    runs = read(file).runs
    assert [(run.layout, run.gpus_per_replica, run.rerun) for run in runs] == [
        ("single", 1, False),
        ("tp2", 2, False),
        ("single", 1, True),
    ]
    assert all(attempt.verdict == "valid" for run in runs for attempt in run.attempts)
    assert [attempt.sha256 for attempt in runs[0].attempts] == [
        attempt.sha256 for attempt in runs[2].attempts
    ]
    assert runs[0].environment.model == "random:tiny" and "torch" in runs[0].environment.versions
    assert runs[0].attempts[0].peak_memory_mb > 0
