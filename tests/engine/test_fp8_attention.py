"""FP8 attention's arithmetic and its check, with the wheel on Hopper and a stand-in on a CPU."""

from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from reelq.engine.fp8_attention import TOLERANCE, GuardedFp8Attention, checked_rows, errors_of
from reelq.engine.guard import OwnBranches
from reelq.engine.kernels import ops
from reelq.engine.model.attention import attend, attend_fp8, attend_per_control, dense
from reelq.engine.parallel.mesh import Mesh
from reelq.engine.sparse import blocks
from reelq.engine.sparse.tiles import Tiles
from reelq.spec.presets import RANDOM_MODELS
from reelq.spec.sparse import FP8_PAGE
from support.hopper import DEVICES, dtype_on, on_hopper
from support.planted import attend_masked, lost_by_row, page_shares, paged_case

TOKENS, LENGTHS = 900, (907, 940)
CONFIG = RANDOM_MODELS["random:tiny"].architecture.transformer


@pytest.fixture(params=DEVICES)
def device(request):
    with on_hopper(request.param), torch.no_grad():
        yield request.param


def heads(device, offset=0):
    """Return two branches with texts of different lengths, and random offsets in `kv`."""
    generator = torch.Generator().manual_seed(0)
    q, kv = (
        torch.randn(2, tokens, count, 128, generator=generator)
        for tokens, count in ((TOKENS, 8), (max(LENGTHS), 4))
    )
    kv += offset * torch.randn(2, 1, 4, 128, generator=generator)
    return q.to(device, dtype_on(device)), kv.to(device, dtype_on(device))


def rounded(q, kv):
    few = slice(None, q.shape[1], 61)
    return ops.round_heads(q, kv, ops.calibrate(q[:, few], kv[:, few]))


