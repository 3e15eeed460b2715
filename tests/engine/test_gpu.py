"""What only a GPU runs: Triton kernels, FlashAttention-3, CUDA graphs and pinned offload."""

import hashlib
import inspect
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from reelq.bench.weights import random_adapter
from reelq.engine import denoiser, guidance_cache
from reelq.engine.checkpoint.source import describe
from reelq.engine.engine import Engine
from reelq.engine.kernels import ops
from reelq.engine.model import attention
from reelq.engine.sparse import attention as sparse_attention
from reelq.engine.sparse import blocks, paged
from reelq.spec.layout import Layout
from reelq.spec.memory import Residency
from reelq.spec.plan import GroupPlan
from reelq.worker.guardrails.detector import FrameByFrame
from reelq.worker.hardware import Machine
from reelq.worker.ranks.group import RankGroup
from reelq.worker.ranks.processes import OutOfMemory
from support.checkpoints import checkpoint
from support.engines import (
    IMAGE,
    VIDEO,
    assert_same_clip,
    begin,
    finish,
    load_engine,
    recipe_for,
    render,
)
from support.oracle import reference
from support.planted import attend_masked, lost_by_row, page_shares, paged_case

pytestmark = pytest.mark.gpu
TINY = GroupPlan(describe("random:tiny"), device="cuda", dtype="bfloat16", gpus=(0,))


