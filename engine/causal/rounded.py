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
from ..fp8_attention import TOLERANCE, checked_rows, errors_of
from ..guard import Guard, OwnBranches
from ..kernels import ops
from ..kernels.ops import Calibration, Fp8Heads
from ..model.attention import attend_fp8_and_texts, splits_for, write_tokens
from ..parallel.mesh import Mesh

_FRAMES_A_CHECK = 32
_ONLY_BRANCH = OwnBranches(group=0, own=[0], active=[0])


class RoundedHistory:
    """The FP8 copy of a history, which starts once that has `least_tokens`, or never for None."""

    def __init__(self, config: TransformerConfig, mesh: Mesh, least_tokens: int | None) -> None:
        self.guard = Guard(config, mesh, TOLERANCE)
        self.kv: Tensor | None = None
        """The bytes of the copy, in the shape of the history. The text's places stay unused."""
        self.calibrations: list[Calibration] = []
        self.accepted = [False] * config.num_hidden_layers
        self.is_checking = False
        """Whether the present pass checks each layer. It attends in BF16 itself."""
        self._least_tokens = math.inf if least_tokens is None else max(least_tokens, 1)
        self._text_tokens = self._next_check = 0
        self._errors: list[Tensor] = []

    def check_if_due(self, kv: Tensor, stored: slice, frames: int) -> None:
        """Have the next pass check each layer, if that is due and the history is long enough."""
        if frames < self._next_check or stored.stop - stored.start < self._least_tokens:
            return
        if self.kv is None:
            self.kv, self._text_tokens = torch.zeros_like(kv, dtype=torch.uint8), stored.start
        self.is_checking, self._next_check = True, frames + _FRAMES_A_CHECK

    def check(self, layer: int, q: Tensor, kv: Tensor, length: int) -> None:
        """Round a pass's keys, which end at `length` in `kv`, and measure the layer's error."""
        text, frames = kv[:, : self._text_tokens], kv[:, self._text_tokens : length]
        copy, tokens = self._frames(layer)[:, : frames.shape[1]], q.shape[1]
        if layer == len(self.calibrations):
            self.calibrations.append(ops.calibrate(q, frames))
            copy.copy_(ops.round_keys(frames, self.calibrations[layer]))
        own = ops.round_heads(q, frames[:, -tokens:], self.calibrations[layer])
        copy[:, -tokens:] = own.kv
        seen, rows = torch.cat([frames, text], dim=1), checked_rows(tokens, layer)
        self._errors.append(errors_of(q, seen, [length], own._replace(kv=copy), rows))

    def write(self, layer: int, rows: Tensor, fp8: Fp8Heads) -> None:
        assert self.kv is not None
        write_tokens(self.kv[layer], rows, fp8.kv)

    def attend(self, layer: int, q: Tensor, kv: Tensor, length: Tensor, fp8: Fp8Heads) -> Tensor:
        """Attend to the text at the start of `kv`, and to `length` keys of the copy."""
        rounded, text = fp8._replace(kv=self._frames(layer)), kv[0, : self._text_tokens]
        return attend_fp8_and_texts(q, rounded, length, [text], splits_for(q))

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
