"""Both paths against a mask. A plain reference stands in for the wheel, and gets its arguments."""

from types import SimpleNamespace

import pytest
import torch

from reelq.engine.sparse import blocks, paged
from support.hopper import wheel
from support.planted import attend_masked, lost_by_row, page_shares, paged_case


# With 693 tokens of video, 11 of text fill the last page exactly.
@pytest.mark.parametrize("text", [1, 11, 12, 400])
@pytest.mark.parametrize("path", ["hopper", "portable", "portable, in pieces"])
def test_pages_give_what_a_mask_gives(monkeypatch, path, text):
    if path == "hopper":
        monkeypatch.setattr(paged, "backend", lambda *_: "flash-attention-3")
        monkeypatch.setattr(torch.ops, "fa3_fwd", SimpleNamespace(fwd=wheel), raising=False)
        monkeypatch.delattr(paged, "attend_with_sdpa")
    elif path != "portable":
        monkeypatch.setattr(paged, "VALUES_AT_A_TIME", 3_000_000)
    q, kv, tiles, kept = paged_case(text)
    out = torch.empty_like(q)
    error = blocks.attend_kept(q, kv, tiles, kept, 1, out)
    torch.testing.assert_close(out, attend_masked(q, kv, tiles, kept))
    shares = page_shares(q, kv, tiles, blocks.checked_rows(len(tiles.blocks), 1))
    torch.testing.assert_close(error, lost_by_row(shares, kept).mean((1, 2, 3)))


def test_a_shape_that_the_wheel_refuses_takes_the_portable_path(monkeypatch):
    monkeypatch.setattr(paged, "backend", lambda *_: "flash-attention-3")
    monkeypatch.setattr(torch.ops, "fa3_fwd", SimpleNamespace(fwd=wheel), raising=False)
    q, kv, tiles, kept = paged_case(5, group=1)
    out = torch.empty_like(q)
    blocks.attend_kept(q, kv, tiles, kept, 0, out)
    torch.testing.assert_close(out, attend_masked(q, kv, tiles, kept))
