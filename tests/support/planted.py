"""Queries and keys with a known pattern of attention, and plain references for sparse attention."""

import functools

import torch

from reelq.engine.sparse.tiles import Tiles
from reelq.spec.sparse import BLOCK, PAGE

PLACES = torch.cartesian_prod(*(torch.arange(float(side)) for side in (12, 15, 23)))
TOKENS, TEXT = len(PLACES), 9


@functools.cache
def tiles(given_frames=0, device="cpu"):
    return Tiles.of([PLACES], PLACES[:, 0] >= given_frames, torch.device(device))


@functools.cache
def planted(pattern, drift=0):
    """Return `q` and `kv` for two key heads with two query heads each.

    A score is noise less a squared distance. A `local` query attends around its own place, moved by
    `drift` columns. A `striped` one attends to its own spot in every frame with one key head, and
    to its own frame with the other.
    """
    reach = {"local": [[1, 1, 1], [0.7, 1.3, 1.3]], "striped": [[1e4, 1, 1], [0.4, 1e4, 1e4]]}
    generator, reach = torch.Generator().manual_seed(0), torch.tensor(reach[pattern])
    q, kv = (
        torch.randn(tokens, 4, 16, generator=generator) * 0.7 for tokens in (TOKENS, TOKENS + TEXT)
    )
    centred = PLACES - PLACES.mean(0)
    at, looks_at = (x[:, None] / reach for x in (centred, centred + torch.tensor([0, 0, drift])))
    one = torch.ones(TOKENS, 2, 1)
    at_squared, looks_squared = (-x.square().sum(-1, keepdim=True) / 2 for x in (at, looks_at))
    q[..., :5] = 4 * torch.cat([looks_at, one, looks_squared], -1).repeat_interleave(2, dim=1)
    kv[:TOKENS, :2, :5] = torch.cat([at, at_squared, one], -1)
    kv[TOKENS:, :2, :5] = torch.tensor([0, 0, 0, -3, 0])
    return q, kv


def allowed(found, kept, keys):
    """Return `[key heads, tokens, keys]`: the mask that a choice of pages stands for."""
    mask = torch.ones(*kept.shape[:2], keys, dtype=torch.bool, device=kept.device)
    mask[..., found.keys[: found.pages * found.page]] = kept.repeat_interleave(found.page, dim=-1)
    return mask[:, found.rows // BLOCK]


def scores(q, kv):
    """Return `[key heads, query heads of each, tokens, keys]`."""
    keys = kv.chunk(2, dim=1)[0].float()
    by_head = q.unflatten(1, (keys.shape[1], -1)).float() * q.shape[2] ** -0.5
    return torch.einsum("thgd,khd->hgtk", by_head, keys)


def page_shares(q, kv, found, rows=slice(None)):
    """Return `[key heads, query heads of each, blocks, rows, pages]`: each row's share by page."""
    sample, pages = (
        found.blocks[:, rows],
        found.keys[: found.pages * found.page].view(-1, found.page),
    )
    own = scores(q[sample.flatten()], kv)
    # The floor keeps out subnormal numbers, which are slow.
    weights = own.sub_(own.amax(-1, keepdim=True)).clamp_(min=-50).softmax(-1)
    on_page = weights.new_zeros(len(kv), len(pages)).scatter_(0, pages.T, 1)
    return (weights @ on_page).unflatten(2, sample.shape)


def lost_by_row(shares, kept):
    return (shares * ~kept[:, None, :, None]).sum(-1)


def attend_masked(q, kv, found, kept):
    weights = scores(q, kv).masked_fill(~allowed(found, kept, len(kv))[:, None], -torch.inf)
    values = kv.chunk(2, dim=1)[1].float()
    return torch.einsum("hgtk,khd->thgd", weights.softmax(-1), values).flatten(1, 2)


def paged_case(text, device="cpu", dtype=torch.float32, group=4, page=PAGE):
    """Return a case with Nano's head size, a given frame, random pages and `text` more keys."""
    generator = torch.Generator().manual_seed(text)
    places = torch.cartesian_prod(*(torch.arange(float(side)) for side in (7, 9, 11)))
    found = Tiles.of([places], places[:, 0] > 0, torch.device(device), page)
    q = torch.randn(len(places), 2 * group, 128, generator=generator)
    kv = torch.randn(len(places) + text, 4, 128, generator=generator)
    kept = torch.rand(2, len(found.blocks), found.pages, generator=generator) < 0.5
    kept[0, 0], kept[1, -1] = False, True
    return q.to(device, dtype), kv.to(device, dtype), found, kept.to(device)
