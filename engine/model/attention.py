"""Grouped-query attention: FlashAttention-3 on Hopper, and PyTorch's kernels elsewhere."""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..kernels import ops
from ..kernels.choice import Backend, ruled_out
from ..kernels.ops import Fp8Heads

log = logging.getLogger(__name__)

_QUERY_TILE, _MOST_SPLITS = 128, 8
LEAST_PLANNED_KEYS = 2048
"""With fewer keys, cuDNN saves less time in a whole job than its plan takes to make."""

LayerAttention = Callable[[int, int, Tensor, Tensor, Sequence[int], Fp8Heads | None], Tensor]
"""A function of a generation block's number, a control's number, and what `attend` takes.

If the last argument holds the heads in FP8, it attends with those.
"""


class Segments(NamedTuple):
    """Samples that follow each other in one sequence of tokens."""

    lengths: list[int]
    bounds: Tensor
    """Where each sample starts, and then where the last one ends."""

    @classmethod
    def of(cls, lengths: list[int], device: torch.device) -> Self:
        # A CUDA graph can record filling a tensor, but not copying one from the host.
        full = functools.partial(torch.full, (), dtype=torch.int32, device=device)
        return cls(lengths, torch.stack([full(bound) for bound in accumulate(lengths, initial=0)]))


def attend(
    q: Tensor, kv: Tensor, lengths: Sequence[int], causal: bool = False, steady: int | None = None
) -> Tensor:
    """Attend from `q` to the first `lengths[i]` tokens of sample i in `kv`.

    Both are `[batch, tokens, heads, head_dim]`; `kv` holds the key heads, then the value heads.
    Samples of different lengths get separate calls, since a mask would rule out the fast kernels.

    `steady` is how many keys come before any whose number depends on the prompt. By default these
    are the queries' own. It changes only the speed; see `_cudnn`.
    """
    out = q.new_empty(q.shape)
    start = 0
    for length, run in groupby(lengths):
        samples = slice(start, start + len(list(run)))
        start = samples.stop
        _attend_into(out[samples], q[samples], kv[samples, :length], causal, steady)
    return out


def attend_with_log_sums(q: Tensor, kv: Tensor, steady: int | None = None) -> tuple[Tensor, Tensor]:
    """Attend as `attend` does, to all of `kv`, and also return the log-sum-exps of the scores.

    Those are `[batch, heads, tokens]` in float32. By them, results for several sets of keys merge.
    """
    out = q.new_empty(q.shape)
    return out, _attend_into(out, q, kv, False, steady)


def attend_ragged(q: Tensor, kv: Tensor, queries: Segments, keys: Segments) -> Tensor:
    """Attend as `attend` does, for samples of any lengths in `[tokens, heads, head_dim]`."""
    if backend(q.device, q.dtype) != "flash-attention-3":
        samples = zip(torch.split(q, queries.lengths), torch.split(kv, keys.lengths), strict=True)
        return torch.cat([attend(a[None], b[None], [len(b)])[0] for a, b in samples])
    out: Tensor = torch.ops.fa3_fwd.fwd(
        q,
        *kv.chunk(2, dim=1),
        cu_seqlens_q=queries.bounds,
        cu_seqlens_k=keys.bounds,
        max_seqlen_q=max(queries.lengths),
        max_seqlen_k=max(keys.lengths),
        num_splits=1,
    )[0]
    return out


def attend_to_first(q: Tensor, kv: Tensor, length: int, on_device: Tensor) -> Tensor:
    """Attend from one short sample to the first `length` tokens of a long buffer.

    FlashAttention-3 reads that number from `on_device`, so one CUDA graph serves every length.
    """
    if backend(q.device, q.dtype) != "flash-attention-3":
        return attend(q, kv, [length], steady=0)
    splits = _splits_for(q)
    out: Tensor = torch.ops.fa3_fwd.fwd(
        q, *kv.chunk(2, dim=2), seqused_k=on_device, pack_gqa=splits > 1, num_splits=splits
    )[0]
    return out


