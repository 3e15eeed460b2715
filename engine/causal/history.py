"""The keys and values that a causal model attends to: the text's, and those of finished frames.

Each layer has them in one buffer: the text, the sinks, a ring of the newest frames, and then the
frame in progress. Keys carry their positions already, so their order does not matter, and a pass
attends to the start of the buffer where it lies. Only a frame that has just ended is copied, over
the oldest one in the ring. Frames that are stored together are evicted together.

Several cameras have a buffer each, as the samples of a batch. Their texts end at the same place, so
their frames lie at the same places too.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...spec.window import Window
from ..devices import to_device
from ..kernels.ops import Fp8Heads
from ..model.attention import attend_to_first, write_tokens
from ..model.cameras import attend_between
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

    def __init__(
        self,
        text: Tensor,
        lengths: Sequence[int],
        twice: int,
        window: Window,
        rounded: RoundedHistory | None,
    ) -> None:
        """Start with each camera's prompt, as the text encoder gives those of these `lengths`.

        The first `twice` tokens of each are stored a second time.
        """
        layers, cameras, self.prompt_tokens, *heads = text.shape
        twice = min(twice, *lengths)
        self.text_tokens = self.prompt_tokens + twice
        self.window, self.rounded = window, rounded
        self.frames = 0
        """How many frames have ended."""
        self.end = self.text_tokens
        """The place after the last stored token."""
        # The kernel reads whole tiles, so unused places must hold finite numbers too.
        self.kv = text.new_zeros(layers, cameras, self.text_tokens + window.tokens, *heads)
        self._starts = [self.prompt_tokens - length for length in lengths]
        self._starts_on_device = to_device(
            torch.tensor(self._starts, dtype=torch.int32), text.device
        )
        for camera, (start, length) in enumerate(zip(self._starts, lengths, strict=True)):
            self.kv[:, camera, start : self.prompt_tokens] = text[:, camera, :length]
        self.kv[:, :, self.prompt_tokens : self.text_tokens] = text[:, :, :twice]
        self._held: dict[int, range] = {}
        """The frames that were stored together, by the place after their last token."""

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

    def attend_by_camera(
        self, place: Place, layer: int, q: Tensor, kv: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Do as `attend` does for each of several cameras, and return the log-sum-exps too."""
        buffer, length = self.kv[layer], self.end + q.shape[1]
        write_tokens(buffer, place.rows, kv)
        keys = [slice(start, length) for start in self._starts]
        return attend_between(q, buffer, keys, self._starts_on_device, place.keys)

    def video_places(self, present: range, tokens: int) -> dict[int, int]:
        """Return where the video of each frame starts, if a frame's video has that many tokens.

        That is for the stored frames, and for the `present` ones that the next pass writes.
        """
        held = self._held | {self.end + len(present) * tokens: present}
        # The video is the last that was stored of its frames.
        return {
            frame: end - (frames.stop - frame) * tokens
            for end, frames in held.items()
            for frame in frames
        }

    def read(self, layer: int, places: Tensor) -> Tensor:
        """Copy each camera's tokens at these places, eight bytes at a time for speed."""
        return self.kv[layer].view(torch.int64).index_select(1, places).view(self.kv.dtype)

    def keep(self, tokens: int) -> None:
        """Keep what the last pass wrote."""
        self.end += tokens

    def end_frames(self, count: int) -> None:
        """End the frames in progress, which may evict the oldest ones."""
        window, size = self.window, count * self.window.frame_tokens
        ended, self.frames = range(self.frames, self.frames + count), self.frames + count
        if ended.start < window.kept:
            self._held[self.end] = ended
            return
        self.end -= size
        if ring := window.kept - window.sinks:
            slot = window.sinks + (ended.start - window.sinks) % ring
            oldest = self.text_tokens + slot * window.frame_tokens
            self._held[oldest + size] = ended
            self._move(self.kv, oldest, size)
            if self.rounded and self.rounded.kv is not None:
                self._move(self.rounded.kv, oldest, size)

    def _move(self, kv: Tensor, start: int, size: int) -> None:
        kv[:, :, start : start + size] = kv[:, :, self.end : self.end + size]
