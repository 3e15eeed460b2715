"""Every way to split a replica gives one rank's clip, and really splits the work."""

import functools
import math
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import pytest
import torch

from reelq.engine.checkpoint.source import describe
from reelq.engine.sampling import step_cache
from reelq.spec.layout import Layout
from reelq.spec.memory import Residency
from reelq.spec.plan import GroupPlan
from support.checkpoints import checkpoint, distilled
from support.engines import IMAGE, VIDEO, assert_same_clip, begin, finish, load_engine, render, slow
from support.ranks import on_gpus, on_ranks

EACH_AXIS = [Layout(tensor=2), Layout(cfg=2), Layout(ulysses=2, hsdp=2), Layout(offload=True)]
MORE_LAYOUTS = [
    Layout(ulysses=2),
    Layout(tensor=2, cfg=2),
    Layout(tensor=2, ulysses=2),
    Layout(cfg=2, ulysses=2),
    Layout(cfg=2, ulysses=2, hsdp=2),
    Layout(tensor=2, cfg=2, ulysses=2),
    Layout(tensor=8),
    Layout(ulysses=8),
    Layout(tensor=4, cfg=2),
    Layout(tensor=4, offload=True),
    Layout(ulysses=2, offload=True),
    Layout(cfg=2, ulysses=4, hsdp=8),
]
NEGATIVE = "blurry, " * 5
JOBS = [
    # 3 x 5 x 3 = 45 tokens and 9 latent rows, which nothing divides.
    dict(size="80x144", negative_prompt=NEGATIVE),
    # A new prompt beside a cached one. 2 tokens and 1 row: fewer than ranks.
    dict(prompt="A car.", negative_prompt=NEGATIVE, size="32x16", num_frames=5, seed=8),
    dict(prompt="No guidance", guidance_scale=1, input=IMAGE, num_inference_steps=2),
    dict(input=VIDEO, num_frames=13, generate_sound=True, guidance_interval=[900, 990]),
    dict(num_frames=1, num_inference_steps=2),
    dict(speedup="cache", num_inference_steps=7, size="32x32"),
]


@dataclass
class Share:
    """What one rank made, and how much of the first job's work it did."""

    clips: list = field(default_factory=list)
    weight_bytes: int = 0
    rows: int = 0
    decode_rows: int = 0


def work(engine, jobs):
    share, model = Share(), engine.model
    blocks = [*model.text.blocks.parameters(), *model.generation.blocks.parameters()]
    local = [weight.to_local() if hasattr(weight, "to_local") else weight for weight in blocks]
    storages = {weight.untyped_storage().data_ptr(): weight.untyped_storage() for weight in local}
    share.weight_bytes = sum(storage.nbytes() for storage in storages.values())

    def count_rows(_, inputs):
        share.rows = share.rows or len(inputs[0])

    def count_decode_rows(_, inputs):
        share.decode_rows = share.decode_rows or inputs[0].shape[1]

    hooks = [
        model.generation.blocks[0].register_forward_pre_hook(count_rows),
        model.video_decoder.up_blocks[0].register_forward_pre_hook(count_decode_rows),
    ]
    with mock.patch.object(step_cache, "THRESHOLD", 2.0):  # Random weights skip only then.
        share.clips = [render(engine, **job) for job in jobs]
    for hook in hooks:
        hook.remove()
    return share


@functools.cache
def alone(model, device="cpu"):
    return work(load_engine(model, device), jobs_for(model))


def jobs_for(model):
    audible = describe(str(model)).architecture.sound is not None
    return [job | dict(generate_sound=audible and "generate_sound" in job) for job in JOBS]


def plan_for(model, layout, **more):
    resident = Residency(text=0, generation=0) if layout.offload else None
    return GroupPlan(describe(str(model)), layout, resident=resident, **more)


def assert_as_alone(plan):
    model = plan.card.name
    shares = on_ranks(plan, work, jobs_for(model))
    for share in shares:
        for ours, expected in zip(share.clips, alone(model, plan.device).clips, strict=True):
            assert_same_clip(ours, expected)
            assert ours.computed_steps == expected.computed_steps
    return shares


