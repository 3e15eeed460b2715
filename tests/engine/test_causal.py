"""The causal models give a plain reference's clip, in every layout and with every option."""

import functools
from unittest import mock

import numpy as np
import pytest
import torch

from reelq.engine.causal import rounded
from reelq.engine.chain import Chain
from reelq.engine.checkpoint.source import describe
from reelq.engine.graphs import GraphRecorder
from reelq.engine.modes import encode_frames
from reelq.engine.warm_up import warm_up
from reelq.spec.errors import CannotServe
from reelq.spec.layout import Layout
from support.causal import Reference, checkpoint, inputs_of, recipe_for, run, write_checkpoint
from support.engines import IMAGE, VIDEO, assert_same_clip, load_engine, slow, with_wide_heads
from support.hopper import DEVICES, on_hopper
from support.ranks import on_ranks, over_gloo_and_nccl
from support.weights import engine_of, peft_adapter, served

KINDS = ["transfer", "bimanual"]
# The ring turns more than once, and the last latent frame is not full.
FRAMES = {"transfer": 31, "bimanual": 35}


@functools.cache
def engine_for(kind):
    return load_engine(checkpoint(kind))


@functools.cache
def reference(kind, frames, **fields):
    engine = engine_for(kind)
    recipe = recipe_for(engine.card, frames, **fields)
    return Reference(checkpoint(kind), recipe, engine.text.tokenize(recipe)[0][0]).clip()


def render(engine, frames, **fields):
    return run(engine, recipe_for(engine.card, frames, **fields))[0]


def error_of(clip, exact):
    return np.linalg.norm(clip.latents - exact.latents) / np.linalg.norm(exact.latents)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "window",
    [
        {},
        dict(kv_cache_inference_size=0),
        slow(dict(kv_cache_inference_size=3, attention_sink_size=0)),
        slow(dict(kv_cache_inference_size=3, attention_sink_size=2)),
    ],
)
def test_a_clip_is_that_of_dense_masks(kind, window):
    clip = render(engine_for(kind), FRAMES[kind], **window)
    assert len(clip.frames) == FRAMES[kind]
    assert_same_clip(clip, reference(kind, FRAMES[kind], **window))
    if window:
        assert error_of(clip, reference(kind, FRAMES[kind])) > 1e-3


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("bimanual", Layout(tensor=2)),
        slow("transfer", Layout(ulysses=2)),
        slow("transfer", Layout(tensor=2, offload=True)),
        slow("bimanual", Layout(tensor=2, ulysses=2)),
        slow("bimanual", Layout(ulysses=2, hsdp=2)),
    ],
    ids=str,
)
@over_gloo_and_nccl
def test_every_layout_gives_that_clip(kind, layout, placed):
    for clip in on_ranks(placed(served(checkpoint(kind), layout)), render, FRAMES[kind]):
        assert_same_clip(clip, reference(kind, FRAMES[kind]))


def test_cfg_parallelism_is_refused():
    with pytest.raises(CannotServe, match="has no guidance"):
        served(checkpoint("transfer"), Layout(cfg=2))


def test_two_jobs_take_turns_without_changing_each_other():
    engine = engine_for("bimanual")
    recipes = [recipe_for(engine.card, 17, seed=seed) for seed in (1, 2)]
    chains, frames = [Chain(engine, recipe) for recipe in recipes], [[], []]
    for _ in range(recipes[0].num_chunks):
        for chain in chains:
            chain.begin_chunk(inputs_of(chain.recipe))
        for _ in range(4):
            chains[0].step(chains[1])
        for chain, pieces in zip(chains, frames, strict=True):
            pieces += chain.decode("video")
    for recipe, pieces in zip(recipes, frames, strict=True):
        np.testing.assert_array_equal(np.concatenate(pieces), run(engine, recipe)[0].frames)


