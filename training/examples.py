"""Encoded clips with their prompts, controls and actions, from which batches are drawn."""

import random
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from reelq.media.controls import derive

from . import checkpoint
from .painter import SCENES, DrawnClips, Painter
from .scenes import SIZE
from .vae import encode

# How many samples of a batch have a prompt of each word count. Guidance needs the empty ones.
_MIX = {0: 16, 1: 6, 2: 10, 3: 48, 4: 48}
_CLIPS_AT_ONCE = 200
# A job with actions pads its input to a larger canvas, which changes the latents near that edge.
# A wider margin than this hardly changes them more.
_MARGIN = 64
# A user's control may have thicker lines than OpenCV's, or the noise of a compressed video.
_THICK_SHARE, _MOST_EDGE_NOISE = 0.2, 0.06


class Examples:
    """Encoded clips and their prompts, grouped by length so that all batches have one shape."""

    def __init__(self, tensors: dict[str, Tensor], scale: float) -> None:
        prompts, device = defaultdict(list), tensors["scene"].device
        for clip, scene in enumerate(tensors["scene"].tolist()):
            for words in _wordings(*SCENES[scene]):
                ids = checkpoint.token_ids(words)
                padding = [0] * (max(_MIX) - len(words))
                prompts[len(words)].append([clip, *ids, *padding])
        self._tensors = tensors
        self._prompts = {n: torch.tensor(rows, device=device) for n, rows in prompts.items()}
        self._mix = {n: max(1, int(size * scale)) for n, size in _MIX.items() if n in prompts}
        marks = len(checkpoint.token_ids([]))
        self.text_lengths = tuple(n + marks for n, size in self._mix.items() for _ in range(size))

    def batch(self) -> tuple[dict[str, Tensor], Tensor]:
        """Draw tensors and token ids. Padding comes last, where causal attention ignores it."""
        picks = []
        for words, size in self._mix.items():
            rows = self._prompts[words]
            picks.append(rows[torch.randint(len(rows), (size,), device=rows.device)])
        chosen = torch.cat(picks)
        return {name: tensor[chosen[:, 0]] for name, tensor in self._tensors.items()}, chosen[:, 1:]


@torch.no_grad()
def encode_clips(vae: Any, count: int, wandering: bool) -> dict[str, Tensor]:
    """Draw clips, and return their `scene`, `actions`, and `video` latents, plain and `padded`.

    A wandering clip also has the latents of its `edge` control.
    """
    painter, parts = Painter(vae.device), []
    stats = torch.tensor([vae.config.latents_mean, vae.config.latents_std], device=vae.device)
    mean, std = stats[..., None, None, None]
    side = SIZE // vae.config.scale_factor_spatial
    for start in range(0, count, _CLIPS_AT_ONCE):
        clips = painter.draw(min(_CLIPS_AT_ONCE, count - start), wandering)
        padded = F.pad(clips.pixels, (0, _MARGIN, 0, _MARGIN, 0, 0), "replicate")
        pictures = {"edge": _edges(clips)} if wandering else {}
        part = {"scene": clips.scenes, "actions": clips.actions}
        for name, pixels in (pictures | {"video": clips.pixels, "padded": padded}).items():
            part[name] = (encode(vae, pixels.to(vae.dtype))[..., :side, :side] - mean) / std
        parts.append(part)
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _edges(clips: DrawnClips) -> Tensor:
    """Derive the clips' edge controls, and make some of them thicker or noisy.

    A clip's frames go to OpenCV side by side. Its background has no edge where they meet.
    """
    strips = clips.frames.transpose(1, 2).flatten(2, 3).contiguous().cpu().numpy()
    with ThreadPoolExecutor() as threads:
        edges = [edge[..., 0] for edge in threads.map(partial(derive, "edge", "medium"), strips)]
    frames = torch.from_numpy(np.stack(edges)).to(clips.pixels.device).unflatten(2, (-1, SIZE))
    lines: Tensor = frames.transpose(1, 2) / 127.5 - 1
    chance, level = torch.rand(2, len(lines), 1, 1, 1, device=lines.device)
    lines = torch.where(chance < _THICK_SHARE, F.max_pool2d(lines, 3, 1, 1), lines)
    lines = lines + _MOST_EDGE_NOISE * (2 * level - 1).relu() * torch.randn_like(lines)
    return lines.clamp(-1, 1)[:, None].expand_as(clips.pixels).contiguous()


def _wordings(colour: str, shape: str, direction: str, background: str | None) -> list[list[str]]:
    """Return five prompts: an empty one, the usual one twice, a shuffled and a partial one."""
    subject = [colour, shape, direction]
    place = [background] if background else []
    whole = subject + place
    some = random.sample(subject, random.randint(0 if place else 1, 2)) + place
    return [[], whole, whole, random.sample(whole, len(whole)), some]
