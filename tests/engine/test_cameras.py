"""Transfer-Auto and Sim-Auto give a plain reference's clips, in every layout and when resumed."""

import functools
from unittest import mock

import numpy as np
import pytest

from reelq.engine.checkpoint.source import describe
from reelq.engine.graphs import GraphRecorder
from reelq.engine.kernels import choice
from reelq.engine.model import cameras
from reelq.engine.warm_up import warm_up
from reelq.spec.errors import CannotServe
from reelq.spec.layout import Layout
from reelq.spec.presets import RANDOM_MODELS
from support.cameras import THREE, Reference, checkpoint, recipe_for, run, write_checkpoint
from support.checkpoints import edit_json
from support.engines import IMAGE, VIDEO, assert_same_clip, load_engine, slow, with_wide_heads
from support.hopper import on_hopper
from support.ranks import on_ranks, over_gloo_and_nccl
from support.weights import served

KINDS = ["transfer", "sim"]
# A frame sees fewer frames than there are, chunks are evicted, and the last of both is not full.
FRAMES = {"transfer": 19, "sim": 43}
# The dense mask is quick only with a short text.
SHORT = dict(use_system_prompt=False, emphasize_control_in_prompt=False)


@functools.cache
def engine_for(kind):
    return load_engine(checkpoint(kind))


def short_recipe(card, **fields):
    frames = FRAMES["sim" if card.architecture.causal else "transfer"]
    recipe = recipe_for(card, **{"frames": frames} | SHORT | fields)
    views = [view.model_copy(update={"prompt": view.caption}) for view in recipe.views]
    return recipe.model_copy(update={"views": tuple(views)})


@functools.cache
def reference(kind, **fields):
    engine = engine_for(kind)
    recipe = short_recipe(engine.card, **fields)
    return Reference(checkpoint(kind), recipe, engine.text.tokenize(recipe)[0]).clip()


def render(engine, fields=None, **saving):
    return run(engine, short_recipe(engine.card, **fields or {}), **saving)[0]


def resume(engine, path, step):
    return render(engine, resume_from=path, stop_at=step)


def error_of(clip, exact):
    return np.linalg.norm(clip.latents - exact.latents) / np.linalg.norm(exact.latents)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("transfer", {}),
        ("transfer", dict(inputs=(IMAGE,) * 3, rate=10, frames=9, control_guidance=2)),
        slow("transfer", dict(inputs=(VIDEO,) * 3, frames=9, negative_prompt="Blur")),
        slow("transfer", dict(inputs=(VIDEO,), frames=7)),
        slow("transfer", dict(cameras=THREE[:1], frames=5)),
        ("sim", {}),
        ("sim", dict(inputs=(IMAGE,) * 2, cameras=THREE[:2], frames=14)),
        slow("sim", dict(cameras=THREE[:1], frames=29)),
        slow("sim", dict(cameras=THREE[:2], frames=57, rate=60, kv_cache_inference_size=8)),
        slow("sim", dict(cameras=THREE[:2], rate=120, attention_sink_size=4)),
        slow("sim", dict(cameras=THREE[:2], rate=60, kv_cache_inference_size=0)),
    ],
    ids=str,
)
def test_the_clips_are_those_of_a_dense_mask(kind, fields):
    assert_same_clip(render(engine_for(kind), fields), reference(kind, **fields))


@pytest.mark.parametrize("kind", KINDS)
def test_the_calls_for_hopper_give_those_clips(kind):
    with on_hopper("cpu"), mock.patch.object(cameras, "backend", lambda *_: "flash-attention-3"):
        assert_same_clip(render(engine_for(kind)), reference(kind))


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("transfer", Layout(cfg=2)),
        ("sim", Layout(ulysses=2)),
        slow("transfer", Layout(tensor=2, ulysses=2)),
        slow("transfer", Layout(cfg=2, ulysses=2, hsdp=4)),
        slow("sim", Layout(tensor=2, offload=True)),
    ],
    ids=str,
)
@over_gloo_and_nccl
def test_every_layout_goes_on_from_one_ranks_state_to_those_clips(kind, layout, placed, tmp_path):
    step = 1 if kind == "transfer" else 10
    render(engine_for(kind), save_to=tmp_path / "state", stop_at=step)
    plan = placed(served(checkpoint(kind), layout))
    for clip in on_ranks(plan, resume, tmp_path / "state", step):
        assert_same_clip(clip, reference(kind))


