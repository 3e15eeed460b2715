"""Transfer and chains of chunks in float32: against diffusers, and in every layout."""

import numpy as np
import pytest
import torch
from diffusers.models.transformers import transformer_cosmos3
from PIL import Image

from reelq.bench.reference import transfer_arguments, transfer_pipeline, use_schedule
from reelq.bench.transfer import compare
from reelq.engine import denoiser
from reelq.engine.checkpoint.source import describe
from reelq.spec.layout import Layout
from reelq.spec.memory import Residency
from reelq.spec.plan import GroupPlan
from support.actions import pixels
from support.checkpoints import KARRAS, checkpoint, pipeline
from support.engines import IMAGE, VIDEO, Clip, assert_same_clip, load_engine, slow
from support.oracle import engine, reference
from support.ranks import on_ranks, over_gloo_and_nccl
from support.transfer import BASE, given, recipe_with, run_chunks

# Each has the control's length, the number of chunks that it takes, and other fields.
CASES = {
    "three chunks, the last one mirrored": (20, 3, dict(controls=given(edge=1))),
    "an overlap that ends inside a latent frame, and both intervals": (
        14,
        2,
        dict(
            controls=given(seg=1),
            num_conditional_frames=3,
            negative_prompt="blurry",
            guidance_interval=[0, 990],
            control_guidance_interval=[900, 990],
        ),
    ),
    "release 2's guidance, which is diffusers' own": (
        9,
        1,
        dict(controls=given(edge=1), as_release=2),
    ),
    "shorter than a chunk, without text guidance": (3, 1, dict(controls=given(wsm=1))),
    "starting from the input, without overlap or control guidance": (
        12,
        2,
        dict(
            controls=given(depth=1),
            input=VIDEO,
            num_first_chunk_conditional_frames=2,
            num_conditional_frames=0,
            control_guidance=1,
            use_system_prompt=False,
        ),
    ),
}


def videos_for(recipe, length):
    return {name: pixels(length, 48, 32, seed) for seed, name in enumerate(recipe.inputs)}


def from_diffusers(recipe, videos, monkeypatch):
    pipe, latents = pipeline("nano"), []
    use_schedule(pipe, KARRAS | {"use_native_flow_schedule": False}, recipe)
    decode, config = pipe.vae.decode, pipe.vae.config
    mean, std = torch.tensor([config.latents_mean, config.latents_std])[..., None, None, None]
    monkeypatch.setattr(
        pipe.vae, "decode", lambda z: latents.append((z[0] - mean) / std) or decode(z)
    )
    arguments = transfer_arguments(recipe, {c.hint: videos[c.name] for c in recipe.controls})
    if "input" in videos:
        arguments["video"] = [*map(Image.fromarray, videos["input"])]
    frames = transfer_pipeline(pipe)(**arguments, output="videos")
    return Clip(pipe.scheduler.timesteps.tolist(), np.stack(latents), np.stack(frames))


@pytest.mark.parametrize("case", [*list(CASES)[:2], *map(slow, list(CASES)[2:])])
def test_one_control_matches_diffusers(case, monkeypatch):
    length, chunks, fields = CASES[case]
    recipe = recipe_with(engine("nano").card, length, schedule="checkpoint", **fields)
    videos = videos_for(recipe, length)
    ours = run_chunks(engine("nano"), recipe, videos)
    assert (len(ours.latents), len(ours.frames)) == (chunks, length)
    assert_same_clip(ours, from_diffusers(recipe, videos, monkeypatch))


@pytest.mark.parametrize(
    ("fields", "weights"),
    [
        ({}, [1.5, 1.5, -2]),
        ({"control_guidance": 1}, [3, -2]),
        ({"guidance_scale": 1}, [1.5, -0.5]),
        ({"guidance_interval": [0, 950]}, [1.5, -0.5, 0]),
        ({"control_guidance_interval": [0, 950]}, [3, 0, -2]),
        ({"as_release": 2}, [4.5, -1.5, -2]),
    ],
    ids=str,
)
def test_the_passes_weigh_what_they_weigh_in_vllm_omni(fields, weights):
    """In order: the prompt with the control, the prompt alone, and the negative prompt."""
    recipe = recipe_with(engine("nano").card, 9, controls=given(edge=1), **fields)
    branches = engine("nano").begin(recipe, videos_for(recipe, 9)).branches
    assert [branch.weights[0] for branch in branches] == weights


def test_diffusers_gets_the_control_guidance_divided_by_the_text_guidance():
    recipe = recipe_with(engine("nano").card, 9, controls=given(edge=1))
    arguments = transfer_arguments(recipe, {})
    assert (arguments["guidance_scale"], arguments["control_guidance"]) == (3, 0.5)


def test_several_controls_attend_one_at_a_time(monkeypatch):
    """diffusers attends to all controls at once, so its attention is replaced by NVIDIA's rule.

    That is `multi_control_two_way_attention` in cosmos-framework, written here with masks.
    """
    controls = given(seg=1, edge=5, depth=2)
    fields = dict(controls=controls, control_guidance=1.5, schedule="checkpoint")
    recipe = recipe_with(engine("nano").card, 9, **fields)
    videos, size, weights = videos_for(recipe, 9), 3 * 2, (5 / 8, 2 / 8, 1 / 8)
    ours = run_chunks(engine("nano"), recipe, videos)
    joint = from_diffusers(recipe, videos, monkeypatch)
    attention = transformer_cosmos3.dispatch_attention_fn

    def one_at_a_time(q, k, v, **options):
        if options.get("is_causal") or q.shape[1] != 4 * size:
            return attention(q, k, v, **options)
        stream_of_query = torch.arange(4 * size) // size
        stream_of_key = torch.cat([torch.full((k.shape[1] - 4 * size,), 3), stream_of_query])
        k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for x in (k, v))
        scores, out = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5, 0
        for index, weight in enumerate(weights):
            hidden = (stream_of_key != index) & (stream_of_key != 3)
            attended = torch.einsum(
                "bhqk,bkhd->bqhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v
            )
            share = (stream_of_query == index) + weight * (stream_of_query == 3)
            out = out + share[:, None, None] * attended
        return out

    monkeypatch.setattr(transformer_cosmos3, "dispatch_attention_fn", one_at_a_time)
    assert_same_clip(ours, from_diffusers(recipe, videos, monkeypatch))
    assert np.abs(ours.latents - joint.latents[:1]).max() > 0.01


