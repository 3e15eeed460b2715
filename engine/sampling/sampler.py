"""Samplers move latents from one noise level to the next, given their velocity, in float32."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...spec.architecture import DistilledConfig, SchedulerConfig
from ..devices import to_device
from ..state import State


def draw_noise(shape: tuple[int, ...], generator: torch.Generator, device: torch.device) -> Tensor:
    """Draw noise on the CPU, so that it is the same on every GPU and in every layout."""
    return to_device(torch.randn(shape, generator=generator), device)


def make_sampler(
    config: SchedulerConfig | DistilledConfig, sigmas: list[float], generator: torch.Generator
) -> "Sampler":
    if isinstance(config, DistilledConfig):
        return Renoising(sigmas, generator)
    return UniPC(config, sigmas)


class Renoising:
    """The sampler of distilled models: jump to the predicted clean latents, then add new noise."""

    def __init__(
        self, sigmas: list[float], generator: torch.Generator, seeds: Sequence[int] = ()
    ) -> None:
        """With `seeds`, each step draws from its own seed."""
        self._sigmas, self._generator, self._seeds = sigmas, generator, seeds

    def advance(self, step: int, x: Tensor, velocity: Tensor) -> Tensor:
        sigma, target = self._sigmas[step : step + 2]
        clean = x.add(velocity, alpha=-sigma)
        if self._seeds:
            self._generator.manual_seed(self._seeds[step])
        return clean.lerp(draw_noise(clean.shape, self._generator, clean.device), target)

    def state(self) -> State:
        """Return an empty state, since the chain owns the generator and saves it."""
        return {}

    def load(self, state: State) -> None:
        pass


class UniPC:
    """The UniPC solver (Zhao et al. 2023) for flow matching, in its data-prediction form.

    Each update is a weighted sum of the latents and recent predictions of the clean ones. The
    weights depend only on the schedule, so they are computed on the CPU and no step has to wait
    for the device.
    """

    def __init__(self, config: SchedulerConfig, sigmas: list[float]) -> None:
        self._config = config
        self._sigmas = sigmas
        self._previous: Tensor | None = None
        self._predictions: list[Tensor] = []  # The newest comes first.

    def advance(self, step: int, x: Tensor, velocity: Tensor) -> Tensor:
        """Correct the latents `x` with their `velocity`, then predict those of the next step."""
        clean = x.add(velocity, alpha=-self._sigmas[step])
        if self._previous is not None and step - 1 not in self._config.disable_corrector:
            x = self._update(self._previous, step - 1, corrector=clean)
        self._predictions = [clean, *self._predictions][: self._config.solver_order]
        self._previous = x
        return self._update(x, step) if self._sigmas[step + 1] else clean

    def state(self) -> State:
        history = [self._previous, *self._predictions] if self._predictions else []
        return {str(index): tensor for index, tensor in enumerate(history)}

    def load(self, state: State) -> None:
        if state:
            self._previous = state["0"]
            self._predictions = [state[str(index)] for index in range(1, len(state))]

    def _update(self, x: Tensor, step: int, corrector: Tensor | None = None) -> Tensor:
        """Move `x` from the noise level of `step` to the next."""
        order = min(self._config.solver_order, step + 1, len(self._sigmas) - 1 - step)
        sigma, target = self._sigmas[step : step + 2]
        h = _log_snr(target) - _log_snr(sigma)
        # The log-SNR of each earlier prediction, relative to this step's and in units of `h`.
        nodes = [(_log_snr(self._sigmas[step - k]) - _log_snr(sigma)) / h for k in range(1, order)]
        others = self._predictions[1:order]
        if corrector is not None:
            nodes, others = [*nodes, 1.0], [*others, corrector]

        b = -h if self._config.solver_type == "bh1" else math.expm1(-h)
        weights = [
            -(1 - target) * b * rho / node
            for rho, node in zip(_rhos(nodes, h, b), nodes, strict=True)
        ]
        latest = -(1 - target) * math.expm1(-h) - sum(weights)
        out = (x * (target / sigma)).add_(self._predictions[0], alpha=latest)
        for prediction, weight in zip(others, weights, strict=True):
            out.add_(prediction, alpha=weight)
        return out


Sampler = UniPC | Renoising


def _log_snr(sigma: float) -> float:
    return math.log((1 - sigma) / sigma)


def _rhos(nodes: list[float], h: float, b: float) -> list[float]:
    """Return the weights of the differences at `nodes` that match the exact step's Taylor
    series."""
    if len(nodes) < 2:
        return [0.5] * len(nodes)
    phi, moments = math.expm1(-h) / -h - 1, []
    for k in range(1, len(nodes) + 1):
        moments.append(phi * math.factorial(k) / b)
        phi = phi / -h - 1 / math.factorial(k + 1)
    rhos: list[float] = np.linalg.solve(np.vander(nodes, increasing=True).T, moments).tolist()
    return rhos