def noise(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda").to(dtype)


CALLS = {
    "add_norm": lambda: (noise(37, 5120), noise(37, 5120), noise(5120), 1e-6),
    "add_norm_fp8": lambda: (noise(37, 5120), None, noise(5120), 1e-6),
    "activate": lambda: (noise(37, 2 * 3200), True),
    "activate_fp8": lambda: (noise(37, 9216), False),
    "activate_fp8, scaled": lambda: (noise(37, 6400), True, noise(37, 1, dtype=torch.float32) / 2),
    "scale_rows": lambda: (noise(37, 6144), noise(37, 1, dtype=torch.float32)),
    "quantize": lambda: (noise(37, 12288),),
    "norm_rotate": lambda: (
        noise(2, 40, 48, 128)[:, :37],
        8,
        (noise(128), noise(128)),
        1e-6,
        noise(2, 37, 128, dtype=torch.float32),
        noise(2, 11, 16, 128),
    ),
    "norm_rotate, transposed": lambda: (
        noise(3, 2, 12, 64).transpose(0, 1),
        2,
        (None, noise(64)),
        1e-6,
        noise(2, 3, 64, dtype=torch.float32),
    ),
    "merge_parts": lambda: (
        noise(5, 37 * 4, 8, 128),
        noise(5, 8, 37 * 4, dtype=torch.float32),
        noise(8, 128),
        noise(37, 32, 128),
        noise(32, 37, dtype=torch.float32),
    ),
    "add_bias": lambda: (noise(3, 5, 7, 160), noise(160), noise(3, 5, 7, 160)),
    "interleave_phases": lambda: (noise(4, 6, 8, 4 * 256), noise(256), noise(2, 5, 7, 512), 2),
}


def flat(result):
    if isinstance(result, ops.Fp8Rows):
        return [(result.values.float() * result.scales, 1 / 8)]
    if isinstance(result, tuple):
        return [tensor for part in result for tensor in flat(part)]
    return [(result.float(), 1 / 128)]


@pytest.mark.parametrize("name", CALLS)
@torch.no_grad()
def test_kernel_is_within_one_rounding_of_its_definition(name):
    torch.manual_seed(0)
    op, arguments = getattr(ops, name.split(",")[0]), CALLS[name]()
    pairs = zip(flat(op(*arguments)), flat(inspect.unwrap(op)(*arguments)), strict=True)
    for (fused, rounding), (plain, _) in pairs:
        torch.testing.assert_close(fused, plain, rtol=1.1 * rounding, atol=1e-3)


@pytest.mark.parametrize(("heads", "head"), [((48, 8), 128), ((12, 2), 16)])
@torch.no_grad()
def test_heads_are_rounded_to_fp8_as_they_are_rotated(heads, head):
    torch.manual_seed(0)
    (count, key_heads), gains = heads, (noise(head), noise(head))
    qkv = noise(2, 37, count, head) + 3 * noise(2, 1, count, head)
    qkv[0, 1, -1] *= 1000  # This is beyond the scale that the sample gives.
    rotation, text = noise(2, 37, head, dtype=torch.float32), noise(2, 11, 2 * key_heads, head)
    q, kv = ops.norm_rotate(qkv, key_heads, gains, 1e-6, rotation, text)
    calibration = ops.calibrate(q[:, :37:5], kv[:, :37:5])
    *wide, fp8 = ops.norm_rotate_fp8(qkv, key_heads, gains, 1e-6, rotation, text, calibration)
    torch.testing.assert_close(wide, [q, kv])
    # The kernel rounds from float32, so the definition starts from float32 too.
    plain = inspect.unwrap(ops.norm_rotate)(qkv.float(), key_heads, gains, 1e-6, rotation)
    for ours, defined in zip(fp8[:2], ops.round_heads(*plain, calibration), strict=False):
        torch.testing.assert_close(ours.float(), defined.float(), rtol=1.1 / 8, atol=2**-9)
        assert (ours.float() != defined.float()).float().mean() < 0.01


@torch.no_grad()
def test_two_results_of_attention_are_merged_by_their_log_sums():
    torch.manual_seed(0)
    log_sums = 30 * noise(2, 12, 37, dtype=torch.float32)
    out, rest = noise(37, 12, 128), (log_sums[0], noise(3, 128), noise(37, 12, 128), log_sums[1])
    expected = out.clone()
    ops.merge_attention(out, *rest)
    inspect.unwrap(ops.merge_attention)(expected, *rest)
    torch.testing.assert_close(out, expected, rtol=1.1 / 128, atol=1e-3)


@pytest.mark.parametrize("rows", [1, 129, 2200])
@torch.no_grad()
def test_fused_projection_takes_any_number_of_rows(rows):
    torch.manual_seed(0)
    x, weight = noise(rows, 512), noise(2 * 1536, 512) / 512**0.5
    exact = ops.project_activate(x.cpu().float(), weight.cpu().float(), True)
    ours = ops.project_activate(x, weight, True).cpu().float()
    assert ((ours - exact).norm(dim=1) / exact.norm(dim=1)).max() < 1 / 128


@pytest.mark.parametrize("head", [64, 128])
@pytest.mark.parametrize(("lengths", "causal"), [((311, 305), False), ((300, 300), True)])
@torch.no_grad()
def test_attention_in_bfloat16_follows_float32(head, lengths, causal):
    torch.manual_seed(0)
    q, kv = noise(2, 300, 8, head), noise(2, max(lengths), 4, head)
    exact = attention.attend(q.cpu().float(), kv.cpu().float(), lengths, causal)
    ours = attention.attend(q, kv, lengths, causal).cpu().float()
    assert (ours - exact).norm() / exact.norm() < 1 / 128


@torch.no_grad()
def test_ragged_attention_in_bfloat16_follows_float32():
    def attend(q, kv):
        queries = attention.Segments.of([1, 120, 300], q.device)
        keys = attention.Segments.of([8, 161, 700], q.device)
        return attention.attend_ragged(q, kv, queries, keys).cpu().float()

    torch.manual_seed(0)
    q, kv = noise(421, 8, 128), noise(869, 4, 128)
    exact = attend(q.cpu().float(), kv.cpu().float())
    assert ((attend(q, kv) - exact).norm(dim=(1, 2)) / exact.norm(dim=(1, 2))).max() < 1 / 128


def test_shared_steps_in_bfloat16_stay_as_close_to_float32_as_lone_ones():
    jobs = [dict(prompt="A car " * n, size=f"{32 * n}x64", num_inference_steps=8) for n in (1, 3)]
    engine = load_engine("random:tiny", "cuda", dtype="bfloat16", max_batch=2)
    exact, together = load_engine("random:tiny", "cuda"), [begin(engine, **job) for job in jobs]
    while not together[0].done:
        engine.step(*together)
    for job, generation in zip(jobs, together, strict=True):
        shared, alone = finish(engine, generation).latents, render(engine, **job).latents
        truth = render(exact, **job).latents
        assert np.linalg.norm(shared - truth) < 1.5 * np.linalg.norm(alone - truth)


@pytest.mark.parametrize("name", ["nano", "super", "edge"])
def test_float32_on_the_gpu_matches_diffusers(name):
    engine = load_engine(checkpoint(name), "cuda")
    video = dict(input=VIDEO, num_frames=13, use_system_prompt=True, generate_sound=name == "nano")
    for fields in (dict(size="80x48", negative_prompt="dim"), video):
        assert_same_clip(render(engine, **fields), reference(name, fields))


def test_graphs_of_shared_steps_give_the_same_bits_as_jobs_come_and_go(monkeypatch):
    def run():
        first, second, third = (
            begin(engine, prompt="A car " * steps, num_inference_steps=steps)
            for steps in (20, 8, 9)
        )
        for partner in second, third:
            while not partner.done:
                engine.step(first, partner)
        graphs = len(first.graphs)
        return graphs, [finish(engine, generation).latents for generation in (first, second, third)]

    engine = load_engine("random:tiny", "cuda", dtype="bfloat16")
    graphs, replayed = run()
    monkeypatch.setattr(denoiser, "GRAPH_TOKENS", 0)
    assert graphs == 1
    np.testing.assert_equal(run(), (0, replayed))


@pytest.mark.parametrize("speedup", ["none", "fp8", "guidance_cache"])
def test_graphs_and_offload_give_the_same_bits(monkeypatch, speedup):
    monkeypatch.setattr(guidance_cache, "TOLERANCE", 10)
    fields = dict(num_inference_steps=12, speedup=speedup, input=IMAGE, generate_sound=True)
    engine = load_engine("random:tiny", "cuda", dtype="bfloat16")
    paused = begin(engine, **fields)
    for _ in range(6):
        engine.step(paused)
    render(engine, size="128x128")
    replayed = finish(engine, paused)
    assert len(paused.graphs) == (1 if speedup == "none" else 2)

    monkeypatch.setattr(denoiser, "GRAPH_TOKENS", 0)
    offload = dict(layout=Layout(offload=True), resident=Residency(0, 0))
    for other in (engine, load_engine("random:tiny", "cuda", dtype="bfloat16", **offload)):
        np.testing.assert_array_equal(render(other, **fields).frames, replayed.frames)


@pytest.mark.parametrize("fp8", [False, True])
def test_adapter_follows_float32_with_graphs_and_with_offload(tmp_path, fp8):
    """This takes the fused kernels and, for an FP8 checkpoint, both kinds of step."""
    card = TINY.card.in_fp8() if fp8 else TINY.card
    torch.manual_seed(0)
    adapter = random_adapter("everything", card.architecture, tmp_path)
    plan = replace(TINY, card=card.model_copy(update={"adapters": (adapter,)}))
    offload = replace(plan, layout=Layout(offload=True), resident=Residency(0, 0))

    def latents(plan, scale=2):
        engine = Engine(plan, None, torch.device("cuda", 0))
        lora = {"name": "everything", "scale": scale}
        return render(engine, num_inference_steps=12, guidance_scale=1.5, lora=lora).latents

    in_float32 = replace(plan, dtype="float32")
    ours, exact, base = latents(plan), latents(in_float32), latents(in_float32, scale=0)
    assert np.linalg.norm(ours - exact) < 0.15 * np.linalg.norm(base - exact)
    np.testing.assert_array_equal(latents(offload), ours)


@pytest.mark.parametrize("text", [1, 11, 12, 400])
@pytest.mark.parametrize("without", ["nothing", "flash-attention-3", "paged-attention"])
@torch.no_grad()
def test_sparse_attention_in_bfloat16_follows_a_mask(monkeypatch, ruled_out, without, text):
    q, kv, tiles, kept = paged_case(text, "cuda", torch.bfloat16)
    ruled_out.add(without)
    if without != "paged-attention":
        monkeypatch.delattr(paged, "attend_with_sdpa")
    out, again, exact = torch.empty_like(q), torch.empty_like(q), attend_masked(q, kv, tiles, kept)
    error = blocks.attend_kept(q, kv, tiles, kept, 1, out)
    assert (out - exact).norm() / exact.norm() < 1 / 128
    assert torch.equal(blocks.attend_kept(q, kv, tiles, kept, 1, again), error)
    assert torch.equal(out, again)
    checked = page_shares(q, kv, tiles, blocks.checked_rows(len(tiles.blocks), 1))
    torch.testing.assert_close(error, lost_by_row(checked, kept).mean((1, 2, 3)), rtol=0, atol=1e-3)
    choosing = page_shares(q, kv, tiles, slice(blocks.CHOOSING_ROWS)).mean((1, 3))
    torch.testing.assert_close(blocks.weigh(q, kv, tiles), choosing, rtol=1 / 128, atol=0)


@pytest.mark.parametrize("tolerance", [0.01, 0.9])
def test_sparse_steps_bypass_the_graph_that_dense_ones_replay(monkeypatch, tolerance):
    monkeypatch.setattr(sparse_attention, "STEPS_PER_CHOICE", 2)
    fields = dict(size="320x320", num_frames=25, num_inference_steps=12)
    fields |= dict(speedup="sparse", attention_tolerance=tolerance)
    engine = load_engine("random:tiny", "cuda", dtype="bfloat16")
    generation = begin(engine, **fields)
    replayed = finish(engine, generation)
    assert len(generation.graphs) == 1
    assert (generation.tallies["sparse"].approximated > 0) == (tolerance == 0.9)
    monkeypatch.setattr(denoiser, "GRAPH_TOKENS", 0)
    np.testing.assert_array_equal(render(engine, **fields).frames, replayed.frames)


@torch.no_grad()
def test_the_face_detector_gives_each_frame_its_own_bits_as_sizes_change():
    conv, launched = torch.nn.Conv2d(3, 8, 3).cuda(), []

    def net(frame):
        launched.append(frame.shape[-1])
        return [conv(frame)]

    detector = FrameByFrame(net, torch.device("cuda", 0))
    for count, side in (1, 32), (5, 32), (3, 48), (2, 1024), (2, 48):
        frames = noise(count, 3, side, side, dtype=torch.float32)
        assert torch.equal(*detector(frames), torch.cat([conv(frame[None]) for frame in frames]))
    # A small size is launched once and recorded once, and a large one is launched every time.
    assert launched == [32, 32, 48, 48, 1024, 1024]


def test_no_step_waits_for_the_device():
    engine = load_engine("random:tiny", "cuda", dtype="bfloat16")
    generation = begin(engine, size="1280x1280", input=IMAGE)
    torch.cuda.set_sync_debug_mode("error")
    try:
        while not generation.done:
            engine.step(generation)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert generation.streams["video"].latents.isfinite().all()


def digest(group, **fields):
    recipe = recipe_for(group.plan.card, **fields)
    group.begin("job", recipe, {})
    for _ in range(recipe.num_inference_steps):
        group.step("job")
    return hashlib.sha256(np.concatenate(list(group.decode("job", "video")))).hexdigest()


@pytest.mark.parametrize("disabled", ["", "flash-attention-3,fused-mlp"], ids=["best", "portable"])
def test_nothing_compiles_after_warm_up_and_history_changes_no_bit(monkeypatch, tmp_path, disabled):
    jobs = [
        dict(prompt="word " * 700, size="320x192", num_frames=33),
        dict(prompt="word", size="80x48", guidance_scale=1, num_frames=1),
        dict(speedup="fp8", num_inference_steps=9, size="16x16"),
        dict(speedup="sparse", attention_tolerance=0.9, size="640x640", num_frames=25),
        dict(speedup="fast,guidance_cache", num_inference_steps=12, size="1712x1712"),
    ]
    monkeypatch.setitem(os.environ, "TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(os.environ, "REELQ_DISABLE_KERNELS", disabled)
    group, runs = RankGroup(TINY), []
    try:
        for order in (jobs, jobs[::-1]):  # The first starts with an empty cache.
            group.start()
            compiled = set(Path(tmp_path).rglob("*.cubin"))
            runs.append([digest(group, **job) for job in order])
            assert compiled and set(Path(tmp_path).rglob("*.cubin")) == compiled
    finally:
        group.close()
    assert runs[0] == runs[1][::-1]


def test_job_too_large_for_the_card_fails_with_advice():
    group = RankGroup(replace(TINY, memory_limit=300 << 20))
    try:
        group.start()
        with pytest.raises(OutOfMemory, match="smaller size"):
            digest(group, size="4096x4096", num_frames=17, num_inference_steps=1)
    finally:
        group.close()


def test_the_driver_shows_the_gpus_that_pytorch_sees():
    held = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    gpus = Machine.detect().gpus
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    assert [(gpu.name, gpu.memory, gpu.capability) for gpu in gpus] == [
        (card.name, card.total_memory, (card.major, card.minor)) for card in cards
    ]
    assert gpus[0].used >= held.nbytes
