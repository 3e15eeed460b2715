"""The arithmetic for one branch: weighing pages, choosing among them, and attending to those.

`q` is `[tokens, heads, head_dim]`. `kv` holds the key heads and then the value heads, of the same
tokens and then of the text. The query heads that share a key head share its choice of pages.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...spec.sparse import BLOCK, PAGE
from ..model.attention import attend
from .paged import attend_paged
from .tiles import Tiles

CHOOSING_ROWS = BLOCK // 8
"""The first rows of each block choose its pages. Only the other rows check that choice."""
# For Nano's 32 heads, this many rows are one tile for each of an H100's multiprocessors.
_CHECKED_ROWS = 512


def weigh(q: Tensor, kv: Tensor, tiles: Tiles) -> Tensor:
    """`[key heads, blocks, pages]`: the share of a block's attention that each optional page gets.

    If a key's value is the one-hot number of its page, attention itself adds up the pages' shares.
    So the dense kernel does this work, `head_dim` pages at a time, and no scores are stored.
    """
    key_heads, head_dim = kv.shape[1] // 2, q.shape[2]
    optional = tiles.keys[: tiles.pages * PAGE]
    page = optional.new_full((len(kv),), -1)
    page[optional] = torch.arange(len(optional), device=q.device) // PAGE
    sample = q.index_select(0, tiles.blocks[:, :CHOOSING_ROWS].flatten())
    probe, shares = kv.clone(), []
    for first in range(0, tiles.pages, head_dim):
        numbers = torch.arange(first, first + head_dim, device=q.device)
        probe[:, key_heads:] = (page[:, None, None] == numbers).to(kv.dtype)
        by_row = attend(sample[None], probe[None], [len(kv)])
        by_block = by_row.view(len(tiles.blocks), CHOOSING_ROWS, key_heads, -1, head_dim)
        shares.append(by_block.mean((1, 3), dtype=torch.float32))
    return torch.cat(shares, dim=-1)[..., : tiles.pages].transpose(0, 1)


def all_but(shares: Tensor, loss: float) -> Tensor:
    """Keep every page but the lightest, whose shares add up to at most `loss`."""
    ascending, pages = shares.sort(stable=True)
    return torch.empty_like(pages, dtype=torch.bool).scatter_(
        -1, pages, ascending.cumsum(-1) > loss
    )


def heaviest(shares: Tensor, count: int) -> Tensor:
    pages = shares.argsort(descending=True, stable=True)[..., :count]
    return torch.zeros_like(shares, dtype=torch.bool).scatter_(-1, pages, True)


def attend_kept(
    q: Tensor, kv: Tensor, tiles: Tiles, kept: Tensor, turn: int, out: Tensor
) -> Tensor:
    """Attend to the pages that are `kept`, shaped as `weigh` gives them, and to those always kept.

    Returns each key head's error: the mean share of attention that a sample of rows lost. The
    sample has rows of every block, and other ones at each `turn`.
    """
    (key_heads, blocks, _), (tokens, _, head_dim) = kept.shape, q.shape
    heads = torch.arange(key_heads, device=q.device)
    # Each of the three rearrangements is one pass, which gathers a token's part for one key head.
    by_head = (tiles.blocks.flatten() * key_heads + heads[:, None]).flatten()
    entries = q.reshape(tokens * key_heads, -1).index_select(0, by_head)
    entries = entries.view(key_heads * blocks, BLOCK, -1, head_dim)
    keys = torch.cat([tiles.keys, torch.arange(tokens, len(kv), device=q.device)])
    keys = F.pad(keys, (0, padding := -len(keys) % PAGE))
    # Moving 16 bytes as one element makes this copy twice as fast.
    paged = kv.view(torch.complex128).transpose(0, 1).index_select(1, keys).view(kv.dtype)
    k, v = paged.view(2, -1, PAGE, 1, head_dim)

    # Only a list's last page may be partial. That one holds the text's end, so it is always kept.
    pages = len(keys) // PAGE
    every = torch.arange(len(k), dtype=torch.int32, device=q.device).view(key_heads, 1, pages)
    kept = F.pad(kept, (0, pages - tiles.pages), value=True)
    table = torch.where(kept, every, every[..., -1:]).flatten(0, 1).contiguous().sort().values
    lengths = kept.sum(-1, dtype=torch.int32).flatten() * PAGE - padding
    checked = checked_rows(blocks, turn)
    attended, sparse = attend_paged(entries, k, v, table, lengths, checked)
    by_token = (tiles.rows[:, None] + heads * blocks * BLOCK).flatten()
    rows = attended.view(len(by_head), -1)
    torch.index_select(rows, 0, by_token, out=out.view(len(by_token), -1))

    sample = entries[:, checked].reshape(key_heads, -1, *entries.shape[2:]).contiguous()
    whole = lengths.new_full((key_heads,), len(kv))
    _, dense = attend_paged(sample, k, v, every[:, 0], whole, slice(None))
    lost = 1 - (sparse.mT.reshape(dense.mT.shape) - dense.mT).exp()
    return lost.mean((1, 2))


def checked_rows(blocks: int, turn: int) -> slice:
    held_out = BLOCK - CHOOSING_ROWS
    count = min(max(_CHECKED_ROWS // blocks, 1), held_out)
    first = CHOOSING_ROWS + turn % (held_out // count) * count
    return slice(first, first + count)
