"""Guidance: the transformer predicts once for each branch, and the predictions are combined."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from .text.cache import TokenIds


@dataclass(frozen=True, eq=False)
class Branch:
    prompt: TokenIds
    streams: tuple[str, ...]
    """The names of the streams that it sees, in token order. It must see all that are denoised."""
    weights: tuple[float, ...]
    """Its weight in the guided velocity at each step. At any step the branches' weights sum to 1.

    A branch is not run at a step where its weight is 0.
    """


def guide(velocities: Mapping[Branch, Tensor], step: int) -> Tensor:
    """The weighted sum of the branches' velocities.

    The sum is taken relative to the last branch. For two branches that is the usual
    `negative + scale * (positive - negative)`, which rounds as it does in diffusers.
    """
    *others, (_, base) = velocities.items()
    guided = base
    for branch, velocity in others:
        guided = guided + branch.weights[step] * (velocity - base)
    return guided
