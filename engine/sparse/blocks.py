"""The arithmetic for one branch: weighing pages, choosing among them, and attending to those.

`q` is `[tokens, heads, head_dim]`. `kv` holds the key heads and then the value heads, of the same
tokens and then of the text. The query heads that share a key head share its choice of pages.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...spec.sparse import BLOCK
from ..kernels.ops import Fp8Heads
from ..model.attention import add_text, attend
from .paged import attend_paged
from .tiles import Tiles

CHOOSING_ROWS = BLOCK // 8
"""How many of each block's first rows choose its pages. Only the other rows check that choice."""
# For Nano's 32 heads, this many rows are one tile for each of an H100's multiprocessors.
_CHECKED_ROWS = 512


def weigh(q: Tensor, kv: Tensor, tiles: Tiles) -> Tensor:
    """Return `[key heads, blocks, pages]`: each optional page's share of a block's attention.

    If a key's value is the one-hot number of its page, attention itself adds up the pages' shares.
    So the dense kernel does this work, `head_dim` pages at a time, and no scores are stored.
    """
    key_heads, head_dim = kv.shape[1] // 2, q.shape[2]
    optional = tiles.keys[: tiles.pages * tiles.page]
    page = optional.new_full((len(kv),), -1)
    page[optional] = torch.arange(len(optional), device=q.device) // tiles.page
    sample = q.index_select(0, tiles.blocks[:, :CHOOSING_ROWS].flatten())
    probe, shares = kv.clone(), []
    for first in range(0, tiles.pages, head_dim):
        numbers = torch.arange(first, first + head_dim, device=q.device)
        probe[:, key_heads:] = (page[:, None, None] == numbers).to(kv.dtype)
        by_row = attend(sample[None], probe[None], [len(kv)], steady=len(q))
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
    """Keep the `count` pages with the largest shares."""
    pages = shares.argsort(descending=True, stable=True)[..., :count]
    return torch.zeros_like(shares, dtype=torch.bool).scatter_(-1, pages, True)


def attend_kept(
    q: Tensor,
    kv: Tensor,
    tiles: Tiles,
    kept: Tensor,
    turn: int,
    out: Tensor,
    fp8: Fp8Heads | None = None,
) -> Tensor:
    """Attend to the pages that are `kept`, shaped as `weigh` gives them, and to those always kept.

    Returns each key head's error: the mean share of attention that a sample of rows lost. The
    sample has rows of every block, and other ones at each `turn`.
    """
    key_heads, checked = len(kept), checked_rows(len(tiles.blocks), turn)
    if fp8 is None:
        return _lost(*_attend_pages(q, kv, None, tiles, kept, checked, out))

    every_row, dense = _attend_pages(fp8.q, fp8.kv, fp8.scales, tiles, kept, checked, out)
    by_token = every_row[:, tiles.rows].mT.flatten(0, 1).contiguous()
    text = add_text(q, kv[len(q) :], fp8.centres, out, by_token)
    text = text[:, tiles.blocks[:, checked].flatten()].view(key_heads, -1, dense.shape[1]).mT
    sparse = every_row.unflatten(1, (-1, BLOCK))[:, :, checked].flatten(1, 2)
    return _lost(sparse.logaddexp(text), dense.logaddexp(text))


def _lost(kept_log_sums: Tensor, all_log_sums: Tensor) -> Tensor:
    """Return each key head's mean share of attention that went to keys which were left out."""
    lost: Tensor = 1 - (kept_log_sums - all_log_sums).exp()
    return lost.mean((1, 2))


def _attend_pages(
    q: Tensor,
    kv: Tensor,
    scales: Tensor | None,
    tiles: Tiles,
    kept: Tensor,
    checked: slice,
    out: Tensor,
) -> tuple[Tensor, Tensor]:
    """Write the result to `out`, and return the log-sum-exps over the kept keys and over all keys.

    Both are `[key heads, rows, query heads of each]`, for the `checked` rows of each block. In FP8,
    which has `scales`, the first is for all of its rows, since the text has yet to be added.
    """
    key_heads, blocks, _ = kept.shape
    tokens, _, head_dim = q.shape
    heads = torch.arange(key_heads, device=q.device)
    # Each of the three rearrangements is one pass, which gathers a token's part for one key head.
    by_head = (tiles.blocks.flatten() * key_heads + heads[:, None]).flatten()
    entries = _select(q.reshape(tokens * key_heads, -1), 0, by_head)
    entries = entries.view(key_heads * blocks, BLOCK, -1, head_dim)
    keys = torch.cat([tiles.keys, torch.arange(tokens, len(kv), device=q.device)])
    padding = -len(keys) % tiles.page
    keys = F.pad(keys, (0, padding))
    k, v = _select(kv.transpose(0, 1), 1, keys).view(2, -1, tiles.page, 1, head_dim)

    # Only a list's last page may be partial, so that one is always kept. No list is empty then.
    pages = len(keys) // tiles.page
    every = torch.arange(len(k), dtype=torch.int32, device=q.device).view(key_heads, 1, pages)
    kept = F.pad(kept[..., : pages - 1], (0, max(pages - tiles.pages, 1)), value=True)
    table = torch.where(kept, every, every[..., -1:]).flatten(0, 1).contiguous().sort().values
    lengths = kept.sum(-1, dtype=torch.int32).flatten() * tiles.page - padding
    wanted = checked if scales is None else slice(None)
    attended, sparse = attend_paged(entries, k, v, scales, table, lengths, wanted)
    by_token = (tiles.rows[:, None] + heads * blocks * BLOCK).flatten()
    rows = attended.to(out.dtype).view(len(by_head), -1)
    torch.index_select(rows, 0, by_token, out=out.view(len(by_token), -1))

    sample = entries[:, checked].reshape(key_heads, -1, *entries.shape[2:]).contiguous()
    whole = lengths.new_full((key_heads,), len(kv))
    _, dense = attend_paged(sample, k, v, scales, every[:, 0], whole, slice(None))
    return sparse.mT.reshape(key_heads, -1, sparse.shape[1]), dense.mT


def _select(x: Tensor, dim: int, indexes: Tensor) -> Tensor:
    """Select as `index_select` does, but 16 bytes at a time, which halves the time for the keys."""
    return x.view(torch.complex128).index_select(dim, indexes).view(x.dtype)


def checked_rows(blocks: int, turn: int) -> slice:
    """Return the rows of each block that check its choice, which differ at each `turn`."""
    held_out = BLOCK - CHOOSING_ROWS
    count = min(max(_CHECKED_ROWS // blocks, 1), held_out)
    first = CHOOSING_ROWS + turn % (held_out // count) * count
    return slice(first, first + count)
