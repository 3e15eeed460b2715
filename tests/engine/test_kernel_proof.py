"""A rank proves its kernels, and does without those that fail. A CPU gets stand-ins for them."""

import functools
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from reelq.engine import proof
from reelq.engine.checkpoint.source import describe
from reelq.engine.model import attention, linear
from reelq.engine.sparse import paged
from reelq.engine.warm_up import warm_up
from reelq.spec.errors import CannotServe
from reelq.spec.layout import Layout
from reelq.spec.plan import GroupPlan
from support.engines import begin, load_engine, render
from support.hopper import DEVICES, dtype_on
from support.ranks import on_ranks, over_gloo_and_nccl

ATEN = torch.ops.aten
CUDNN, FLASH_2 = "_scaled_dot_product_cudnn_attention", "_scaled_dot_product_flash_attention"
ON_A_CPU = ATEN._scaled_dot_product_flash_attention_for_cpu


def off_hopper(patch, device):
    """Offer the kernels of a B200."""
    patch.setattr(attention, "candidates", lambda *_: ["cudnn", "flash-attention-2"])
    if device == "cpu":
        patch.setattr(ATEN, CUDNN, lambda q, k, v, **_: ON_A_CPU(q, k, v))
        patch.setattr(ATEN, FLASH_2, ON_A_CPU)


@functools.cache
def tiny(device):
    return load_engine("random:tiny", device, dtype=str(dtype_on(device)).removeprefix("torch."))


@pytest.fixture(params=DEVICES)
def engine(request, monkeypatch, ruled_out):
    off_hopper(monkeypatch, request.param)
    return tiny(request.param)


def chosen(engine):
    return attention.backend(engine.device, engine.dtype)


def mixing_key_heads(kernel):
    return lambda q, k, v, **options: kernel(q, k.flip(1), v.flip(1), **options)


def with_wrong_log_sums(kernel):
    def attend(*tensors, **options):
        out, log_sums, *_ = kernel(*tensors, **options)
        return out, log_sums / np.log(2)

    return attend


def with_one_nan(kernel):
    def attend(*tensors, **options):
        result = kernel(*tensors, **options)
        result[0][0, -1, -1, 0] = torch.nan
        return result

    return attend


def missing(kernel):
    return mock.Mock(side_effect=RuntimeError("no kernel image is available\nfor this device"))


def test_sound_kernels_are_kept_without_a_word(engine, ruled_out, caplog):
    proof.prove_kernels(engine)
    assert (chosen(engine), ruled_out, caplog.messages) == ("cudnn", set(), [])


@pytest.mark.parametrize("fault", [mixing_key_heads, with_wrong_log_sums, with_one_nan, missing])
def test_a_faulty_kernel_gives_way_to_the_next_and_the_log_says_why(
    engine, fault, monkeypatch, caplog
):
    monkeypatch.setattr(ATEN, CUDNN, fault(getattr(ATEN, CUDNN)))
    proof.prove_kernels(engine)
    (message,) = caplog.messages
    assert chosen(engine) == "flash-attention-2" and "The kernel cudnn is left out" in message
    assert ("no kernel image" if fault is missing else "its error is") in message


def test_the_plain_kernel_is_the_last_resort(engine, monkeypatch):
    monkeypatch.setattr(ATEN, FLASH_2, missing(None))
    proof.prove_kernels(engine)
    assert chosen(engine) == "sdpa"


def test_a_rank_does_not_start_if_no_kernel_is_right(monkeypatch, ruled_out):
    monkeypatch.setattr(ATEN, ON_A_CPU.__name__, mixing_key_heads(ON_A_CPU))
    with pytest.raises(CannotServe, match="No kernel attends correctly"):
        proof.prove_kernels(tiny("cpu"))


def test_an_operator_can_disable_kernels_by_name(engine, monkeypatch, ruled_out):
    monkeypatch.setenv(proof.DISABLED, "cudnn, fp8")
    proof.prove_kernels(engine)
    assert chosen(engine) == "flash-attention-2" and ruled_out == {"cudnn", "fp8"}
    monkeypatch.setenv(proof.DISABLED, "flash")
    with pytest.raises(CannotServe, match="'flash' is not one of flash-attention-3, cudnn"):
        proof.prove_kernels(engine)


