"""Attention to the keys that a page table lists: a kernel on a GPU, and SDPA elsewhere."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.choice import ruled_out
from ..model.attention import backend

# The portable path copies the keys of a few entries at a time, up to about this many values.
VALUES_AT_A_TIME = 1 << 26


def attend_paged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scales: Tensor | None,
    table: Tensor,
    lengths: Tensor,
    checked: slice,
) -> tuple[Tensor, Tensor]:
    """Attend from entry i of `q` to the first `lengths[i]` keys of the pages `table[i]`.

    `q` is `[entries, rows, heads, head_dim]`, and `k` and `v` are `[pages, keys, 1, head_dim]`.
    Each key head has an equal run of the entries and of the pages. In FP8, `scales` is `[3, key
    heads]`. `table` and `lengths` are int32. Returns the result, shaped like `q`, and the
    log-sum-exp of the scores of the `checked` rows, as `[entries, heads, rows]` in float32.
    """
    # The wheel takes pages only if they are its own tiles, which they are at this head size, and
    # only if an entry has more than 128 queries.
    suits = q.shape[3] == 128 and q.shape[1] * q.shape[2] > 128
    dtype = q.dtype if scales is None else torch.bfloat16
    has_flash = backend(q.device, dtype) == "flash-attention-3"
    if suits and has_flash and "paged-attention" not in ruled_out:
        options: dict[str, object] = {}
        if scales is not None:
            by_entry = _spread(scales, len(q))[..., None]
            options.update(zip(("q_descale", "k_descale", "v_descale"), by_entry, strict=True))
            options["pack_gqa"] = False  # This is 7% faster in FP8.
        out, log_sums, *_ = torch.ops.fa3_fwd.fwd(
            q, k, v, seqused_k=lengths, page_table=table, num_splits=1, **options
        )
        return out, log_sums[..., checked]
    if scales is not None:
        q, k, v = (
            x.float() * _spread(units, len(x)).view(-1, 1, 1, 1)
            for x, units in zip((q, k, v), scales, strict=True)
        )
    elif has_kernel(q.device, dtype):
        from ..kernels import paged

        out, log_sums = paged.attend_paged(q, k, v, table, lengths)
        return out, log_sums[..., checked]
    return attend_with_sdpa(q, k, v, table, lengths, checked)


def has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether pages are attended to where they lie, without a copy."""
    return device.type == "cuda" and dtype == torch.bfloat16 and "paged-attention" not in ruled_out


def _spread(scales: Tensor, count: int) -> Tensor:
    """Repeat each key head's scale, so that there are `count` in all."""
    return scales.repeat_interleave(count // scales.shape[-1], dim=-1)


def attend_with_sdpa(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor, checked: slice
) -> tuple[Tensor, Tensor]:
    """Compute `attend_paged` on any device, by copying each entry's pages together."""
    page, head_dim = k.shape[1], q.shape[3]
    counts = (-(-lengths // page)).tolist()
    per_key = 2 * head_dim + q[0, checked, :, 0].numel()
    at_a_time = max(1, VALUES_AT_A_TIME // (max(counts) * page * per_key))
    out = torch.empty_like(q)
    log_sums = torch.empty_like(q[:, checked, :, 0], dtype=torch.float32)
    # Entries of similar lengths go together, since each is padded to the longest among them.
    ordered = sorted(counts, reverse=True)
    for index, entries in enumerate(lengths.argsort(descending=True, stable=True).split(at_a_time)):
        pages = table[entries, : ordered[index * at_a_time]]
        keys, values = (x[pages].view(len(entries), 1, -1, head_dim) for x in (k, v))
        used = torch.arange(keys.shape[2], device=q.device) < lengths[entries, None, None, None]
        own = q[entries]
        attended = F.scaled_dot_product_attention(own.flatten(1, 2)[:, None], keys, values, used)
        out[entries] = attended.reshape(own.shape)
        sample = own[:, checked].float() * head_dim**-0.5
        scores = torch.einsum("erhd,ekd->erhk", sample, keys[:, 0].float())
        log_sums[entries] = scores.masked_fill_(~used, -torch.inf).logsumexp(-1)
    return out, log_sums.mT
