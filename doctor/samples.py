"""One denoising step and one decode, from reelq's own ranks, and how to judge them."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..spec.card import ModelCard
from ..spec.plan import GroupPlan
from ..spec.recipe import Recipe
from ..spec.request import JobRequest
from ..spec.resolve import resolve
from ..worker.ranks.group import RankGroup

# The clip has about as many tokens as the prompt, so that both towers weigh on the result. Guidance
# is on so that both branches run, but weak, since it multiplies rounding errors.
SAMPLE_REQUEST = JobRequest(
    prompt=(
        "A yellow robot arm in a bright warehouse lifts a cardboard box from a moving conveyor "
        "belt, turns, and sets it on a wooden pallet, while a forklift passes behind it."
    ),
    negative_prompt="A blurry picture.",
    size="128x128",
    num_frames=9,
    num_inference_steps=1,
    guidance_scale=1.25,
    guidance_interval=(0, 1000),
    schedule="shifted",
    seed=1,
    use_system_prompt=False,
)


class Errors(NamedTuple):
    step: float
    """The relative error of the step's velocity."""
    decode: float
    """The root mean square error of the pixels, in levels out of 255."""


@dataclass(frozen=True)
class StepSample:
    """The results of one denoising step and one decode."""

    noise: NDArray[Any]
    stepped: NDArray[Any]
    """The latents after one step from `noise`."""
    frames: NDArray[Any]
    """The decoded noise. It does not depend on the step, so that each has its own verdict."""

    def errors(self, truth: "StepSample") -> Errors:
        true_change = np.linalg.norm(truth.stepped - truth.noise)
        step = np.linalg.norm(self.stepped - truth.stepped) / true_change
        decode = np.sqrt(np.mean(np.square(self.frames.astype(np.float32) - truth.frames)))
        return Errors(float(step), float(decode))


def limits(rounding: Errors) -> Errors:
    """Return the largest errors that pass, given those that rounding causes in diffusers.

    No fixed limit would do for bfloat16, where rounding depends on the weights. The constants allow
    for float32, where diffusers is the truth and so has no error.
    """
    return Errors(2 * rounding.step + 1e-3, 2 * rounding.decode + 0.2)


def recipe_for(card: ModelCard) -> Recipe:
    return resolve(SAMPLE_REQUEST, card).model_copy(update={"guardrails": False})


def sample_replica(plan: GroupPlan) -> StepSample:
    """Start a replica just as a worker does, take its sample, and stop it again."""
    with closing(RankGroup(plan)) as group:
        group.start()
        for key in ("step", "decode"):
            group.begin(key, recipe_for(plan.card), {})
        noise = group.latents("step")
        group.step("step")
        frames = np.concatenate(list(group.decode("decode", "video")))
        return StepSample(noise, group.latents("step"), frames)