@pytest.mark.parametrize(
    ("kind", "fields", "step"),
    [("sim", {}, 13), ("transfer", dict(speedup="fast,guidance_cache", num_inference_steps=8), 4)],
)
def test_resuming_gives_the_same_bits(kind, fields, step, tmp_path):
    engine, path = engine_for(kind), tmp_path / "state"
    unbroken = render(engine, fields, save_to=path, stop_at=step)
    resumed = render(engine, fields, resume_from=path, stop_at=step)
    np.testing.assert_array_equal(resumed.latents, unbroken.latents)
    np.testing.assert_array_equal(resumed.frames, unbroken.frames)


@pytest.mark.parametrize(
    ("kind", "speedup", "works"),
    [
        *[("transfer", name, True) for name in ("cache", "fp8", "guidance_cache")],
        ("transfer", "sparse", False),
        ("transfer", "fp8_attention", False),
        ("sim", "fp8", True),
        ("sim", "fp8_attention", False),
    ],
)
def test_a_speedup_works_or_says_that_it_has_no_effect(kind, speedup, works):
    engine, fields = engine_for(kind), dict(frames=5, cameras=THREE[:2], num_inference_steps=8)
    clip, warnings = run(engine, short_recipe(engine.card, **fields, speedup=speedup))
    error = error_of(clip, render(engine, fields))
    assert 0 < error < 0.3 if works else error == 0
    assert any(f"{speedup} has no effect" in warning for warning in warnings) != works


def wide_headed_engine(kind, dtype):
    return with_wide_heads(f"random:tiny-{kind}-auto", "cuda", dtype=dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_gpu_gives_the_references_clips(kind):
    assert_same_clip(render(load_engine(checkpoint(kind), "cuda")), reference(kind))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_the_fast_kernels_agree_with_the_plain_one_and_graphs_change_no_bit(kind):
    engine, job = wide_headed_engine(kind, "bfloat16"), dict(size="192x128")
    warm_up(engine)
    replayed = render(engine, job)
    with mock.patch.object(GraphRecorder, "record", lambda _, run, __: run):
        np.testing.assert_array_equal(render(engine, job).latents, replayed.latents)
        try:
            choice.ruled_out.update(["flash-attention-3", "cudnn", "flash-attention-2"])
            plain = render(engine, job)
        finally:
            choice.ruled_out.clear()
    assert error_of(replayed, plain) < 0.02


def test_a_checkpoint_gives_its_cameras_window_and_defaults():
    transfer, sim = (describe(str(checkpoint(kind))) for kind in KINDS)
    defaults = transfer.defaults
    assert (defaults.num_inference_steps, defaults.flow_shift, defaults.guidance_scale) == (3, 5, 3)
    assert sim.architecture.causal == RANDOM_MODELS["random:sim-auto"].architecture.causal


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("transfer", dict(attention_scope="decomposed"), "attention_scope"),
        ("transfer", dict(cameras=["camera_roof"]), "camera_roof"),
        ("transfer", dict(rig_view_embedding=dict(num_embeddings=12, camera_ids={})), "camera_ids"),
        ("sim", dict(prompt={"fractional_duration": True}), "fractional_duration"),
        ("sim", dict(ring={"cache_chunks": 1, "sink_chunks": 2}), "sink_frames is not below"),
    ],
)
def test_a_checkpoint_of_another_revision_is_refused(tmp_path, kind, changes, message):
    with pytest.raises(CannotServe, match=message):
        describe(str(write_checkpoint(kind, tmp_path, **changes)))


def test_a_checkpoint_without_its_block_is_refused(tmp_path):
    folder = write_checkpoint("transfer", tmp_path)
    edit_json(folder / "transformer/config.json", multiview=None)
    with pytest.raises(CannotServe, match="lacks multiview"):
        describe(str(folder))
