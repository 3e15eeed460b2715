"""Runs the generation tower on a few frames that attend to a history, to denoise or store them."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..devices import to_device
from ..graphs import GraphRecorder, TensorFunction
from ..kernels.ops import Fp8Heads
from ..model import linear
from ..model.attention import backend
from ..model.cameras import Rig, Spans, add_other_cameras
from ..model.modalities import ActionDomain, Modality
from ..model.transformer import Conditioning, GenerationTower
from .history import History, Place


class Frames(NamedTuple):
    """Latent frames as the tower gets them. The tokens of any actions follow those of the video."""

    latents: Tensor
    """`[channels, frames, rows, columns]`, with the frames of each camera in turn."""
    rotation: Tensor
    """`[cameras, tokens, head_dim]`."""
    actions: Tensor
    """`[values, actions]`, which is empty for a model without actions."""
    domains: Tensor
    """`[actions]`: the domain of each."""

    @property
    def tokens(self) -> int:
        """The tokens of one camera."""
        return self.rotation.shape[1]


class Passes:
    """One job's passes. Those of one shape are replays of one CUDA graph, where that can be."""

    def __init__(
        self,
        tower: GenerationTower,
        history: History,
        recorder: GraphRecorder | None,
        rig: Rig | None,
    ) -> None:
        self.history, self._tower, self._rig = history, tower, rig
        # Other kernels take the number of keys from the host, so a graph would freeze it.
        has_flash = backend(history.kv.device, history.kv.dtype) == "flash-attention-3"
        self._recorder = recorder if has_flash else None
        self._graphs: dict[Hashable, TensorFunction] = {}
        self._kinds_run: set[tuple[linear.Strategy, bool]] = set()

    def velocity(self, frames: Frames, timestep: float, strategy: linear.Strategy) -> Tensor:
        """Return the velocity of noisy frames, which is valid until the next pass."""
        return self._pass(frames, timestep, strategy, is_idle=False, sees_others=True)

    def store(
        self,
        frames: Frames,
        strategy: linear.Strategy,
        *,
        is_idle: bool = False,
        sees_others: bool = False,
    ) -> None:
        """Add clean frames to the history.

        With `is_idle`, their actions get no values. With `sees_others`, they are video that attends
        to any other cameras.
        """
        history = self.history
        if history.rounded:
            history.rounded.check_if_due(history.kv, history.stored, history.frames)
        self._pass(frames, None, strategy, is_idle, sees_others)
        history.keep(frames.tokens)

    def _pass(
        self,
        frames: Frames,
        timestep: float | None,
        strategy: linear.Strategy,
        is_idle: bool,
        sees_others: bool,
    ) -> Tensor:
        history, rounded = self.history, self.history.rounded
        # A storing pass has no time embedding at all, which is not the same as that of timestep 0.
        noisy = frames.rotation.new_zeros(1, frames.tokens, 1, dtype=torch.bool)
        if timestep is not None:
            noisy[:, : frames.tokens - len(frames.domains)].fill_(True)
        place, time = (
            history.place_for(frames.tokens),
            frames.rotation.new_full((1,), timestep or 0),
        )
        recent, spans = self._recent_video(frames) if sees_others else ([], ())
        inputs, run = (
            [time, noisy, *place, *frames, *recent],
            partial(self._run, strategy, is_idle, spans),
        )
        repeats = not (is_idle or (rounded and rounded.is_checking))
        in_fp8 = tuple(rounded.accepted) if rounded and rounded.calibrations else None
        kind = frames.tokens, strategy, in_fp8, spans
        if self._recorder and repeats:
            if (strategy, bool(spans)) not in self._kinds_run:
                run(inputs)  # This initialises the libraries, and rounds any weights that are kept.
                self._kinds_run.add((strategy, bool(spans)))
            if kind not in self._graphs:
                self._graphs[kind] = self._recorder.record(run, inputs)
            (velocity,) = self._graphs[kind](inputs)
        else:
            (velocity,) = run(inputs)
        if rounded:
            rounded.end_pass(frames.tokens * (history.end - history.text_tokens + frames.tokens))
        return velocity

    def _recent_video(self, frames: Frames) -> tuple[list[Tensor], Spans]:
        """Return the places of the video that other cameras see now, and what each frame sees."""
        rig, history = self._rig, self.history
        if rig is None or len(rig.rows) == 1:
            return [], ()
        size = rig.frame_tokens
        present = range(history.frames, history.frames + frames.tokens // size)
        places = history.video_places(present, size)
        recent = sorted(frame for frame in places if frame > present.start - rig.frames_seen)
        rows = torch.tensor([places[frame] for frame in recent])[:, None] + torch.arange(size)
        return [to_device(rows.flatten(), history.kv.device)], rig.spans(present, recent)

    def _run(
        self, strategy: linear.Strategy, is_idle: bool, spans: Spans, inputs: Sequence[Tensor]
    ) -> list[Tensor]:
        """Compute the velocity from tensors alone, so that a CUDA graph can replay it."""
        timestep, noisy, rows, keys, part_keys, *rest = inputs
        recent = rest.pop() if spans else None
        place, frames = Place(rows, keys, part_keys), Frames(*rest)
        tower, history, actions = self._tower, self.history, len(frames.domains)

        def attention(
            layer: int, _: int, q: Tensor, kv: Tensor, __: Sequence[int], fp8: Fp8Heads | None
        ) -> Tensor:
            if is_idle:
                kv[:, -actions:, kv.shape[2] // 2 :].zero_()
            if len(q) == 1:
                return history.attend(place, layer, q, kv, fp8)
            out, log_sums = history.attend_by_camera(place, layer, q, kv)
            if recent is not None:
                add_other_cameras(out, log_sums, q, history.read(layer, recent), spans)
            return out

        streams: list[tuple[Modality, int]] = [("video", frames.tokens - actions)]
        latents = [frames.latents[None]]
        if actions:
            streams.append((ActionDomain(frames.domains), actions))
            latents.append(frames.actions[None])
        no_text = history.kv[:, :, :0]  # The history has it.
        conditioning = Conditioning(
            tuple(streams), noisy, frames.rotation, no_text, (0,), attention=attention
        )
        if self._rig:
            conditioning = replace(conditioning, rig_rows=self._rig.rows)
        if (rounded := history.rounded) and rounded.calibrations and not rounded.is_checking:
            conditioning = replace(conditioning, fp8_heads=True, calibrations=rounded.calibrations)
        with linear.using(strategy):
            x = tower(tower.embed(latents, timestep, conditioning), conditioning)
            video_alone = replace(conditioning, streams=conditioning.streams[:1])
            (velocity,) = tower.unembed(x, latents[:1], video_alone)
        return [velocity[0].float()]
