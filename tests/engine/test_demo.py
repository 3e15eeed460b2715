"""The miniature that ships: an ordinary checkpoint, which draws what it is asked to."""

import subprocess
import sys
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch

from reelq.bench.reference import call_arguments, use_schedule
from reelq.client import Client
from reelq.engine.checkpoint.source import describe, fetch
from reelq.spec.layout import Layout
from reelq.spec.request import JobRequest
from reelq.spec.resolve import resolve
from support.engines import IMAGE, finish, load_engine

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT))  # for training/, which is not installed

from training import check, checkpoint, scenes  # noqa: E402
from training.painter import SCENES, Painter  # noqa: E402


@pytest.fixture(scope="module")
def demo():
    return load_engine("demo")


def painted(count):
    torch.manual_seed(0)
    clips = Painter(torch.device("cpu")).draw(count)
    return clips.frames.numpy(), clips.scenes.tolist()


@pytest.mark.slow
def test_pixel_check_reads_drawn_clips_and_rejects_others():
    clips, drawn = painted(12)
    for clip, index in zip(clips, drawn, strict=True):
        assert check.observe(clip) == (SCENES[index][0], SCENES[index][2])
    noise = np.random.default_rng(0).integers(0, 256, clips[0].shape, dtype=np.uint8)
    for wrong in (noise, clips[0][[0] * 25], np.zeros_like(noise)):
        assert check.observe(wrong) is None
    drawn = check.wandering_clip(0)
    assert check.fault_of(drawn.frames, drawn.colour, drawn.path) is None
    for wrong in (drawn.frames[[0] * 25], drawn.frames[::-1]):
        assert "off its path" in check.fault_of(wrong, drawn.colour, drawn.path)
    assert not {scene[:3] for scene in SCENES} & set(scenes.HELD_OUT)


@pytest.mark.slow
def test_service_follows_unseen_prompts_a_control_and_actions(new_site, tmp_path):
    site = new_site("embedded")
    site.start(model="demo")
    asked = [*check.scenes(16)[::5], ("red", "ball", "left", None)]
    jobs = [site.submit({"prompt": scenes.prompt(*scene), "seed": 1}) for scene in asked]
    unknown = site.submit({"prompt": "a forklift", "num_frames": 5, "num_inference_steps": 1})
    for scene, job in zip(asked, jobs, strict=True):
        job = site.succeeded(job)
        (tmp_path / "clip.mp4").write_bytes(site.download(job))
        assert check.observe(check.read_frames(tmp_path / "clip.mp4")) == (scene[0], scene[2])
        assert job["warnings"] == [] and not job["output"]["checks"]["frozen"]
    (warning,) = site.succeeded(unknown)["warnings"]
    assert all(word in warning for word in scenes.WORDS)

    with Client(site.url) as client:
        checker = check.Checker(client, tmp_path)
        assert [checker.controls(0), checker.actions(1), checker.inferred(2)] == [None] * 3


@pytest.mark.slow
def test_it_carries_on_from_an_image(demo):
    clips, (index,) = painted(1)
    colour, _, direction, _ = SCENES[index]
    recipe = resolve(JobRequest(prompt=f"It moves {direction}", input=IMAGE), demo.card)
    frames = finish(demo, demo.begin(recipe, {"input": clips[0, :1]})).frames
    assert np.abs(frames[0].astype(int) - clips[0, 0]).mean() < 4
    assert check.observe(frames) == (colour, direction)


def test_tokenizer_keeps_only_known_words(demo):
    recipe = resolve(JobRequest(prompt="Look: a RED, reddish ball—going left!"), demo.card)
    (positive, negative), _ = demo.text.tokenize(recipe)
    assert list(positive) == checkpoint.token_ids(["red", "ball", "left"])
    assert list(negative) == checkpoint.token_ids([])


def test_diffusers_loads_it_and_agrees(demo):
    pipe = diffusers.Cosmos3OmniPipeline.from_pretrained(
        fetch(demo.card), torch_dtype=torch.float32
    )
    request = JobRequest(prompt="a blue square moves up", num_frames=5, num_inference_steps=4)
    recipe = resolve(request, demo.card)
    use_schedule(pipe, demo.architecture.scheduler.model_dump(), recipe)
    theirs = pipe(recipe.prompt, **call_arguments(recipe)).video[0].numpy()
    ours = finish(demo, demo.begin(recipe, {})).latents
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


def test_it_is_small_and_splits_four_ways():
    card = describe("demo")
    assert sum(file.stat().st_size for file in fetch(card).rglob("*") if file.is_file()) <= 15e6
    assert Layout(tensor=2, ulysses=2).misfit(card.architecture.transformer) is None
    assert not card.guardrails


@pytest.mark.slow
def test_training_resumes_and_writes_a_checkpoint_that_loads(tmp_path):
    def train(part, seconds):
        flags = f"--output {tmp_path}/model --state {tmp_path} --device cpu --batch 0.01 --seconds"
        return ["training." + part, *flags.split(), str(seconds)]

    # One process, since importing diffusers takes longer than these few steps.
    script = (
        "import runpy, sys\nfor sys.argv in %r: runpy.run_module(sys.argv[0], run_name='__main__')"
    )
    runs = [train("vae", 1e-6), train("transformer", 1e-6), train("transformer", 1e-6)]
    done = subprocess.run(
        [sys.executable, "-c", script % runs], cwd=ROOT, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("step 1:") == 2 and "Resuming after 1 steps" in done.stdout
    assert load_engine(tmp_path / "model").card.vocabulary == scenes.WORDS