def error(ours, q, kv, lengths):
    """Return `[batch, key heads]`: the RMS error against float32, over the rows' spread."""
    exact = attend(q.float(), kv.float(), lengths)
    pair = ours - exact, exact - exact.mean(1, keepdim=True)
    wrong, spread = (x.unflatten(2, (kv.shape[2] // 2, -1)).square().sum((1, 3, 4)) for x in pair)
    return (wrong / spread).sqrt()


def test_centring_removes_the_error_that_offsets_cause(device):
    q, kv = heads(device, offset=1)
    kv[:, :, :2] = heads(device, offset=30)[1][:, :, :2]
    centres, scales = ops.calibrate(q, kv)
    uncentred = ops.round_heads(q, kv, ops.Calibration(torch.zeros_like(centres), scales))
    assert error(attend_fp8(q, kv, LENGTHS, uncentred), q, kv, LENGTHS).min() > 0.5
    assert 0.02 < error(attend_fp8(q, kv, LENGTHS, rounded(q, kv)), q, kv, LENGTHS).max() < 0.1


def test_the_text_is_not_rounded_to_the_videos_range(device):
    q, kv = heads(device)
    kv[:, TOKENS:, :2] *= 3
    kv[:, TOKENS:, 2:] *= 1000
    assert error(attend_fp8(q, kv, LENGTHS, rounded(q, kv)), q, kv, LENGTHS).max() < 0.02


def test_each_control_attends_with_the_video_alone(device):
    q, kv = heads(device)
    ours, exact = (
        attend_per_control(lambda *call: dense(0, *call), q, kv, fp8, (7, 40), (0.3, 0.7)).float()
        for fp8 in (rounded(q, kv), None)
    )
    assert 0.02 < (ours - exact).norm() / exact.norm() < 0.1


def test_a_sample_of_rows_measures_the_error_of_all(device):
    q, kv = heads(device, offset=1)
    q[0, :, 4:] *= 3
    fp8, rows = rounded(q, kv), checked_rows(TOKENS, 3)
    whole = attend_fp8(q, kv, LENGTHS, fp8)
    sample = attend_fp8(q[:, rows], kv, LENGTHS, fp8._replace(q=fp8.q[:, rows]))
    torch.testing.assert_close(sample, whole[:, rows])
    measured = errors_of(q, kv, LENGTHS, fp8, rows)
    torch.testing.assert_close(measured, error(whole, q, kv, LENGTHS), rtol=0.15, atol=0)
    assert checked_rows(TOKENS, 4) != rows and 100 <= len(range(TOKENS)[rows]) <= 128


@pytest.mark.parametrize("fault", ["a loud channel", "a value beyond the scale", None])
def test_a_layer_that_fails_its_check_gives_the_exact_bits(device, fault):
    q, kv = heads(device)
    if fault == "a loud channel":
        q[1, :, 4:, 0] *= 30
        kv[1, :, 1, 0] *= 30
    elif fault:
        kv[1, 100, 3] *= 1000
    layer, fp8 = GuardedFp8Attention(CONFIG, [3], Mesh()), rounded(q, kv)
    out = layer.guarded(dense, OwnBranches(0, [0, 1], [0, 1]), 3)(0, 0, q, kv, LENGTHS, fp8)
    tally = layer.guard.tally
    if fault:
        assert torch.equal(out, attend(q, kv, LENGTHS)) and tally == (0, 0, 0, 1)
    else:
        assert torch.equal(out, attend_fp8(q, kv, LENGTHS, fp8))
        assert (tally.approximated, tally.fallbacks) == (2 * TOKENS**2, 0)
        assert 0.02 < tally.error < 0.1


def test_a_result_that_barely_varies_passes(device):
    q, kv = heads(device, offset=3)
    q /= 100
    assert errors_of(q, kv, LENGTHS, rounded(q, kv), checked_rows(TOKENS, 0)).max() < TOLERANCE


# The wheel takes no pages if a key head has only one query head.
@pytest.mark.parametrize(
    ("text", "group", "whole_pages"), [(1, 4, False), (400, 4, True), (9, 1, False)]
)
def test_fp8_pages_give_what_a_mask_gives(device, text, group, whole_pages):
    q, kv, tiles, kept = paged_case(text, device, dtype_on(device), group, FP8_PAGE)
    if whole_pages:  # No partial page is left to keep, so the last whole one always is.
        q, kv = q[: 3 * FP8_PAGE], kv[len(q) - 3 * FP8_PAGE :]
        places = torch.arange(float(len(q)))[:, None].expand(-1, 3)
        tiles = Tiles.of([places], places[:, 0] >= 0, q.device, FP8_PAGE)
        kept = torch.cat([kept, torch.ones_like(kept[..., :1])], dim=-1)
    kv[:, :2] += 3
    fp8, out = rounded(q[None], kv[None]).sample(0), torch.empty_like(q)
    lost = blocks.attend_kept(q, kv, tiles, kept, 1, out, fp8)
    exact = attend_masked(q, kv, tiles, kept)
    assert 0.01 < (out - exact).norm() / exact.norm() < 0.1
    shares = page_shares(q, kv, tiles, blocks.checked_rows(len(tiles.blocks), 1))
    torch.testing.assert_close(lost, lost_by_row(shares, kept).mean((1, 2, 3)), rtol=0, atol=2e-3)


def dinov2_heads(device, frames):
    """Yield each layer's queries, keys and values for a pan over a photograph, as one sequence.

    The first frame's class token stands for the text.
    """
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small", dtype=torch.float32)
    outputs = {"q": [], "k": [], "v": []}
    for name, module in model.named_modules():
        if name.endswith(("query", "key", "value", "q_proj", "k_proj", "v_proj")):
            own = outputs[name.rpartition(".")[2][0]]
            module.register_forward_hook(lambda _, __, output, own=own: own.append(output))
    photograph = Image.open(Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg"))
    pixels = torch.tensor(np.array(photograph.resize((518, 620)))).movedim(-1, 0) / 255
    clip = torch.stack([pixels[:, 3 * frame : 3 * frame + 518] for frame in range(frames)])
    model.to(device)((clip.to(device) - 0.45) / 0.225)
    for layer in zip(*outputs.values(), strict=True):
        q, k, v = (torch.cat([x[:, 1:].flatten(0, 1), x[0, :1]]).view(1, -1, 6, 64) for x in layer)
        yield q[:, :-1].to(dtype_on(device)), torch.cat([k, v], dim=2).to(dtype_on(device))


@pytest.mark.slow
def test_a_trained_models_layers_pass_or_fail_by_their_true_error(device):
    """Hopper's FP8 sums lose precision with length, so it gets as many tokens as a 720p clip."""
    passed, frames = [], 32 if device == "cuda" else 1
    for number, (q, kv) in enumerate(dinov2_heads(device, frames)):
        fp8, lengths = rounded(q, kv), [kv.shape[1]]
        true = error(attend_fp8(q, kv, lengths, fp8), q, kv, lengths)
        measured = errors_of(q, kv, lengths, fp8, checked_rows(q.shape[1], 3)).max()
        print(f"{number}: mean {true.mean():.3f}, worst {true.max():.3f}, checked {measured:.3f}")
        passed.append(bool(measured <= TOLERANCE))
        assert passed[-1] == (true.max() <= TOLERANCE)
        if passed[-1]:
            assert measured.item() == pytest.approx(true.max().item(), rel=0.25)
    assert len(passed) == 12 and sum(passed) >= 9
