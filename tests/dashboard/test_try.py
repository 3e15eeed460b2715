"""Try a prompt offers what the model has, and shows requests that run as they stand."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
from playwright.sync_api import expect
from safetensors.torch import save_file

from reelq.jobs.auth import keys
from reelq.spec.presets import RANDOM_MODELS
from support.pages import (
    MARKUP,
    PLAYS,
    click,
    comes_true,
    embedded,
    fill,
    follow,
    generate,
    sign_in,
    status,
    visit,
)
from support.samples import counting, image, video
from support.service import QUICK

pytestmark = pytest.mark.slow

AWKWARD = f"It's \"{MARKUP}\" $(touch ran) `touch ran` $HOME \\n !! ''' é 🤖\nJSON\ntouch ran\n\\"
ODD_NAME = '-it\'s "$(touch ran)";type=a,b\\.mp4'


def submitted(page, site):
    """Return the request of the job that Generate makes."""
    with page.expect_response(lambda answer: answer.url.endswith("/jobs")) as answer:
        click(page, "Generate")
    assert answer.value.status == 202, answer.value.text()
    return site.succeeded(answer.value.json())["request"]


def run_snippets(page, folder, **variables):
    env = os.environ | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"} | variables
    for name, program in {"curl": ["sh", "-e"], "Python": [sys.executable]}.items():
        code = page.get_by_role("region", name=name).locator("pre").text_content()
        done = subprocess.run([*program, "-c", code], cwd=folder, env=env, capture_output=True)
        assert done.returncode == 0 and b'"error":{' not in done.stdout, done


def test_controls_and_an_adapter_reach_the_job_and_curl_and_python_make_the_same(
    page, new_site, tmp_path
):
    factors = {"lora_A": torch.ones(2, 128), "lora_B": torch.ones(64, 2)}
    tensors = {f"layers.0.self_attn.to_add_out.{n}.weight": factor for n, factor in factors.items()}
    adapter = tmp_path / "arm.safetensors"
    save_file(tensors, adapter)
    (tmp_path / ODD_NAME).write_bytes(video())
    (tmp_path / "depth.mp4").write_bytes(video(counting(8)))
    site = new_site("embedded")
    site.migrate()
    key = keys.create(site.db, "ops", admin=True)[1]
    site.http.headers["Authorization"] = f"Bearer {key}"
    site.start("--lora", f"arm={adapter}")

    visit(page, site, "try")
    sign_in(page, key)
    page.get_by_label("Adapter").select_option("arm")
    page.get_by_label("Input").set_input_files(tmp_path / ODD_NAME)
    for kind in ("Edge", "Depth"):
        page.get_by_label(kind, exact=True).check()
    page.get_by_label("Edge preset").select_option("low")
    page.get_by_label("Depth video").set_input_files(tmp_path / "depth.mp4")
    texts = dict(prompt=AWKWARD, negative_prompt="true")
    fill(page, QUICK | texts | {"seed": 2**63 - 1, "scale": 0.5, "depth.weight": 2})
    request = submitted(page, site)
    assert request.items() >= (texts | {"seed": 2**63 - 1}).items()
    assert request["lora"] == {"name": "arm", "scale": 0.5}
    assert request["controls"]["edge"] == {"preset": "low"}
    assert request["controls"]["depth"]["weight"] == 2
    assert request["controls"]["depth"]["input"] != request["input"]
    comes_true(page, PLAYS)

    assert key not in page.content()
    run_snippets(page, tmp_path, REELQ_API_KEY=key)
    jobs = [site.succeeded(job) for job in site.http.get("/jobs").json()["data"]]
    assert [job["request"] for job in jobs] == [request] * 3
    assert (tmp_path / f"{jobs[0]['id']}.mp4").read_bytes() == site.download(jobs[2])
    assert not (tmp_path / "ran").exists()


@embedded
def test_actions_come_from_a_file_or_json_and_mistakes_are_named(page, live, tmp_path):
    def choose(label, name, content):
        file = {"name": name, "mimeType": "application/octet-stream", "buffer": content}
        page.get_by_label(label).set_input_files(file)

    visit(page, live, "try")
    choose("Input", "notes.png", b"no image")
    expect(page.get_by_role("alert")).to_contain_text("notes.png")
    choose("Input", "start.png", image())
    expect(page.locator(".chosen")).to_contain_text("start.png, 64")
    page.get_by_label("Action mode").select_option("forward_dynamics")
    page.get_by_label("Domain").select_option("pusht")
    numbers = dict(size="256p", num_inference_steps=2, action_chunk_size=4)
    generate(page, numbers | {"action": "0, 0.5\n0, up"})
    expect(page.get_by_role("alert")).to_contain_text('line 2: "up"')

    moves = [[0, 1], [0.5, 1], [-1, 0], [-1e-1, 0]]
    choose(".npy file", "moves.csv", b",0,1\n0,0.0,1.0\n1,0.5,1.0\n2,-1.0,0.0\n3,-0.1,0.0\n")
    expect(page.locator("[name=action]")).to_have_value("[[0,1],\n [0.5,1],\n [-1,0],\n [-0.1,0]]")
    expect(page.get_by_role("alert")).to_have_count(0)
    assert submitted(page, live)["action"] == moves
    fill(page, {"action": json.dumps({"data": moves[::-1]})})
    request = submitted(page, live)
    assert request["action"] == moves[::-1]
    (tmp_path / "start.png").write_bytes(image())
    follow(page, "Jobs"), follow(page, "Try a prompt")
    expect(page.locator(".trace small")).to_have_text(["-1 to 0.5", "0 to 1"])
    run_snippets(page, tmp_path)
    again = [
        live.succeeded(job)["request"] for job in live.http.get("/jobs?limit=2").json()["data"]
    ]
    assert again == [request] * 2  # That includes the seed, which the first job drew.
    (saved,) = tmp_path.glob("*.actions.json")
    assert json.loads(saved.read_text())["data"] == moves[::-1]

    page.get_by_label("Action mode").select_option("")  # The hidden fields must not be sent.
    fill(page, QUICK)
    page.reload()
    assert submitted(page, live).keys() == {*QUICK, "input", "seed", "pool", "priority"}


def test_the_form_offers_only_what_the_chosen_model_has(page, queue, served):
    queue.join(), queue.join("small", ("edge",), RANDOM_MODELS["random:edge"])
    visit(page, served, "try")
    page.get_by_label("With sound").check()
    expect(page.get_by_label("Size")).to_have_attribute("placeholder", "64x64")
    expect(page.get_by_label("Adapter")).to_have_count(0)
    page.get_by_label("Model").select_option("edge")
    expect(page.get_by_label("With sound")).to_have_count(0)
    generate(page, {"prompt": "A robot"})
    expect(status(page)).to_have_text("Queued")
    assert queue.sql("SELECT pool FROM jobs") == [("edge",)]


def test_two_files_of_one_name_are_named_by_their_uploads(page, queue, served):
    queue.join()
    visit(page, served, "try")
    page.get_by_label("Depth", exact=True).check()
    for label, frames in {"Input": None, "Depth video": counting(8)}.items():
        file = {"name": "take.mp4", "mimeType": "video/mp4", "buffer": video(frames)}
        page.get_by_label(label).set_input_files(file)
    expect(page.locator(".chosen")).to_have_count(2)
    code = page.get_by_role("region", name="Python").inner_text()
    assert set(re.findall(r"video_\w+", code)) == {
        row.id for row in queue.sql("SELECT id FROM uploads")
    }
    assert "take.mp4" not in code
