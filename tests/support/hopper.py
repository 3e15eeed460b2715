"""A plain stand-in for the FlashAttention-3 wheel, so that a CPU can run the code for Hopper."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from reelq.engine import fp8_attention
from reelq.engine.sparse import paged

FP8 = torch.float8_e4m3fn


def wheel(
    q,
    k,
    v,
    *,
    num_splits,
    out=None,
    seqused_k=None,
    page_table=None,
    leftpad_k=None,
    pack_gqa=None,
    **descales,
):
    """Demand and return what `mha_fwd` in FlashAttention-3's flash_api.cpp does, in float32."""
    entries, rows, heads, head_dim = q.shape
    in_fp8, key_heads = q.dtype == FP8, k.shape[2]
    assert q.dtype == k.dtype == v.dtype and k.shape == v.shape
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert len(descales) == (3 if in_fp8 else 0)
    assert all(scales.shape == (entries, key_heads) for scales in descales.values())
    if page_table is not None:
        _check_pages(q, k, v, seqused_k, page_table, num_splits)
    out = torch.empty(q.shape) if out is None else out
    log_sums = torch.empty(entries, heads, rows)
    for entry in range(entries):
        pages = [entry] if page_table is None else page_table[entry]
        length = None if seqused_k is None else seqused_k[entry]
        first = None if leftpad_k is None else leftpad_k[entry]
        keys, values = (x.float()[pages].flatten(0, 1)[first:length] for x in (k, v))
        queries = q[entry].float().unflatten(1, (key_heads, -1))
        if in_fp8:
            queries = queries * descales["q_descale"][entry, :, None, None]
            keys = keys * descales["k_descale"][entry, :, None]
            values = values * descales["v_descale"][entry, :, None]
        scores = torch.einsum("rhgd,khd->rhgk", queries, keys) / head_dim**0.5
        weights = (scores - scores.amax(-1, keepdim=True)).exp()
        total = weights.sum(-1, keepdim=True)
        if in_fp8:  # The kernel also rounds the weights, after scaling the largest to 256.
            weights = (256 * weights).to(FP8).float() / 256
        out[entry] = torch.einsum("rhgk,khd->rhgd", weights / total, values).flatten(1, 2)
        log_sums[entry] = scores.logsumexp(-1).flatten(1).T
    return out, log_sums, None, None


def _check_pages(q, k, v, seqused_k, page_table, num_splits):
    (entries, rows, heads, head_dim), page = q.shape, 224 if q.dtype == FP8 else 176
    assert k.shape[1:] == (page, 1, head_dim) and head_dim == 128
    assert rows * heads > 128 and num_splits == 1
    assert all(x.is_contiguous() for x in (q, k, v, seqused_k, page_table))
    assert seqused_k.dtype == page_table.dtype == torch.int32
    assert seqused_k.shape == (entries,) and page_table.shape[:-1] == (entries,)
    assert page_table.min() >= 0 and page_table.max() < len(k)
    assert seqused_k.min() > 0 and seqused_k.max() <= page * page_table.shape[1]
    assert v.float().isfinite().all(), "the kernel multiplies a partial page's unused values by 0"


@contextmanager
def on_hopper(device):
    """Let FP8 attention run. Only a CPU gets the stand-in, and its other attention is as usual."""
    if torch.device(device).type == "cuda":
        if not fp8_attention.is_available(torch.device("cuda", 0), torch.bfloat16):
            pytest.skip("This needs FlashAttention-3")
        yield
        return
    with (
        mock.patch.object(torch.ops, "fa3_fwd", SimpleNamespace(fwd=wheel), create=True),
        mock.patch.object(fp8_attention, "is_available", lambda *_: True),
        mock.patch.object(paged, "backend", lambda *_: "flash-attention-3"),
    ):
        yield


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def dtype_on(device):
    return torch.bfloat16 if device == "cuda" else torch.float32
