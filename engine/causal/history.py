"""The keys and values that a causal model attends to: the text's, and those of finished frames.

Each layer has them in one buffer: the text, the sinks, a ring of the newest frames, and then the
frame in progress. Keys carry their positions already, so their order does not matter, and a pass
attends to the start of the buffer where it lies. Only a frame that has just ended is copied, over
the oldest one in the ring.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...spec.window import Window
from ..kernels.ops import Fp8Heads
from ..model.attention import attend_to_first, write_tokens
from .rounded import PARTS, RoundedHistory


class Place(NamedTuple):
    """Where a pass writes its own keys and values. A CUDA graph takes this as its input."""

    rows: Tensor
    """`[tokens]`: their places in the buffer."""
    keys: Tensor
    """`[1]` in int32: how many keys the pass sees."""
    part_keys: Tensor
    """`[PARTS]` in int32: how many of the frames' keys lie in each part of an FP8 copy."""


class History:
    """One job's stored keys and values, for this rank's heads."""

    def __init__(self, text: Tensor, window: Window, rounded: RoundedHistory | None) -> None:
        """Start with the prompt's keys and values, as the text encoder gives them."""
        layers, _, self.text_tokens, *heads = text.shape
        self.window, self.rounded = window, rounded
        self.frames = 0
        """How many frames have ended."""
        self.end = self.text_tokens
        """The place after the last stored token."""
        # The kernel reads whole tiles, so unused places must hold finite numbers too.
        self.kv = text.new_zeros(layers, 1, self.text_tokens + window.tokens, *heads)
        self.kv[:, :, : self.text_tokens] = text

    @property
    def stored(self) -> slice:
        """The places of the stored frames' tokens."""
        return slice(self.text_tokens, self.end)

    def place_for(self, tokens: int) -> Place:
        """Return where the next pass writes, which is right after the stored tokens."""
        end, device = self.end + tokens, self.kv.device
        rows = torch.arange(self.end, end, device=device)
        keys = torch.full((1,), end, dtype=torch.int32, device=device)
        frame_keys = end - self.text_tokens
        padded = torch.arange(frame_keys + PARTS - 1, frame_keys - 1, -1, device=device)
        return Place(rows, keys, (padded // PARTS).int())

    def attend(
        self, place: Place, layer: int, q: Tensor, kv: Tensor, fp8: Fp8Heads | None
    ) -> Tensor:
        """Write a pass's keys and values at `place`, and attend to them and to all before them."""
        buffer, length = self.kv[layer], self.end + q.shape[1]
        write_tokens(buffer, place.rows, kv)
        if self.rounded and fp8:
            self.rounded.write(layer, place.rows, fp8)
            if self.rounded.accepted[layer]:
                return self.rounded.attend(layer, q, fp8, place.part_keys)
        exact = attend_to_first(q, buffer, length, place.keys)
        if self.rounded and self.rounded.is_checking:
            self.rounded.check(layer, q, buffer[:, :length], exact, place.part_keys)
        return exact

    def keep(self, tokens: int) -> None:
        """Keep what the last pass wrote. A frame that this completes may evict the oldest one."""
        self.end += tokens
        window, size = self.window, self.window.frame_tokens
        if (self.end - self.text_tokens) % size:
            return
        frame, self.frames = self.frames, self.frames + 1
        if frame < window.kept:
            return
        self.end -= size
        if ring := window.kept - window.sinks:
            oldest = self.text_tokens + (window.sinks + (frame - window.sinks) % ring) * size
            self._move(self.kv, oldest)
            if self.rounded and self.rounded.kv is not None:
                self._move(self.rounded.kv, oldest)

    def _move(self, kv: Tensor, start: int) -> None:
        size = self.window.frame_tokens
        kv[:, :, start : start + size] = kv[:, :, self.end : self.end + size]
