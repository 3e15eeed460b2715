"""SeaCache, which is `speedup: cache`: skip the blocks at steps where the picture barely changes.

A filter removes from the latents the frequencies that are still mostly noise. While the filtered
latents have changed little since the blocks last ran, the blocks are skipped, and the residual
that they would add is extrapolated from their last two runs. The settings are those that NVIDIA
publishes for Cosmos 3.
"""

from collections.abc import Callable, Hashable, Mapping

import torch
from torch import Tensor

from ..parallel.mesh import Axis
from ..state import State

THRESHOLD = 0.25
MAX_SKIPS_IN_A_ROW = 2
SPECTRUM_POWER = 3

Latents = Mapping[str, Tensor]
"""The latents of each denoised stream. The first stream decides whether a step is skipped."""


class StepCache:
    """The cache of one generation. Each rank keeps the residuals of its own tokens."""

    def __init__(self, sigmas: list[float], ranks: Axis) -> None:
        self.skips = False
        """Whether the current step is skipped."""
        self._sigmas, self._ranks = sigmas, ranks
        self._step = 0
        self._last_computed = 0
        self._change = 0.0
        self._signal: Tensor | None = None
        self._residuals: dict[Hashable, list[tuple[int, Tensor]]] = {}
        # The signal and the residuals were computed from these.
        self._signal_source: Tensor | None = None
        self._runs: list[tuple[int, Latents]] = []

    @property
    def rerun_steps(self) -> list[int]:
        """The steps that `load` would run again."""
        return [step for step, _ in self._runs]

    def decide(self, step: int, latents: Latents) -> None:
        """Set `skips` for `step`. The first and the last step always run."""
        before = self._signal
        signal = self._update_signal(step, next(iter(latents.values())))
        if before is not None and self._residuals and step < len(self._sigmas) - 2:
            change = (signal - before).abs().mean() / (before.abs().mean() + 1e-16)
            # All ranks go by rank 0's figure, since ranks that decided differently would hang.
            self._change += self._ranks.gather(change[None])[0].item()
            recent = step - self._last_computed <= MAX_SKIPS_IN_A_ROW
            self.skips = recent and self._change < THRESHOLD
        if not self.skips:
            self._change, self._last_computed = 0.0, step
            self._runs = [*self._runs[-1:], (step, latents)]

    def forget(self) -> None:
        """Drop the residuals, which makes the next step run. Call it when the branches change."""
        self._residuals, self._runs = {}, []

    def state(self) -> State:
        """Return the state without the residuals, which take gigabytes and differ between
        layouts."""
        if self._signal_source is None:
            return {}
        return {
            "step": torch.tensor(self._step),
            "change": torch.tensor(self._change, dtype=torch.float64),
            "watched": self._signal_source,
            "runs": {str(step): latents for step, latents in self._runs},
        }

    def load(self, state: State, rerun: Callable[[int, Latents], object]) -> None:
        """Go on from a `state`. `rerun` must run the transformer at a step, to get its
        residuals."""
        if state:
            self._runs = sorted((int(step), latents) for step, latents in state["runs"].items())
            for step, latents in self._runs:
                self._step = self._last_computed = step
                rerun(step, latents)
            self._update_signal(int(state["step"]), state["watched"])
            self._change = float(state["change"])

    def run(self, blocks: Callable[[Tensor], Tensor], x: Tensor, key: Hashable) -> Tensor:
        """Return `blocks(x)`, or at a skipped step an estimate from earlier calls with `key`."""
        history = self._residuals.setdefault(key, [])
        if self.skips:
            earlier_step, earlier = history[0]
            latest_step, latest = history[-1]
            reach = (self._step - latest_step) / max(1, latest_step - earlier_step)
            return x + (latest + (latest - earlier) * reach)
        del history[:-1]
        out = blocks(x)
        history.append((self._step, out - x))
        return out

    def _update_signal(self, step: int, latents: Tensor) -> Tensor:
        self._step, self._signal_source, self.skips = step, latents, False
        self._signal = _filter(latents, self._sigmas[step])
        return self._signal


def _filter(latents: Tensor, sigma: float) -> Tensor:
    """Apply a Wiener filter with a mean gain of one, over every axis but the channels."""
    noise, axes = min(max(sigma, 1e-6), 1 - 1e-6), tuple(range(1, latents.dim()))
    gain = latents.new_ones(())
    for size in latents.shape[1:]:
        power = 1 / (torch.fft.fftfreq(size, device=latents.device).abs() ** SPECTRUM_POWER + 1e-16)
        gain = gain[..., None] * (
            (1 - noise) * power / ((1 - noise) ** 2 * power + noise**2 + 1e-16)
        )
    spectrum = torch.fft.fftn(latents, dim=axes) * (gain / gain.mean())
    filtered: Tensor = torch.fft.ifftn(spectrum, dim=axes).real
    return filtered
