"""Draws training clips on the device, from PyTorch's seeded generator."""

from typing import NamedTuple

import torch
from torch import Tensor

from .scenes import BACKGROUNDS, COLOURS, DIRECTIONS, FRAMES, PIXELS_AN_ACTION, SEEN, SIZE

# The default background, None, is drawn as often as all the others together.
SCENES = [(*subject, background) for subject in SEEN for background in (None, None, *BACKGROUNDS)]

_LEGS = 3


class DrawnClips(NamedTuple):
    """A batch of clips, with what each one shows."""

    pixels: Tensor
    """`[count, 3, frames, height, width]` in [-1, 1]."""
    scenes: Tensor
    """The index of each clip in `SCENES`."""
    actions: Tensor
    """`[count, 2, frames - 1]`: how far the shape moves to the right and down, in actions."""

    @property
    def frames(self) -> Tensor:
        """`[count, frames, height, width, 3]` from 0 to 255."""
        return ((self.pixels.movedim(1, -1) + 1) * 127.5).round().byte()


class Painter:
    def __init__(self, device: torch.device) -> None:
        colours, shapes, directions, backgrounds = zip(*SCENES, strict=True)
        self._device = device
        self._colour = torch.tensor([COLOURS[name] for name in colours], device=device) / 127.5 - 1
        self._round = torch.tensor([name == "ball" for name in shapes], device=device)
        self._heading = torch.tensor([DIRECTIONS[name] for name in directions], device=device)
        ends = torch.tensor([BACKGROUNDS[name] for name in backgrounds], device=device) / 127.5 - 1
        depth = torch.linspace(0, 1, SIZE, device=device)
        self._background = ends[:, 0, :, None].lerp(ends[:, 1, :, None], depth)

    def draw(self, count: int, wandering: bool = False) -> DrawnClips:
        """Draw clips whose shapes cross in their scenes' directions, or else wander at random."""
        device = self._device
        scenes = torch.randint(len(SCENES), (count,), device=device)
        radius = 15 + 5 * self._random(count, 1, 1)
        room = SIZE - 2 * radius - 8
        path = self._wander(room) if wandering else self._cross(scenes)
        path = path - path.amin(2, keepdim=True)
        slack = room - path.amax(2, keepdim=True)
        centre = (SIZE - room) / 2 + slack * self._random(count, 2, 1) + path

        offsets = (torch.arange(SIZE, device=device) + 0.5 - centre[..., None]).abs()
        x, y = offsets[:, 0, :, None, :], offsets[:, 1, :, :, None]
        is_round = self._round[scenes, None, None, None]
        distance = torch.where(is_round, torch.hypot(x, y), torch.maximum(x, y) * 1.1)
        covered = (radius[..., None] - distance + 0.5).clamp(0, 1)[:, None]
        background = self._background[scenes, :, None, :, None]
        pixels = background.lerp(self._colour[scenes, :, None, None, None], covered)
        return DrawnClips(pixels, scenes, path.diff() / PIXELS_AN_ACTION)

    def _cross(self, scenes: Tensor) -> Tensor:
        length = 60 + 16 * self._random(len(scenes), 1, 1)
        along = torch.linspace(0, 1, FRAMES, device=self._device)
        return self._heading[scenes, :, None] * length * along

    def _wander(self, room: Tensor) -> Tensor:
        """Return paths of up to three straight legs. Some keep to an axis, stand still or shake."""
        count, steps = len(room), torch.arange(FRAMES, device=self._device)
        speeds = (2.4 * self._random(count, 2, _LEGS) - 1.2).clamp(-1, 1)
        speeds = speeds * (self._random(count, 2, _LEGS) > 0.2)
        turns = 1.4 * FRAMES * self._random(count, _LEGS - 1, 1)
        actions = speeds.gather(2, (steps > turns).sum(1, keepdim=True).expand(-1, 2, -1))
        shaking = 0.3 * (self._random(count, 1, 1) < 0.25) * torch.randn_like(actions)
        path = (PIXELS_AN_ACTION * (actions + shaking).clamp(-1, 1)).cumsum(2)
        extent = path.amax(2, keepdim=True) - path.amin(2, keepdim=True)
        return path * room / torch.maximum(extent, room)

    def _random(self, *shape: int) -> Tensor:
        return torch.rand(shape, device=self._device)
