import json
import os
import subprocess
import sys
import time
from datetime import timedelta

import pytest

pytestmark = pytest.mark.parametrize("database", ["sqlite"])


@pytest.fixture
def in_tokyo():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        yield
    time.tzset()


def test_jobs_are_filtered_by_error_and_by_local_or_zoned_time(queue, cli, in_tokyo):
    def listed(*flags):
        return len(json.loads(cli("jobs", "--json", *flags).out))

    later = queue.submit().created_at + timedelta(minutes=1)
    for moment in later.isoformat(), later.astimezone().replace(tzinfo=None).isoformat():
        assert (listed("--created-before", moment), listed("--created-after", moment)) == (1, 0)
    earlier = later.astimezone().replace(tzinfo=None) - timedelta(minutes=2)
    assert listed("--created-after", earlier) == 1
    assert listed("--error-code", "expired") == 0
    assert "is not like 2026" in cli("jobs", "--created-after", "today", status=2).err


def test_a_paused_batchs_jobs_say_so(queue, cli, tmp_path):
    queue.join()
    (tmp_path / "rows.txt").write_text("a ball\n")
    cli("submit", "rows.txt", "--name", "a", "--paused")
    assert cli("jobs").out.splitlines()[1].split()[1] == "paused"


def test_models_shows_what_each_pool_can_do(queue, cli):
    assert "No pool" in cli("models").err
    queue.join()
    (model,) = json.loads(cli("models", "--json").out)
    shown = cli("models").out
    assert model["model"] in shown and "text_to_video" in shown
    assert f"--num-frames {model['defaults']['num_frames']}" in shown


def test_a_pipe_in_a_code_page_gets_every_letter(queue, cli):
    queue.submit(prompt="赤いボール")
    command = [sys.executable, "-m", "reelq", "jobs"]
    env = os.environ | {"PYTHONIOENCODING": "cp1252"}
    assert "赤いボール" in subprocess.check_output(command, env=env).decode()
