"""Sparse attention on queries and keys with a planted pattern, against dense attention."""

import functools

import pytest
import torch

from reelq.engine.guard import OwnBranches
from reelq.engine.model.attention import attend
from reelq.engine.parallel.mesh import Mesh
from reelq.engine.sparse import blocks
from reelq.engine.sparse.attention import STEPS_PER_CHOICE, BlockSparseAttention
from reelq.spec.presets import RANDOM_MODELS
from reelq.spec.sparse import BLOCK, PAGE
from support.planted import PLACES, TEXT, TOKENS, lost_by_row, page_shares, planted, tiles

TOLERANCE = 0.05
CONFIG = RANDOM_MODELS["random:tiny"].architecture.transformer.model_copy(
    update={"num_hidden_layers": 1}
)


def layer(steps=4, **more):
    return BlockSparseAttention(CONFIG, {(0, 0, False): tiles()}, steps, TOLERANCE, Mesh(), **more)


def take_step(sparse, step, q, kv):
    sparse.begin_step(step, TOKENS**2, [])
    attention = sparse.for_branches(OwnBranches(0, [0], [0]))
    return attention(0, 0, q[None], kv[None], [len(kv)], None)[0]


def choice(sparse):
    return sparse.choices[0, (0, 0, False)]


@functools.cache
def exact(*pattern):
    q, kv = planted(*pattern)
    return attend(q[None], kv[None], [len(kv)])[0]


def test_tiles_are_compact_and_hold_every_token():
    found = tiles(given_frames=1)
    assert found.blocks.flatten()[found.rows].tolist() == list(range(TOKENS))
    assert all(len(block.unique()) == BLOCK for block in found.blocks)
    assert sorted(found.keys.tolist()) == list(range(TOKENS))
    pages = found.keys[: found.pages * PAGE].view(-1, PAGE)
    assert PLACES[pages][..., 0].min() == 1, "the given frame is on no optional page"
    for groups in found.blocks[:-1], pages:
        sides = PLACES[groups].amax(1) - PLACES[groups].amin(1) + 1
        assert sides.max() <= 10 and sides.prod(1).mean() < 2 * groups.shape[1]


def test_pages_are_weighed_by_the_attention_of_the_choosing_rows():
    (q, kv), found = planted("local"), tiles()
    q, kv = q[..., -8:].contiguous(), kv[..., -8:].contiguous()  # This takes several passes.
    assert found.pages > 2 * q.shape[2]
    expected = page_shares(q, kv, found, slice(blocks.CHOOSING_ROWS)).mean((1, 3))
    torch.testing.assert_close(blocks.weigh(q, kv, found), expected)


@pytest.mark.parametrize("pattern", ["local", pytest.param("striped", marks=pytest.mark.slow)])
def test_blocks_are_found_and_the_tolerance_holds_over_all_rows(pattern):
    sparse, (q, kv) = layer(), planted(pattern)
    out, kept = take_step(sparse, 1, q, kv), choice(sparse).kept[0]
    assert 1 - sparse.guard.tally.share == pytest.approx(choice(sparse).share, abs=1e-4)
    assert 0 < (out - exact(pattern)).norm() / exact(pattern).norm() < 3 * TOLERANCE

    shares = page_shares(q, kv, tiles())
    of_blocks, lost = shares.mean((1, 3)), lost_by_row(shares, kept)
    assert kept[of_blocks > TOLERANCE].float().mean() > 0.97
    assert kept.sum() <= blocks.all_but(of_blocks, TOLERANCE / 2).sum() < kept.numel() / 2
    assert lost.mean((1, 2, 3)).max() <= TOLERANCE
    assert sparse.guard.tally.error == pytest.approx(
        lost.mean((1, 2, 3)).max().item(), abs=TOLERANCE / 5
    )
    assert (lost > 5 * TOLERANCE).float().mean() < 0.02


@pytest.mark.slow
def test_a_choice_serves_several_steps_and_is_checked_on_other_rows_at_each(monkeypatch):
    sparse, weighed, real = layer(), [], blocks.weigh
    monkeypatch.setattr(
        blocks, "weigh", lambda *arguments: weighed.append(step) or real(*arguments)
    )
    for step in 0, 1, STEPS_PER_CHOICE, STEPS_PER_CHOICE + 1:
        out = take_step(sparse, step, *planted("local"))
        assert torch.equal(out, exact("local")) == (step == 0)
    assert weighed == [1, 1 + STEPS_PER_CHOICE]
    for count in 3, 32, 147, 345, 2000:
        rows = [blocks.checked_rows(count, turn) for turn in range(200)]
        assert all(
            blocks.CHOOSING_ROWS <= checked.start < checked.stop <= BLOCK for checked in rows
        )
        assert rows[0] != rows[1] or count == 3


def test_drift_makes_the_layer_dense_in_the_same_step_until_it_chooses_again():
    sparse = layer()
    take_step(sparse, 1, *planted("local"))
    error = sparse.guard.tally.error
    for step in 2, 3:
        assert torch.equal(take_step(sparse, step, *planted("local", 6)), exact("local", 6))
        assert choice(sparse).kept is None and sparse.guard.tally.fallbacks == 1
    assert sparse.guard.tally.error == error, "a result that was thrown away is not reported"
    take_step(sparse, 1 + STEPS_PER_CHOICE, *planted("local", 6))
    assert choice(sparse).share < 0.3 and sparse.guard.tally.fallbacks == 1


@pytest.mark.slow
def test_under_slow_drift_no_result_is_used_that_is_a_fifth_over_the_tolerance():
    sparse, losses = layer(), []
    for step in range(1, 1 + STEPS_PER_CHOICE):
        q, kv = planted("local", (step - 1) / 2)
        take_step(sparse, step, q, kv)
        kept = choice(sparse).kept
        if kept is not None:
            losses.append(lost_by_row(page_shares(q, kv, tiles()), kept[0]).mean((1, 2, 3)).max())
    assert len(losses) > 1 and sparse.guard.tally.fallbacks == 1
    assert max(losses) <= 1.2 * TOLERANCE


def test_a_choice_that_suits_only_its_own_sample_is_caught():
    sparse, (q, kv) = layer(), planted("local")
    sample = tiles().blocks[:, : blocks.CHOOSING_ROWS]
    misleading = torch.zeros_like(q)
    misleading[sample] = q[sample]
    take_step(sparse, 1, misleading, kv)
    assert choice(sparse).kept is None and sparse.guard.tally.fallbacks == 1
    assert choice(sparse).due == 1 + 2 * STEPS_PER_CHOICE


def test_a_dense_layer_is_probed_ever_more_rarely(monkeypatch):
    sparse, probed = layer(steps=100), []
    even = torch.full((2, len(tiles().blocks), tiles().pages), 1 / tiles().pages)
    monkeypatch.setattr(blocks, "weigh", lambda *_: probed.append(step) or even)
    q, kv = (x[:TEXT] for x in planted("local"))
    for step in range(100):
        take_step(sparse, step, q, kv)
    assert probed == [25, 37, 61]
    assert sparse.guard.tally == (100 * TOKENS**2, 0, 0, 0)


def test_a_forced_share_is_kept_whatever_the_check_finds():
    sparse, (q, kv) = layer(forced_share=0.25), planted("local")
    take_step(sparse, 1, torch.zeros_like(q), kv)
    assert choice(sparse).share == pytest.approx(0.25, abs=PAGE / TOKENS / 2)
    assert sparse.guard.tally.error == pytest.approx(0.75, abs=0.03)
    assert sparse.guard.tally.fallbacks == 0
