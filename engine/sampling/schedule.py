"""The noise levels that a generation passes through."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...spec.architecture import DistilledConfig, SchedulerConfig
from ...spec.recipe import Recipe

_KARRAS_RHO = 7.0


@dataclass(frozen=True)
class Schedule:
    timesteps: list[float]
    """The timestep that the transformer is given at each step."""
    sigmas: list[float]
    """The noise level at each step, from 0 to 1, followed by a final zero."""


def make_schedule(config: SchedulerConfig | DistilledConfig, recipe: Recipe) -> Schedule:
    """Return the schedule that diffusers would follow for this scheduler and recipe."""
    steps, top = recipe.num_inference_steps, config.num_train_timesteps
    if isinstance(config, DistilledConfig):
        fixed = np.array(config.t_list, dtype=np.float32)
        fixed = config.shift * fixed / (1 + (config.shift - 1) * fixed)
        return Schedule((fixed * top).tolist(), [*fixed.tolist(), 0.0])
    native = np.linspace(1 - 1 / top, 0, steps + 1)[:-1]
    if recipe.schedule == "shifted":
        sigmas = _shift(native, recipe.flow_shift)
    elif config.use_karras_sigmas:
        sigmas = _karras(config, steps)
    elif config.use_native_flow_schedule:
        sigmas = _shift(native, config.flow_shift)
    else:
        sigmas = _shift(np.linspace(1, 1 / top, steps + 1)[:-1], config.flow_shift)
    # diffusers truncates the timesteps and rounds the sigmas to float32, so we do too.
    return Schedule((sigmas * top).astype(int).tolist(), [*sigmas.astype(np.float32).tolist(), 0.0])


def _shift(sigmas: NDArray[np.float64], shift: float) -> NDArray[np.float64]:
    shifted = shift * sigmas / (1 + (shift - 1) * sigmas)
    if shifted[0] > 1 - 1e-6:  # Pure noise has no finite log signal-to-noise ratio.
        shifted[0] -= 1e-6
    return shifted


def _karras(config: SchedulerConfig, steps: int) -> NDArray[np.float64]:
    assert config.sigma_max and config.sigma_min
    high, low = config.sigma_max ** (1 / _KARRAS_RHO), config.sigma_min ** (1 / _KARRAS_RHO)
    ratios: NDArray[np.float64] = (high + np.linspace(0, 1, steps) * (low - high)) ** _KARRAS_RHO
    return ratios / (ratios + 1)
