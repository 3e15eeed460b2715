"""Takes the doctor's step and decode with diffusers, which reads the checkpoint by itself."""

from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from ..bench.reference import DiffusersReference
from ..engine.checkpoint.cameras import SIM_BLOCK
from ..engine.checkpoint.causal import CAUSAL_BLOCK
from ..engine.checkpoint.settings import POSITIONS
from ..engine.devices import take_device
from ..spec.plan import GroupPlan
from .samples import StepSample, recipe_for

# The weights stay on the GPU if they leave this share of it free.
_SPARE_SHARE = 0.3


class DiffusersSampler:
    """Makes the samples with which a replica's are compared."""

    def __init__(self, plan: GroupPlan, folder: Path) -> None:
        device, dtype = take_device(plan), getattr(torch, plan.dtype)
        self._recipe = recipe_for(plan.card)
        self._diffusers = DiffusersReference.from_files(plan.card, folder, dtype, device)
        transformer = self._diffusers.pipeline.transformer
        # diffusers ignores the positions that these blocks set.
        if CAUSAL_BLOCK in transformer.config or SIM_BLOCK in transformer.config:
            positions = plan.card.architecture.transformer.model_dump(include=set(POSITIONS))
            transformer.register_to_config(**positions)
        size = sum(parameter.nbytes for parameter in transformer.parameters())
        if plan.capacity and size < (1 - _SPARE_SHARE) * plan.capacity.memory:
            nn.Module.to(transformer, device)

    @torch.no_grad()
    def sample(self, noise: NDArray[Any], dtype: str) -> StepSample:
        """Take the step and decode `noise`, in `dtype`. diffusers draws the step's noise itself."""
        with self._diffusers.computing_in(getattr(torch, dtype)):
            stepped = self._diffusers.generate(
                self._recipe,
                negative_prompt=self._recipe.negative_prompt,
                use_system_prompt=False,
                add_resolution_template=False,
                add_duration_template=False,
            )
            frames = self._diffusers.decode_to_pixels(torch.from_numpy(noise))
        return StepSample(noise, stepped.float().cpu().numpy().reshape(noise.shape), frames.numpy())