def test_a_new_prompt_length_needs_no_new_plan(engine, monkeypatch):
    kernel, plans = getattr(ATEN, CUDNN), set()

    def planning(*tensors, **options):
        plans.add(tuple((x.shape, x.stride()) for x in tensors))
        return kernel(*tensors, **options)

    monkeypatch.setattr(ATEN, CUDNN, planning)
    monkeypatch.setattr(attention, "LEAST_PLANNED_KEYS", 128)
    for words in 1, 50:
        engine.step(begin(engine, size="256x256", prompt="word " * words))
    assert len(plans) == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["flash-attention-3", "cudnn", "flash-attention-2", "sdpa"])
@pytest.mark.parametrize("key_heads", [1, 2])
@torch.no_grad()
def test_results_for_two_sets_of_keys_merge_by_their_log_sums(
    monkeypatch, device, backend, key_heads
):
    torch.manual_seed(0)
    q, kv = torch.randn(2, 70, 4 * key_heads, 128), torch.randn(2, 2500, 2 * key_heads, 128)
    exact = attention.attend(q, kv, [2500, 2500])
    q, kv = (x.to(device, dtype_on(device)) for x in (q, kv))
    if backend != "flash-attention-3":
        off_hopper(monkeypatch, device)
    elif attention.backend(q.device, q.dtype) != backend:
        pytest.skip("This needs FlashAttention-3")
    monkeypatch.setattr(attention, "backend", lambda *_: backend)
    first, first_log_sums = attention.attend_with_log_sums(q, kv[:, :2300], steady=2100)
    second, second_log_sums = attention.attend_with_log_sums(q, kv[:, 2300:])
    share = (first_log_sums - second_log_sums).sigmoid().mT[..., None]
    merged = second.float().lerp(first.float(), share).cpu()
    assert (merged - exact).norm() / exact.norm() < (1 / 128 if device == "cuda" else 1e-5)


def prove_with_a_fault_on_one_rank(engine):
    with pytest.MonkeyPatch.context() as patch:
        off_hopper(patch, engine.device.type)
        if engine.mesh.world.rank == 1:
            patch.setattr(ATEN, CUDNN, with_one_nan(getattr(ATEN, CUDNN)))
        proof.prove_kernels(engine)
        return chosen(engine)


@pytest.mark.slow
@over_gloo_and_nccl
def test_all_ranks_do_without_a_kernel_that_fails_on_one(placed):
    plan = placed(GroupPlan(describe("random:tiny"), Layout(ulysses=2)))
    plan = replace(plan, dtype="bfloat16" if plan.device == "cuda" else "float32")
    assert on_ranks(plan, prove_with_a_fault_on_one_rank) == ["flash-attention-2"] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ["missing", "wrong"])
def test_a_rank_warms_up_and_serves_without_row_wise_fp8(monkeypatch, ruled_out, caplog, fault):
    engine, scaled_mm = tiny("cuda"), torch._scaled_mm
    if not linear.has_fp8(engine.device, engine.dtype):
        pytest.skip("This needs a GPU with FP8")

    def ignoring_scales(a, b, a_scales, *rest, **options):
        return scaled_mm(a, b, a_scales[:1].expand_as(a_scales).contiguous(), *rest, **options)

    monkeypatch.setattr(torch, "_scaled_mm", ignoring_scales if fault == "wrong" else missing(None))
    warm_up(engine)
    assert ruled_out == {"fp8"} and "The kernel fp8 is left out" in caplog.text
    assert np.isfinite(render(engine, speedup="fp8", num_inference_steps=7).latents).all()


@pytest.mark.gpu
def test_a_wrong_kernel_for_pages_is_left_out(monkeypatch, ruled_out):
    from reelq.engine.kernels import paged as kernel

    def ignoring_lengths(q, k, v, table, lengths, attend=kernel.attend_paged):
        return attend(q, k, v, table, lengths + 5)

    engine = tiny("cuda")
    monkeypatch.setattr(kernel, "attend_paged", ignoring_lengths)
    ruled_out.add("flash-attention-3")
    proof.prove_kernels(engine)
    assert not paged.has_kernel(engine.device, engine.dtype)
