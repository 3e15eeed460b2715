"""SeaCache, the approximation `cache`: skip the blocks at steps where the picture barely changes.

A filter keeps what is signal at the present noise level. While the filtered latents have moved
little since the blocks last ran, what the blocks would add is extrapolated from earlier steps.
The settings are those that NVIDIA publishes for Cosmos 3.
"""

import torch
from torch import Tensor

from ..parallel.mesh import Axis

THRESHOLD = 0.25
MAX_SKIPS_IN_A_ROW = 2
SPECTRUM_POWER = 3


class StepCache:
    """One generation's. Each rank remembers its own rows."""

    def __init__(self) -> None:
        self.skips = False
        """Whether the present step is skipped."""
        self._step = 0
        self._moved = 0.0
        self._signal: Tensor | None = None
        self._residuals: list[tuple[int, Tensor]] = []

    def decide(self, step: int, sigmas: list[float], video: Tensor, ranks: Axis) -> None:
        """Set `skips`, the same on every rank. The first and the last step always run."""
        before, signal = self._signal, _signal(video, sigmas[step])
        self._step, self._signal, self.skips = step, signal, False
        if before is not None and self._residuals and step < len(sigmas) - 2:
            change = (signal - before).abs().mean() / (before.abs().mean() + 1e-16)
            self._moved += ranks.gather(change[None])[0].item()
            recent = step - self._residuals[-1][0] <= MAX_SKIPS_IN_A_ROW
            self.skips = recent and self._moved < THRESHOLD
        if not self.skips:
            self._moved = 0.0

    def forget(self) -> None:
        """Make the next step run, as when a guidance branch joins or leaves."""
        self._residuals.clear()

    def note_input(self, rows: Tensor) -> None:
        self._residuals = [*self._residuals[-1:], (self._step, -rows)]

    def note_output(self, rows: Tensor) -> None:
        self._residuals[-1][1].add_(rows)

    def extrapolate(self) -> Tensor:
        (then, earlier), (last, latest) = self._residuals[0], self._residuals[-1]
        return latest + (latest - earlier) * ((self._step - last) / max(1, last - then))


def _signal(video: Tensor, sigma: float) -> Tensor:
    """A Wiener filter over the frames, rows and columns of `video`, with a mean gain of one."""
    noise = min(max(sigma, 1e-6), 1 - 1e-6)
    gain = video.new_ones(())
    for size in video.shape[1:]:
        power = 1 / (torch.fft.fftfreq(size, device=video.device).abs() ** SPECTRUM_POWER + 1e-16)
        gain = gain[..., None] * (
            (1 - noise) * power / ((1 - noise) ** 2 * power + noise**2 + 1e-16)
        )
    spectrum = torch.fft.fftn(video, dim=(1, 2, 3)) * (gain / gain.mean())
    filtered: Tensor = torch.fft.ifftn(spectrum, dim=(1, 2, 3)).real
    return filtered
