"""Attention to the keys that a page table lists, for GPUs without FlashAttention-3.

`sparse/paged.py` has its definition. This is FlashAttention's loop, with each key found through
the table, so no page is copied.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# Of nine shapes on an H100 this was within 2% of the fastest, and it fits Ada's shared memory.
_TILE, _STEP, _WARPS, _STAGES = 128, 64, 4, 3


@triton.jit(do_not_specialize=["rows", "table_width"])
def _attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    table: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    rows: int,
    table_width: int,
    page: tl.constexpr,
    head_dim: tl.constexpr,
    tile: tl.constexpr,
    step: tl.constexpr,
) -> None:
    # Scores are in units of log 2, since that is the power which a GPU computes.
    log_2: tl.constexpr = 0.6931471805599453
    scale: tl.constexpr = head_dim**-0.5 / log_2
    tiles = tl.cdiv(rows, tile)
    entry = (tl.program_id(0) // tiles).to(tl.int64)
    row, dim = tl.program_id(0) % tiles * tile + tl.arange(0, tile), tl.arange(0, head_dim)[None, :]
    at, inside = (entry * rows + row[:, None]) * head_dim + dim, row[:, None] < rows
    queries, length = tl.load(q + at, inside, other=0.0), tl.load(lengths + entry)
    largest, total = tl.full((tile,), -float("inf"), tl.float32), tl.zeros((tile,), tl.float32)
    attended = tl.zeros((tile, head_dim), tl.float32)
    for first in range(0, length, step):
        place = first + tl.arange(0, step)
        number = tl.load(table + entry * table_width + place // page, place < length, other=0)
        keys = (number * page + place % page).to(tl.int64)[:, None] * head_dim + dim
        scores = tl.dot(queries, tl.load(k + keys).T) * scale
        scores = tl.where(place[None, :] < length, scores, -float("inf"))
        before, largest = largest, tl.maximum(largest, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - largest[:, None]), tl.exp2(before - largest)
        total = total * decay + tl.sum(weights, 1)
        attended = tl.dot(weights.to(queries.dtype), tl.load(v + keys), attended * decay[:, None])
    tl.store(out + at, attended / total[:, None], inside)
    tl.store(log_sums + entry * rows + row, (largest + tl.log2(total)) * log_2, row < rows)


def attend_paged(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the result, and the log-sum-exps of all rows as `[entries, heads, rows]`."""
    out, log_sums = torch.empty_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)
    rows = q.shape[1] * q.shape[2]  # The heads of an entry share their keys, so they are rows too.
    _attend[(len(q) * triton.cdiv(rows, _TILE),)](
        *(q, k, v, table, lengths, out, log_sums),
        *(rows, table.stride(0), k.shape[1], q.shape[3], _TILE, _STEP),
        num_warps=_WARPS,
        num_stages=_STAGES,
    )
    return out, log_sums.mT