def write_tokens(buffer: Tensor, rows: Tensor, kv: Tensor) -> None:
    """Write each token of `kv` to its row of the buffer, eight bytes at a time for speed."""
    buffer.view(torch.int64).index_copy_(1, rows, kv.view(torch.int64))


def _splits_for(q: Tensor) -> int:
    """Return into how many parts to split the keys, so that few queries still fill a GPU.

    The kernel that splits is slower, so it pays only if half of the GPU would otherwise idle.
    """
    tiles = q.shape[2] * math.ceil(q.shape[1] / _QUERY_TILE)
    processors: int = torch.cuda.get_device_properties(q.device).multi_processor_count
    return min(max(processors // tiles, 1), _MOST_SPLITS)


def attend_fp8(q: Tensor, kv: Tensor, lengths: Sequence[int], fp8: Fp8Heads) -> Tensor:
    """Attend as `attend` does, on Hopper, in FP8 for every key but the text's."""
    q_scales, k_scales, v_scales = fp8.scales.unbind(1)
    out = torch.empty_like(q)
    _, log_sums, *_ = torch.ops.fa3_fwd.fwd(
        fp8.q,
        *fp8.kv.chunk(2, dim=2),
        out=out,
        q_descale=q_scales,
        k_descale=k_scales,
        v_descale=v_scales,
        # Giving lengths selects the kernel's dynamic scheduler, which is 2% faster on an H100.
        seqused_k=q.new_full((len(q),), fp8.kv.shape[1], dtype=torch.int32),
        pack_gqa=False,
        num_splits=1,
    )
    for index, length in enumerate(lengths):
        text = kv[index, fp8.kv.shape[1] : length]
        add_text(q[index], text, fp8.centres[index], out[index], log_sums[index])
    return out


def add_text(q: Tensor, text: Tensor, centres: Tensor, out: Tensor, log_sums: Tensor) -> Tensor:
    """Complete one sample's FP8 result in `out`, by attending to the text in BF16.

    The text comes from another tower, so the video's centres and scales do not suit it, and a few
    of its keys can take most of the attention. Returns the log-sum-exps of the text's scores.
    """
    k, v = text[None].chunk(2, dim=2)
    k_centres, v_centres = centres.chunk(2)
    # Scores can be compared only if the same centre has been taken from every key.
    of_text, text_log_sums, *_ = torch.ops.fa3_fwd.fwd(q[None], k - k_centres, v, num_splits=1)
    own: Tensor = text_log_sums[0]
    ops.merge_attention(out, log_sums, v_centres, of_text[0], own)
    return own


def dense(
    layer: int, control: int, q: Tensor, kv: Tensor, lengths: Sequence[int], fp8: Fp8Heads | None
) -> Tensor:
    """Attend to every key. This is the exact `LayerAttention`."""
    return attend(q, kv, lengths) if fp8 is None else attend_fp8(q, kv, lengths, fp8)


def attend_per_control(
    attention: Callable[[int, Tensor, Tensor, Sequence[int], Fp8Heads | None], Tensor],
    q: Tensor,
    kv: Tensor,
    fp8: Fp8Heads | None,
    text_lengths: Sequence[int],
    weights: Sequence[float],
) -> Tensor:
    """Let each control attend with the video alone, since the model was trained on one at a time.

    The tokens are those of each control and then as many of the video; in `kv` the text follows.
    The video's results are averaged by `weights`. Ulysses needs nothing more, since a rank has
    every token here.
    """
    size = q.shape[1] // (len(weights) + 1)
    video = slice(size * len(weights), None)
    lengths = [2 * size + length for length in text_lengths]
    out, average = torch.empty_like(q), torch.zeros_like(q[:, video], dtype=torch.float32)

    def pair(x: Tensor, control: slice) -> Tensor:
        return torch.cat([x[:, control], x[:, video]], dim=1)

    for index, weight in enumerate(weights):
        own = slice(size * index, size * (index + 1))
        rounded = fp8._replace(q=pair(fp8.q, own), kv=pair(fp8.kv, own)) if fp8 else None
        attended = attention(index, pair(q, own), pair(kv, own), lengths, rounded)
        out[:, own], of_video = attended.chunk(2, dim=1)
        average.add_(of_video, alpha=weight)
    out[:, video] = average
    return out


def backend(device: torch.device, dtype: torch.dtype) -> Backend:
    """Return the best attention kernel for this device and dtype that is not ruled out."""
    return next((name for name in candidates(device, dtype) if name not in ruled_out), "sdpa")


@functools.cache
def candidates(device: torch.device, dtype: torch.dtype) -> list[Backend]:
    """Return the kernels besides `sdpa` that should run here, the best first."""
    if device.type != "cuda" or dtype != torch.bfloat16:
        return []
    major, _ = torch.cuda.get_device_capability(device)
    names: list[Backend] = ["flash-attention-3"] if major == 9 and _loads_flash_3() else []
    # PyTorch too prefers cuDNN only on Hopper and on Blackwell's data centre GPUs.
    if major in (9, 10):
        names.append("cudnn")
    return [*names, "flash-attention-2"]


def _loads_flash_3() -> bool:
    try:
        import fa3_fwd_interface  # noqa: F401 - registers torch.ops.fa3_fwd
    except (ImportError, OSError) as error:
        is_old = str(torch.version.cuda).startswith("12.")
        remedy = ". With a torch for CUDA 12, install fa3-fwd==0.0.2" if is_old else ""
        log.warning("FlashAttention-3 did not load, so attention is slower: %s%s", error, remedy)
        return False
    return True


def _attend_into(out: Tensor, q: Tensor, kv: Tensor, causal: bool, steady: int | None) -> Tensor:
    """Write the result to `out`, and return the log-sum-exps."""
    name = backend(q.device, q.dtype)
    if torch.is_grad_enabled() and name != "sdpa":
        name = "flash-attention-2"  # Training needs a backward pass.
    k, v = kv.chunk(2, dim=2)
    steady = min(q.shape[1] if steady is None else steady, kv.shape[1])
    if name == "flash-attention-3":
        results = torch.ops.fa3_fwd.fwd(q, k, v, out=out, is_causal=causal, num_splits=1)
        log_sums: Tensor = results[1]
        return log_sums
    if name == "cudnn" and not causal and steady >= LEAST_PLANNED_KEYS:
        samples = zip(out, q, k, v, strict=True)
        return torch.stack([_cudnn(*sample, steady) for sample in samples])
    attended, log_sums = (_sdpa if name == "sdpa" else _flash_2)(q, k, v, causal)
    out.copy_(attended)
    return log_sums


def _cudnn(out: Tensor, q: Tensor, k: Tensor, v: Tensor, steady: int) -> Tensor:
    """Attend for one sample, to the first `steady` keys with cuDNN and to the rest without it.

    cuDNN makes a plan for each new set of sizes and strides, which has taken 0.44 s on a B200. So
    it never sees the text, nor a batch, whose stride depends on the text's length.
    """
    heads_first = (x[None].transpose(1, 2) for x in (q, k[:steady], v[:steady]))
    attended, planned, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        *heads_first, attn_bias=None, compute_log_sumexp=True
    )
    out.copy_(attended[0].transpose(0, 1))
    log_sums: Tensor = planned.reshape(q.shape[1], len(q))
    if steady == len(k):
        return log_sums
    (rest,), (rest_log_sums,) = _flash_2(q[None], k[None, steady:], v[None, steady:], False)
    ops.merge_attention(out, log_sums, v.new_zeros(v.shape[1:]), rest.contiguous(), rest_log_sums)
    return log_sums.logaddexp(rest_log_sums)


def _flash_2(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    attended, log_sums, *_ = torch.ops.aten._scaled_dot_product_flash_attention(
        *(x.transpose(1, 2) for x in (q, k, v)), is_causal=causal
    )
    return attended.transpose(1, 2), log_sums


def _sdpa(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    """Call the kernel that SDPA has for any dtype. SDPA itself withholds the log-sum-exps."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if q.is_cuda:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        attended, log_sums, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(
            q, k, v, attn_bias=None, compute_log_sumexp=True, is_causal=causal
        )
    else:
        attended, log_sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, is_causal=causal
        )
    return attended.transpose(1, 2), log_sums[..., : q.shape[2]]  # A GPU's kernel pads them.
