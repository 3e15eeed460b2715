"""Guidance: the transformer predicts once for each branch, and the predictions are combined."""

from dataclasses import dataclass

from torch import Tensor

from .text.cache import TokenIds


@dataclass(frozen=True, eq=False)
class Branch:
    """One prediction of the transformer. A generation's first sees the prompt and every stream."""

    prompts: tuple[TokenIds, ...]
    """Its prompt, or one for each camera."""
    streams: tuple[str, ...]
    """The names of the streams that it sees, in token order. It must see all that are denoised."""
    weights: tuple[float, ...]
    """Its weight in the guided velocity at each step. At any step the branches' weights sum to 1.

    A branch is not run at a step where its weight is 0.
    """


Predictions = dict[Branch, dict[str, Tensor]]
"""Each branch's velocity for each denoised stream, in float32 and in the branches' own order."""


def guide(predicted: Predictions, step: int) -> dict[str, Tensor]:
    """Return the weighted sum of the branches' velocities, for each stream.

    The sum is taken relative to the last branch. For two branches that is the usual `negative +
    scale * (positive - negative)`, which rounds as it does in diffusers.
    """
    *others, last = predicted
    base = predicted[last]
    guided = dict(base)
    for branch in others:
        for name, velocity in predicted[branch].items():
            guided[name] = guided[name] + branch.weights[step] * (velocity - base[name])
    return guided
