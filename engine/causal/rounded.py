"""`speedup: fp8_attention` for a causal model: a copy of the history in FP8, and its checks.

A key is rounded once, when it is written, so each layer keeps the centres and scales that it found
when the history became long enough. Every few frames, a storing pass checks each layer against
BF16, and that verdict holds until the next check. Resuming repeats the storing passes, and so comes
to the same verdicts.
"""

import math

import torch
from torch import Tensor

from ...spec.architecture import TransformerConfig
from ...spec.tally import Tally
from ..fp8_attention import TOLERANCE, errors_between
from ..guard import Guard, OwnBranches
from ..kernels import ops
from ..kernels.ops import Calibration, Fp8Heads
from ..model.attention import write_tokens
from ..parallel.mesh import Mesh

PARTS = 5
"""Every fifth key forms a part, which is attended to on its own. A frame of 480p then fills an
H100's processors four times over, and FP8's sums, which lose bits as they grow, stay shorter."""
_FRAMES_A_CHECK = 32
_ONLY_BRANCH = OwnBranches(group=0, own=[0], active=[0])


class RoundedHistory:
    """The FP8 copy of a history, which starts once that has `least_tokens`, or never for None."""

    def __init__(self, config: TransformerConfig, mesh: Mesh, least_tokens: int | None) -> None:
        self.guard = Guard(config, mesh, TOLERANCE)
        self.kv: Tensor | None = None
        """The bytes of the copy, in the order of the history. The text's places stay unused."""
        self.calibrations: list[Calibration] = []
        self.accepted = [False] * config.num_hidden_layers
        self.is_checking = False
        """Whether the present pass checks each layer. It attends in BF16 itself."""
        self._least_tokens = math.inf if least_tokens is None else max(least_tokens, PARTS)
        self._text_tokens = self._next_check = 0
        self._errors: list[Tensor] = []
        self._texts: list[tuple[Tensor, Tensor]] = []
        """Each layer's centred keys of the text, and its values."""

    def check_if_due(self, kv: Tensor, stored: slice, frames: int) -> None:
        """Have the next pass check each layer, if that is due and the history is long enough."""
        if frames < self._next_check or stored.stop - stored.start < self._least_tokens:
            return
        if self.kv is None:
            layers, _, tokens, *heads = kv.shape
            self.kv = kv.new_zeros(layers, 1, tokens + PARTS, *heads, dtype=torch.uint8)
            self._text_tokens = stored.start
        self.is_checking, self._next_check = True, frames + _FRAMES_A_CHECK

    def check(self, layer: int, q: Tensor, seen: Tensor, exact: Tensor, part_keys: Tensor) -> None:
        """Round a pass's keys, which are the last of `seen`, and measure the layer's error."""
        text, frames = seen[:, : self._text_tokens], seen[:, self._text_tokens :]
        copy, tokens = self._frames(layer)[:, : frames.shape[1]], q.shape[1]
        if layer == len(self.calibrations):
            calibration = ops.calibrate(q, frames)
            self.calibrations.append(calibration)
            copy.copy_(ops.round_keys(frames, calibration))
            # Scores can be compared only if the same centre has been taken from every key.
            (k, v), centres = text.chunk(2, dim=2), calibration.centres.chunk(2, dim=1)
            self._texts.append((k - centres[0], v))
        own = ops.round_heads(q, frames[:, -tokens:], self.calibrations[layer])
        copy[:, -tokens:] = own.kv
        rounded = self.attend(layer, q, own, part_keys)
        self._errors.append(errors_between(rounded, exact, key_heads=seen.shape[2] // 2))

    def write(self, layer: int, rows: Tensor, fp8: Fp8Heads) -> None:
        assert self.kv is not None
        write_tokens(self.kv[layer], rows, fp8.kv)

    def attend(self, layer: int, q: Tensor, fp8: Fp8Heads, part_keys: Tensor) -> Tensor:
        """Attend to the text in BF16, and to the first `part_keys` of each part of the copy."""
        copy = self._frames(layer)[0]
        parts = copy[: len(copy) // PARTS * PARTS].unflatten(0, (-1, PARTS)).transpose(0, 1)
        # The queries of a key head become rows of one head, which wastes less of the last tile.
        by_key_head = fp8.q[0].view(torch.int64).unflatten(1, (copy.shape[1] // 2, -1))
        rows = by_key_head.transpose(1, 2).expand(PARTS, -1, -1, -1, -1).contiguous().flatten(1, 2)
        q_scales, k_scales, v_scales = fp8.scales.expand(PARTS, -1, -1).unbind(1)
        of_parts, log_sums, *_ = torch.ops.fa3_fwd.fwd(
            rows.view(fp8.q.dtype),
            *parts.chunk(2, dim=2),
            q_descale=q_scales,
            k_descale=k_scales,
            v_descale=v_scales,
            seqused_k=part_keys,
            pack_gqa=False,
            num_splits=1,
        )
        of_text, text_log_sums, *_ = torch.ops.fa3_fwd.fwd(q, *self._texts[layer], num_splits=1)
        _, v_centres = fp8.centres[0].chunk(2)
        return ops.merge_parts(of_parts, log_sums, v_centres, of_text[0], text_log_sums[0])[None]

    def end_pass(self, scores: int) -> None:
        """Count a pass in which each layer had this many scores, besides the text's.

        A check comes to its verdicts only now, since reading an error waits for the device.
        """
        in_fp8 = 0 if self.is_checking else self.accepted.count(True)
        for layer, errors in enumerate(self._errors):
            self.accepted[layer] = self.guard.accepts(errors.unbind(), _ONLY_BRANCH, scores=0)
        self._errors.clear()
        tally = Tally(work=scores * len(self.accepted), approximated=scores * in_fp8)
        self.guard.tally, self.is_checking = self.guard.tally.plus(tally), False

    def _frames(self, layer: int) -> Tensor:
        assert self.kv is not None
        return self.kv[layer, :, self._text_tokens :].view(torch.float8_e4m3fn)
