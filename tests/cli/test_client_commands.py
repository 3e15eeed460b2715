import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from reelq.media.gate import check_clip
from support.service import HELD, until

pytestmark = pytest.mark.parametrize("deployment", ["embedded"])


@pytest.fixture
def url(live):
    return live.url


def test_generate_turns_flags_into_a_request_and_saves_the_clip(reelq, tmp_path):
    (tmp_path / "negative.txt").write_text("blurry\r\ncafé\r\n", encoding="utf-16", newline="")
    flags = "--size 48x32 --num-frames 6 --fps 12 --seed 7 --lossless --guidance-interval 100 900"
    more = ("--negative-prompt-file", "negative.txt", "--metadata", '{"a": 1}', "--no-guardrails")
    output = reelq("generate", "a ball", "-o", "a.mp4", "--json", *flags.split(), *more)
    job = json.loads(output.out)
    assert job["request"] == {
        "prompt": "a ball",
        "negative_prompt": "blurry\ncafé",
        "size": "48x32",
        "num_frames": 6,
        "fps": 12,
        "seed": 7,
        "lossless": True,
        "guidance_interval": [100, 900],
        "guardrails": False,
        "metadata": {"a": 1},
    }
    assert check_clip(job["path"], 48, 32, 9, 12) == job["output"]["checks"]
    assert "warning: num_frames was rounded up" in output.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((), "Describe the clip"),
        (("prompt.json",), "--prompt-file prompt.json"),
        (("--prompt-file", "missing.txt"), "cannot read missing.txt"),
        (("a", "--size", "100x100"), "96x96"),
        (("a", "--metadata", "{"), "--metadata"),
        (("a", "-o", "missing/clip.mp4"), "Cannot write"),
        (("a", "--dtype", "float32"), "Engine flags"),
        (("a", "--model", "nvidia/Cosmos3-Nano"), "random:tiny (pool default)"),
        (("a", "--url", "localhost:1"), "not a server's URL"),
    ],
)
def test_generate_refuses_with_a_reason(reelq, tmp_path, arguments, words):
    output = reelq("generate", *arguments, "--json", status=1)
    assert words in json.loads(output.out)["error"]["message"]
    assert words in output.err
    assert list(tmp_path.iterdir()) == []


def test_generate_draws_a_bar_and_ctrl_c_cancels_the_job(live, tmp_path):
    flags = [f"--{k.replace('_', '-')}={v}" for k, v in HELD.items() if k != "prompt"]
    flags.insert(0, HELD["prompt"])
    command = [sys.executable, "-m", "reelq", "generate", "--url", live.url, *flags]
    screen, terminal = pty.openpty()
    env = live.env | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(command, stderr=terminal, cwd=tmp_path, env=env) as process:
        os.close(terminal)
        shown = bytearray()
        until(lambda: shown.extend(os.read(screen, 65536)) or b" of 40" in shown)
        process.send_signal(signal.SIGINT)
        until(lambda: shown.extend(os.read(screen, 65536)) or b"is cancelled" in shown)
    os.close(screen)
    assert process.returncode == 130 and "━" in shown.decode()
    assert live.http.get("/jobs").json()["data"][0]["status"] == "cancelled"


def test_jobs_lists_shows_waits_downloads_and_deletes(live, reelq, tmp_path):
    job = live.submit(prompt="[bold]red[/] \x1b[2J\nball")
    name = job["id"]
    assert json.loads(reelq("jobs", "wait", name, "--json").out)["status"] == "succeeded"
    _, row = reelq("jobs", "--limit", "1").out.splitlines()
    assert row.startswith(name) and row.endswith("[bold]red[/]  [2J ball")
    assert json.loads(reelq("jobs", "list", "--json", "--limit", "1").out)[0]["id"] == name
    assert "after show" in reelq("jobs", "--url", live.url, "show", name, status=2).err
    assert "succeeded" in reelq("jobs", "show", name).out
    assert reelq("jobs", "download", name).out == f"{name}.mp4\n"
    assert (tmp_path / f"{name}.mp4").read_bytes() == live.download(job)
    reelq("jobs", "delete", name)
    gone = reelq("jobs", "show", name, "--json", status=1)
    assert json.loads(gone.out)["error"]["code"] == "not_found"


def test_waiting_for_a_job_that_does_not_succeed_exits_with_1(live, reelq):
    name = live.submit(HELD)["id"]
    assert "still" in reelq("jobs", "wait", name, "--timeout", "0", status=1).err
    reelq("jobs", "cancel", name)
    assert json.loads(reelq("jobs", "wait", name, "--json", status=1).out)["status"] == "cancelled"
    assert "was cancelled" in reelq("jobs", "download", name, status=1).err


def test_keys_can_be_made_before_a_server_first_starts(reelq, tmp_path, monkeypatch):
    monkeypatch.delenv("REELQ_URL")
    assert "--data-dir" in reelq("keys", "list", status=1).err
    assert list(tmp_path.iterdir()) == []
    secret = reelq("keys", "create", "--tenant", "ann", "--label", "laptop").out.strip()
    reelq("keys", "limit", "--tenant", "ann", "--max-priority", "bulk")
    assert "no tenant" in reelq("keys", "limit", "--tenant", "anne", status=1).err
    assert "is not a name" in reelq("keys", "create", "--tenant", "a b", status=1).err
    assert "no such key" in reelq("keys", "revoke", "key_0", status=1).err
    reelq("keys", "revoke", secret)
    (key,) = json.loads(reelq("keys", "list", "--json").out)
    assert (key["label"], key["max_priority"], bool(key["revoked_at"])) == ("laptop", "bulk", True)
    table = reelq("keys", "list").out
    assert key["id"] in table and secret not in table


def test_help_shows_long_flags_whole(reelq, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert "--enable-layerwise-offload" in reelq("serve", "--help").out
    assert "--condition-frame-indexes-vision" in reelq("generate", "--help").out
