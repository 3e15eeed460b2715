"""Attention among several cameras. Each camera is one sample of the batch.

A camera attends to its own tokens and its caption in one dense call. Each frame of its video then
attends to the other cameras' recent frames in another, and the two merge by their log-sum-exps.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ...spec.architecture import Architecture
from ...spec.recipe import Recipe
from ..kernels import ops
from .attention import attend, attend_with_log_sums, backend

Spans = tuple[tuple[int, int], ...]
"""For each frame, where the tokens that it sees of another camera start and end."""


@dataclass(frozen=True)
class Rig:
    """The cameras of one job."""

    rows: Tensor
    """`[cameras]`: each one's row in the rig embedding."""
    frames: int
    """The latent frames of each camera's chunk."""
    frame_tokens: int
    frames_seen: int
    """How many of another camera's frames a frame sees: the same one, and those just before."""

    @classmethod
    def of(cls, model: Architecture, recipe: Recipe, device: torch.device) -> Self | None:
        if not (model.rig and recipe.views):
            return None
        return cls(
            torch.tensor([model.rig.row_of(view.camera) for view in recipe.views], device=device),
            frames=model.latent_shape(*recipe.chunk_shape)[0],
            frame_tokens=model.video_tokens(recipe.width, recipe.height, 1),
            frames_seen=model.cross_view_frames(recipe.fps),
        )

    def spans(self, frames: range, held: Sequence[int]) -> Spans:
        """Return what each of these frames sees in the tokens of the `held` ones, which ascend."""
        spans = []
        for frame in frames:
            first = len([earlier for earlier in held if earlier <= frame - self.frames_seen])
            spans.append((first * self.frame_tokens, (held.index(frame) + 1) * self.frame_tokens))
        return tuple(spans)

    def attend(
        self, layer: int, control: int, q: Tensor, kv: Tensor, lengths: Sequence[int], fp8: object
    ) -> Tensor:
        """Attend over whole clips, as a `LayerAttention`. The video follows any control."""
        if len(q) == 1:
            return attend(q, kv, lengths)
        out, log_sums = attend_each(q, kv, [slice(length) for length in lengths], q.shape[1])
        video = slice(q.shape[1] - self.frames * self.frame_tokens, q.shape[1])
        spans = self.spans(range(self.frames), range(self.frames))
        add_other_cameras(out[:, video], log_sums[..., video], q[:, video], kv[:, video], spans)
        return out


def attend_each(q: Tensor, kv: Tensor, keys: Sequence[slice], steady: int) -> tuple[Tensor, Tensor]:
    """Attend from each camera to its own slice of `kv`, as `attend_with_log_sums` does."""
    out = q.new_empty(q.shape)
    log_sums = q.new_empty(len(q), q.shape[2], q.shape[1], dtype=torch.float32)
    for camera, own in enumerate(keys):
        sample = slice(camera, camera + 1)
        out[sample], log_sums[sample] = attend_with_log_sums(q[sample], kv[sample, own], steady)
    return out, log_sums


def attend_between(
    q: Tensor, kv: Tensor, keys: Sequence[slice], starts: Tensor, end: Tensor
) -> tuple[Tensor, Tensor]:
    """Return what `attend_each` does, for few queries and slices that all end at one place.

    FlashAttention-3 reads the bounds from `starts` and `end`, so one CUDA graph serves them all.
    """
    if backend(q.device, q.dtype) != "flash-attention-3":
        return attend_each(q, kv, keys, steady=0)
    return _attend_in_packed_rows(q, kv, leftpad_k=starts, seqused_k=end.repeat(len(q)))


def add_other_cameras(out: Tensor, log_sums: Tensor, q: Tensor, kv: Tensor, spans: Spans) -> None:
    """Complete the video's result in `out`, by attending to the other cameras' video in `kv`."""
    frames = zip(q.chunk(len(spans), dim=1), spans, strict=True)
    results = [_attend_to_others(queries, kv[:, start:end]) for queries, (start, end) in frames]
    across = torch.cat([attended for attended, _ in results], dim=1)
    across_log_sums = torch.cat([sums for _, sums in results], dim=2)
    log_sums, no_centres = log_sums.contiguous(), q.new_zeros(q.shape[2:])
    for camera in range(len(q)):
        ops.merge_attention(
            out[camera], log_sums[camera], no_centres, across[camera], across_log_sums[camera]
        )


def _attend_to_others(q: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
    """Attend from each camera to the tokens of all the others, in one call."""
    cameras, tokens = kv.shape[:2]
    # In the cameras' order written twice, those that follow a camera are all the others. So the
    # samples can be overlapping views of one copy.
    words = kv.flatten(1).view(torch.int64)  # Eight bytes at a time are copied much faster.
    twice = torch.cat([words[1:], words[:-1]]).view(kv.dtype).view(-1, *kv.shape[2:])
    others = twice.unfold(0, (cameras - 1) * tokens, tokens).movedim(-1, 1)
    if backend(q.device, q.dtype) == "flash-attention-3":
        return _attend_in_packed_rows(q, others)
    return attend_with_log_sums(q, others, steady=others.shape[1])


def _attend_in_packed_rows(q: Tensor, kv: Tensor, **bounds: Tensor) -> tuple[Tensor, Tensor]:
    """Call FlashAttention-3 with a key head's queries as rows, which wastes less of a last tile."""
    out, log_sums, *_ = torch.ops.fa3_fwd.fwd(
        q, *kv.chunk(2, dim=2), pack_gqa=True, num_splits=1, **bounds
    )
    return out, log_sums