@pytest.mark.parametrize(
    "layout", [*EACH_AXIS, *map(slow, MORE_LAYOUTS)], ids=lambda layout: layout.label
)
def test_layout_gives_one_ranks_clips_from_its_share_of_the_work(layout):
    model = str(checkpoint("nano"))
    shares, whole = assert_as_alone(plan_for(model, layout)), alone(model)
    assert whole.clips[-1].computed_steps < 7

    config, ways = describe(model).architecture.transformer, layout.tensor * layout.ulysses
    blocks = 2 if layout.offload else 2 * config.num_hidden_layers / layout.hsdp
    # Matrices are split; norms are not, and key heads only as far as they go.
    matrices = 4 * blocks * config.block_parameters(layout.tensor)
    assert whole.rows == 2 * 45 and whole.decode_rows == 9
    for share in shares:
        assert matrices <= share.weight_bytes <= matrices * 1.1 < whole.weight_bytes * 1.1 + 1
        assert share.rows == 2 // layout.cfg * math.ceil(45 / ways)
        assert share.decode_rows <= math.ceil(9 / layout.gpus)
    assert sum(share.decode_rows for share in shares) == 9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("super", Layout(tensor=2, ulysses=2)),
        ("edge", Layout(tensor=2)),
        ("unusual", Layout(tensor=2)),
    ],
    ids=["super", "edge", "unusual"],
)
def test_other_architectures_split_too(name, layout):
    assert_as_alone(plan_for(checkpoint(name), layout))


@pytest.mark.slow
def test_distilled_noise_is_the_same_on_every_rank():
    assert_as_alone(plan_for(distilled(), Layout(cfg=2, ulysses=2)))


@pytest.mark.slow
def test_random_weights_are_the_same_however_they_are_split():
    assert_as_alone(plan_for("random:tiny", Layout(tensor=2)))


def fp8_clip(engine):
    return render(engine, speedup="fp8", num_inference_steps=9).latents


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [Layout(tensor=2, offload=True), Layout(cfg=2, ulysses=2, hsdp=4)],
    ids=lambda layout: layout.label,
)
def test_fp8_rounds_about_as_much_in_any_layout(layout):
    single = load_engine(checkpoint("nano"))
    exact = render(single, num_inference_steps=9).latents
    error = np.linalg.norm(fp8_clip(single) - exact)
    for latents in on_ranks(plan_for(checkpoint("nano"), layout), fp8_clip):
        assert 0.5 * error < np.linalg.norm(latents - exact) < 2 * error


@pytest.mark.parametrize(
    "resident", [Residency(0, 1), slow(Residency(0, 3)), slow(Residency(2, 3))], ids=str
)
def test_offload_keeps_host_copies_of_streamed_blocks_only_and_gives_the_same_bits(resident):
    engine = load_engine(checkpoint("nano"), layout=Layout(offload=True), resident=resident)
    assert len(engine.model.text.blocks.host) == 3 - resident.text
    assert len(engine.model.generation.blocks.host) == 3 - resident.generation
    expected = render(load_engine(checkpoint("nano")))
    np.testing.assert_array_equal(render(engine).latents, expected.latents)


def test_paused_generation_gives_the_same_bits():
    engine = load_engine(checkpoint("nano"))
    expected, paused = render(engine, **JOBS[0]), begin(engine, **JOBS[0])
    engine.step(paused)
    render(engine, **JOBS[3])
    np.testing.assert_array_equal(finish(engine, paused).frames, expected.frames)


def collectives(engine):
    world, x = engine.mesh.world, torch.arange(4.0, device=engine.device)[None]
    results = [world.gather(x), world.reduce_scatter(x), world.all_to_all(x)]
    return torch.distributed.get_backend(), [result.tolist() for result in results]


@pytest.mark.gpu
def test_nccl_group_of_one():
    plan = plan_for("random:tiny", Layout(), device="cuda", gpus=(0,))
    assert on_ranks(plan, collectives) == [("nccl", [[[0, 1, 2, 3]]] * 3)]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "layout",
    [layout for layout in EACH_AXIS + MORE_LAYOUTS if layout.gpus > 1],
    ids=lambda layout: layout.label,
)
def test_layout_over_nccl(layout):
    assert_as_alone(on_gpus(plan_for(checkpoint("nano"), layout)))