def test_a_mask_keeps_the_inputs_latents_where_it_is_white():
    engine = engine_for("transfer")
    recipe = recipe_for(engine.card, 9, input=VIDEO, keep_mask=IMAGE)
    inputs = inputs_of(recipe)
    inputs["keep_mask"][:] = 0
    inputs["keep_mask"][1:, :, :16] = 255
    with torch.no_grad():
        clean = encode_frames(inputs["kept"], engine.model).numpy()
    distance = np.abs(run(engine, recipe, inputs)[0].latents - clean).max(axis=0)
    assert distance[1:, :, 0].max() < 1e-5
    assert min(distance[0].min(), distance[:, :, 1:].min()) > 0.1


def test_an_adapter_and_fp8_reach_every_pass():
    engine = engine_of(served(checkpoint("transfer"), adapters={"arm": peft_adapter("whole")}))
    exact, adapted = render(engine, 9), render(engine, 9, lora={"name": "arm"})
    assert_same_clip(render(engine, 9, lora={"name": "arm", "scale": 0}), exact)
    in_fp8 = render(engine, 9, lora={"name": "arm"}, speedup="fp8")
    assert 1e-4 < error_of(in_fp8, adapted) < error_of(exact, adapted) / 2


def wide_headed_engine(kind, device):
    dtype = "bfloat16" if device == "cuda" else "float32"
    return with_wide_heads(f"random:tiny-sim-{kind}", device, dtype=dtype)


SHORT_WINDOW = dict(kv_cache_inference_size=4, attention_sink_size=1)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", KINDS)
def test_fp8_attention_stays_near_and_a_layer_that_fails_its_check_is_exact(kind, device):
    engine = wide_headed_engine(kind, device)
    shape = dict(size="128x96", source=(128, 96), **SHORT_WINDOW)
    recipe = recipe_for(engine.card, 29, **shape, speedup="fp8_attention")
    exact = render(engine, 29, **shape)
    with on_hopper(device):
        assert "this small" in run(engine, recipe)[1].fp8_attention.unused
        engine.least_fp8_tokens = 24
        with mock.patch.object(rounded, "_FRAMES_A_CHECK", 4):  # One comes after an eviction.
            clip, reports = run(engine, recipe)
        with mock.patch.object(rounded, "TOLERANCE", 0):
            refused, refusals = run(engine, recipe)
    assert 0 < error_of(clip, exact) < 0.03
    assert reports.fp8_attention.share > 0.6 and not reports.fp8_attention.fallbacks
    assert (refusals.fp8_attention.share, refusals.fp8_attention.fallbacks) == (0, 2)
    assert error_of(refused, exact) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("speedup", ["none", "fast"])
def test_graphs_have_the_bits_of_plain_launches(kind, speedup):
    engine = wide_headed_engine(kind, "cuda")
    warm_up(engine)
    engine.least_fp8_tokens = 24
    job = dict(size="320x192", source=(320, 192), speedup=speedup, **SHORT_WINDOW)
    replayed = render(engine, 37, **job)
    with mock.patch.object(GraphRecorder, "record", lambda _, run, __: run):
        np.testing.assert_array_equal(render(engine, 37, **job).frames, replayed.frames)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_gpu_gives_the_references_clip(kind):
    expected = reference(kind, FRAMES[kind])
    assert_same_clip(render(load_engine(checkpoint(kind), "cuda"), FRAMES[kind]), expected)
    in_bfloat16 = load_engine(checkpoint(kind), "cuda", dtype="bfloat16")
    assert error_of(render(in_bfloat16, FRAMES[kind]), expected) < 0.02
    assert error_of(render(in_bfloat16, FRAMES[kind], speedup="fp8"), expected) < 0.05


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("bimanual", dict(chunk_size=4), "chunk_size = 4"),
        ("bimanual", dict(conditioning={"mode": "action", "schema_version": 3}), "version = 3"),
        ("transfer", dict(sink_frames=4), "sink_frames is not below"),
        ("transfer", dict(conditioning={"mode": "lidar"}), "conditioning"),
    ],
)
def test_a_checkpoint_of_another_revision_is_refused(tmp_path, kind, changes, message):
    with pytest.raises(CannotServe, match=message):
        describe(str(write_checkpoint(kind, tmp_path, **changes)))