@pytest.mark.parametrize("source", [IMAGE, slow(None), slow(VIDEO)])
def test_each_chunk_of_a_long_clip_continues_the_one_before(source):
    """The first is the plain clip, and the second is diffusers' video-to-video from its end."""
    fields = BASE | dict(input=source, use_system_prompt=False)
    chained = fields | dict(num_frames=13, num_conditional_frames=5)
    recipe = recipe_with(engine("nano").card, 5, **chained)
    start = np.random.default_rng(0).integers(0, 256, (recipe.input_frames, 32, 48, 3), np.uint8)
    ours = run_chunks(engine("nano"), recipe, {"input": start})

    generator = torch.Generator().manual_seed(recipe.seed)
    first = reference("nano", fields, generator=generator)
    unrounded = torch.cat([*engine("nano").model.video_decoder(torch.tensor(first.latents), 9)])
    end = dict(video=(unrounded[4:] / 255).detach().numpy(), condition_frame_indexes_vision=[0, 1])
    second = reference("nano", fields | {"input": None}, generator=generator, **end)
    frames = np.concatenate([first.frames, second.frames[5:]])
    assert_same_clip(ours, Clip(first.timesteps, np.stack([first.latents, second.latents]), frames))


@pytest.mark.slow
def test_the_benchmark_gives_diffusers_the_same_work():
    plan, fields = GroupPlan(describe("random:tiny")), {"num_video_frames_per_chunk": 5}
    (run,) = compare(plan, ["32x32"], fields, seconds=0, say=print)["runs"]
    assert run["latents_error"] < 1e-5 and run["step_seconds"] > 0 < run["diffusers_step_seconds"]


def keeping(ranks):
    return run_chunks(ranks, *with_a_kept_corner(ranks))


def two_controls(ranks):
    # Nothing divides 3 x 3 x 2 tokens by four, and 5 frames of overlap span two decoded pieces.
    fields = dict(controls=given(edge=1, depth=3), control_guidance=2, num_conditional_frames=5)
    recipe = recipe_with(ranks.card, 12, **fields | {"num_inference_steps": 2})
    return run_chunks(ranks, recipe, videos_for(recipe, 12))


def both_transfers(ranks):
    return two_controls(ranks), keeping(ranks)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [Layout(cfg=2, ulysses=2, hsdp=2), Layout(tensor=2, offload=True)],
    ids=lambda layout: layout.label,
)
@over_gloo_and_nccl
def test_every_axis_gives_one_ranks_transfer(layout, placed):
    resident = Residency(text=0, generation=0) if layout.offload else None
    plan = GroupPlan(describe(str(checkpoint("nano"))), layout, resident=resident)
    for clips in on_ranks(placed(plan), both_transfers):
        for clip, expected in zip(clips, both_transfers(engine("nano")), strict=True):
            assert_same_clip(clip, expected)


@pytest.mark.gpu
def test_float32_on_the_gpu_gives_the_cpus_transfer():
    on_gpu = load_engine(checkpoint("nano"), "cuda")
    assert_same_clip(two_controls(on_gpu), two_controls(engine("nano")))
    assert_same_clip(keeping(on_gpu), keeping(engine("nano")))


@pytest.mark.gpu
def test_graphs_give_a_transfer_the_same_bits(monkeypatch):
    on_gpu = load_engine("random:tiny", "cuda", dtype="bfloat16")
    replayed = two_controls(on_gpu)
    monkeypatch.setattr(denoiser, "GRAPH_TOKENS", 0)
    np.testing.assert_array_equal(replayed.latents, two_controls(on_gpu).latents)
    assert np.isfinite(replayed.latents).all()


def with_a_kept_corner(engine):
    """Two chunks, which keep their top left latent from the sixth frame on."""
    fields = dict(controls=given(edge=1), input=VIDEO, keep_mask=VIDEO)
    recipe = recipe_with(engine.card, 17, **fields)
    mask = np.zeros((17, 32, 48, 3), np.uint8)
    mask[5:, :16, :20] = 255
    videos = dict(control_edge=pixels(17, 48, 32), kept=pixels(17, 48, 32, seed=1), keep_mask=mask)
    return recipe, videos


def test_kept_latents_follow_the_inputs_at_each_noise_level():
    tiny = load_engine("random:tiny")
    recipe, videos = with_a_kept_corner(tiny)
    generation = tiny.begin(recipe, {name: frames[:9] for name, frames in videos.items()})
    video = generation.streams["video"]
    clean, start = tiny.model.video_encoder(torch.tensor(videos["kept"][:9])), video.latents
    first, *sigmas = generation.schedule.sigmas
    for sigma in sigmas:
        tiny.step(generation)
        error = (video.latents - clean.lerp(start, sigma / first)).abs().amax(dim=0)
        assert (error < 1e-4).nonzero().tolist() == [[2, 0, 0]]
