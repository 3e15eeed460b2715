"""The engine's benchmarks, on the CPU: their arithmetic and wiring, never their times."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from reelq.bench.quality import differences
from reelq.cli.main import app
from reelq.engine.model.transformer import TextTower
from reelq.spec.errors import CannotServe
from support.checkpoints import checkpoint
from support.engines import slow

SMALL = "--device cpu --size 64x64 --num-frames 9"


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """Keep the benchmarks to one thread, since on a busy machine more would spin for seconds."""
    torch.set_num_threads(1)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)


def bench(words, *more):
    result = CliRunner().invoke(
        app, ["bench", *words.split(), *map(str, more)], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return result.stdout


def results(words, *more):
    return json.loads(bench(words, *more, "--json"))


@pytest.mark.parametrize("model", ["random:tiny", slow("nano")])
def test_engine_and_diffusers_run_on_the_same_weights(model):
    model = model if ":" in model else checkpoint(model)
    (run,) = results(f"engine {model} {SMALL} --seconds 0")["runs"]
    assert run["against_diffusers"]["velocity"] < 1e-3
    assert (run["against_diffusers"]["frames_psnr"] or 99) > 70
    assert run["ours"]["steps_timed"] == run["diffusers"]["steps_timed"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("model", ["random:tiny-transfer-auto", "random:tiny-sim-auto"])
def test_a_job_of_several_cameras_is_timed_for_each_count(model):
    runs = results(f"transfer {model} {SMALL} --cameras 1 --cameras 2 --seconds 0")["runs"]
    assert [(run["cameras"], run["num_frames"]) for run in runs] == [(1, 9), (2, 9)]


@pytest.mark.slow
def test_bfloat16_is_held_against_float32(tmp_path):
    file = tmp_path / "engine.json"
    assert "against float32" in bench(
        f"engine random:tiny {SMALL} --seconds 0 --dtype bfloat16 -o", file
    )
    errors = json.loads(file.read_text())["runs"][0]["against_float32"]
    assert 1e-3 < errors["ours"]["velocity"] < 1.5 * errors["diffusers"]["velocity"] < 0.1


@pytest.mark.slow
def test_an_action_mode_runs_beside_diffusers_on_the_same_weights(monkeypatch):
    monkeypatch.setattr("reelq.bench.actions.MODES", ["forward_dynamics"])
    flags = "--device cpu --size 256p --action-chunk-size 4 --num-inference-steps 1 --repeats 1"
    (run,) = results(f"actions random:tiny {flags}")["runs"]
    assert run["latents_error"] < 1e-4


def test_prompts_from_files_are_encoded_again_at_each_size(tmp_path, monkeypatch):
    (tmp_path / "prompt.txt").write_text("word " * 30)
    (tmp_path / "negative.txt").write_text("word " * 50, encoding="utf-16")
    encoded, forward = [], TextTower.forward
    monkeypatch.setattr(
        TextTower, "forward", lambda tower, ids: encoded.append(ids.shape[1]) or forward(tower, ids)
    )
    runs = results(
        f"engine random:tiny {SMALL} --size 32x32 --seconds 0 --no-reference",
        *("--prompt-file", tmp_path / "prompt.txt"),
        *("--negative-prompt-file", tmp_path / "negative.txt"),
    )["runs"]
    assert [run["text_tokens"] for run in runs] == [[36, 56]] * 2
    assert encoded.count(36) == encoded.count(56) == 2
    assert "diffusers" not in runs[0]


def test_engine_benchmark_takes_one_gpu():
    with pytest.raises(CannotServe, match="runs on one GPU"):
        bench("engine random:tiny --ulysses-degree 2")


@pytest.mark.slow
def test_ranks_count_the_bytes_that_each_axis_sends():
    runs = results(f"ranks random:tiny {SMALL} --gpus 2")["runs"]
    sent = {run["label"]: run["step_bytes"] // 4 for run in runs}
    # 12 tokens in each of 2 branches; 2 layers, 64 wide, with 8 + 2 + 2 heads of 16.
    half, output = 12, 12 * 192
    assert sent == {
        "single": 0,
        "cfg2": 48 * 3 * 4 * 4,
        "ulysses2": 2 * half * (12 + 8) * 16 // 2 + output,
        "tp2": 2 * 4 * half * 64 + output,
        "cfg2-hsdp2": sent["cfg2"] + 64 * (2 * 10 * 16 + 3 * 128),
        "ulysses2-hsdp2": sent["ulysses2"] + 64 * (2 * 10 * 16 + 3 * 128),
    }


def test_quality_compares_each_approximation_with_the_exact_clip(tmp_path):
    picture = tmp_path / "quality.png"
    words = f"quality random:tiny {SMALL} --num-inference-steps 12 --prompt a --picture"
    exact, fp8, cache, *others = results(words, picture)["runs"]
    assert [run["speedup"] for run in others[-2:]] == ["fast", "fast,guidance_cache"]
    assert (exact["psnr"], exact["ssim"], exact["flicker"]) == (None, pytest.approx(1), 0)
    assert fp8["computed_steps"] == 12 > cache["computed_steps"]
    assert all(20 < run["psnr"] < 80 and run["flicker"] > 0 for run in (fp8, cache))
    assert Image.open(picture).size == (8 * 66, 16 + 2 * 66)


@pytest.mark.slow
def test_a_forced_share_is_timed_over_a_whole_round_after_the_dense_steps(monkeypatch):
    monkeypatch.setenv("REELQ_FORCE_SPARSE_SHARE", "0.4")
    words = "engine random:tiny --device cpu --size 320x320 --num-frames 21 --no-reference"
    (run,) = results(words, "--speedup=sparse", "--num-inference-steps=12", "--seconds=0")["runs"]
    report = run["sparse_attention"]
    assert run["ours"]["steps_timed"] == 3 + 6 and report["forced_share"] == 0.4
    # Of 600 keys, 72 fill no page, and one page of 176 comes nearest to the share.
    assert report["share"] == pytest.approx((3 + 6 * (72 + 176) / 600) / 9, abs=1e-4)


def test_steady_error_is_not_flicker():
    exact = np.full((4, 16, 16, 3), 100, np.uint8)
    blinking = exact + np.array([0, 10, 0, 10], np.uint8)[:, None, None, None]
    steady = differences(exact + 10, exact, torch.device("cpu"))
    assert steady == pytest.approx({"psnr": 28.1308, "ssim": 0.995476, "flicker": 0}, rel=1e-5)
    assert differences(blinking, exact, torch.device("cpu"))["flicker"] == 10


@pytest.mark.slow
def test_jobs_are_timed_through_a_server(live):
    found = results("jobs --size 64x64 --speedup none --speedup cache --backlog 3 --url", live.url)
    assert [run["provenance"]["approximations"] for run in found["runs"]] == [[], ["cache"]]
    for run in found["runs"]:
        assert 0 < run["prompt_to_frames_seconds"] < run["post_to_mp4_seconds"]
        after = run["frames_to_result_seconds"]
        assert 0 < after < run["post_to_mp4_seconds"] - run["prompt_to_frames_seconds"]
    assert found["backlog"]["busy_seconds"] > 0 and found["backlog"]["jobs"] == 3
    assert found["backlog"]["mean_timings"]["denoise"] > 0
    assert "signature" not in str(found), "a results file is passed around, so it holds no link"


def test_weights_benchmark_weighs_each_kind_of_step_by_its_count():
    made = results(f"weights random:tiny {SMALL} --num-inference-steps 8")
    assert len({run["variant"] for run in made["runs"]}) == 6
    for run in made["runs"]:
        denoise = 6 * run["outer_step_seconds"] + 2 * run["inner_step_seconds"]
        total = run["begin_seconds"] + denoise + made["decode_seconds"]
        assert run["total_seconds"] == pytest.approx(total)


@pytest.mark.slow
def test_resume_compares_two_servers_and_restarts_one(monkeypatch):
    monkeypatch.setenv("REELQ_CHECKPOINT_SECONDS", "0.2")
    monkeypatch.setenv("REELQ_GRACE_SECONDS", "0")
    found = results(f"resume random:tiny {SMALL} --num-inference-steps 100")
    [without], [saving] = (found[f"gpu_seconds_{way}_saving"] for way in ("without", "with"))
    assert found["cost_of_saving"] == saving / without - 1
    assert found["steps_done_at_sigterm"] >= 25 and found["same_bytes"]
