"""Draws training clips on the device, from PyTorch's seeded generator."""

import torch
from torch import Tensor

from .scenes import BACKGROUNDS, COLOURS, DIRECTIONS, FRAMES, SEEN, SIZE

# The default background, None, is drawn as often as all the others together.
SCENES = [(*each, background) for each in SEEN for background in (None, None, *BACKGROUNDS)]


class Painter:
    def __init__(self, device: torch.device) -> None:
        colours, shapes, directions, backgrounds = zip(*SCENES, strict=True)
        self._device = device
        self._colour = torch.tensor([COLOURS[each] for each in colours], device=device) / 127.5 - 1
        self._round = torch.tensor([each == "ball" for each in shapes], device=device)
        self._heading = torch.tensor([DIRECTIONS[each] for each in directions], device=device)
        ends = torch.tensor([BACKGROUNDS[each] for each in backgrounds], device=device) / 127.5 - 1
        depth = torch.linspace(0, 1, SIZE, device=device)
        self._background = ends[:, 0, :, None].lerp(ends[:, 1, :, None], depth)

    def draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Returns `[count, 3, frames, height, width]` in [-1, 1], and the indexes in `SCENES`."""
        device = self._device
        scenes = torch.randint(len(SCENES), (count,), device=device)
        radius = 15 + 5 * torch.rand(count, 1, 1, device=device)
        path = self._heading[scenes, :, None] * (60 + 16 * torch.rand(count, 1, 1, device=device))
        slack = SIZE - 2 * radius - 8 - path.abs()
        middle = SIZE / 2 + slack * (torch.rand(count, 2, 1, device=device) - 0.5)
        centre = middle + path * torch.linspace(-0.5, 0.5, FRAMES, device=device)

        offsets = (torch.arange(SIZE, device=device) + 0.5 - centre[..., None]).abs()
        x, y = offsets[:, 0, :, None, :], offsets[:, 1, :, :, None]
        is_round = self._round[scenes, None, None, None]
        distance = torch.where(is_round, torch.hypot(x, y), torch.maximum(x, y) * 1.1)
        covered = (radius[..., None] - distance + 0.5).clamp(0, 1)[:, None]
        background = self._background[scenes, :, None, :, None]
        return background.lerp(self._colour[scenes, :, None, None, None], covered), scenes
