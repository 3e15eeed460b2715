"""Estimates a generation's other branches from its first, by how they differed at the last refresh.

A refresh is a step that runs every branch. The estimate has two uses:

- `speedup: guidance_cache` runs only the first branch at some later steps. Each refresh measures
  the drift, which is how wrong the guided velocity would have been with the old differences. The
  faster they drift, the sooner the next refresh comes.
- At a step that the step cache skips under FP8, only the first branch is extrapolated. Guidance
  multiplies the rounding noise in the differences, and extrapolating that too causes flicker.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..spec.tally import Tally
from .guidance import Branch, Predictions, guide
from .parallel.mesh import Axis
from .state import State, tally_from_tensor, tally_to_tensor
from .streams import Stream

FULL_SHARE_OF_STEPS = 0.25
"""The share of first steps that always run every branch, since they lay out the scene."""
MOST_REUSES_IN_A_ROW = 3
TOLERANCE = 0.2
"""The drift to aim for, as a share of the guided velocity."""


class GuidanceEstimator:
    """The cached differences between one generation's branches. Every rank has the same ones."""

    def __init__(
        self,
        branches: Sequence[Branch],
        ranks: Axis,
        *,
        saves_passes: bool,
        steadies_skips: bool,
        forced: bool,
    ) -> None:
        """Set the estimator up for either or both of its uses.

        If `forced`, it keeps to its sparsest schedule whatever the drift.
        """
        self.reused: list[int] = []
        """The computed steps that ran only the first branch."""
        self.tally = Tally()
        self._branches, self._ranks, self._forced = branches, ranks, forced
        self._saves_passes = saves_passes
        self._in_use = saves_passes or steadies_skips
        self._steps = len(branches[0].weights)
        self._differences: Predictions = {}
        self._refreshed_at = 0
        self._good_until = 0

    @property
    def can_estimate(self) -> bool:
        return bool(self._differences)

    def decide(self, step: int) -> None:
        """Decide whether a computed step runs only the first branch, and count its passes."""
        active = [branch for branch in self._branches if branch.weights[step]]
        self.tally = self.tally.plus(Tally(work=len(active)))
        if not (self._saves_passes and self.can_estimate):
            return
        in_time = FULL_SHARE_OF_STEPS * self._steps <= step <= self._good_until
        if in_time and self._reuses_in_a_row < MOST_REUSES_IN_A_ROW:
            self.reused.append(step)
            self.tally = self.tally.plus(Tally(approximated=len(active) - 1))

    def estimate(self, predicted: Predictions) -> Predictions:
        """Return the first branch's prediction, followed by an estimate of each other branch's."""
        first = predicted[self._branches[0]]
        others = {
            branch: {name: first[name] + difference for name, difference in differences.items()}
            for branch, differences in self._differences.items()
        }
        return {self._branches[0]: first, **others}

    def refresh(self, step: int, predicted: Predictions, streams: Mapping[str, Stream]) -> None:
        """Take the differences from a step that ran every branch, and plan the next refresh."""
        first = predicted.get(self._branches[0])
        if first is None or not self._in_use:
            return
        self._good_until = step
        if self._saves_passes and self.can_estimate:
            drift = self._drift(step, predicted, streams)
            if self._reuses_in_a_row:
                self.tally = self.tally.plus(Tally(error=drift))
            self._good_until += self._steps_within_tolerance(drift / (step - self._refreshed_at))
        self._refreshed_at = step
        self._differences = {
            branch: {name: velocity - first[name] for name, velocity in velocities.items()}
            for branch, velocities in predicted.items()
            if branch is not self._branches[0]
        }

    def forget(self) -> None:
        """Drop the differences, which makes the next step a refresh."""
        self._differences = {}

    def state(self) -> State:
        return {
            "tally": tally_to_tensor(self.tally),
            "reused": torch.tensor(self.reused, dtype=torch.int64),
            "schedule": torch.tensor([self._refreshed_at, self._good_until]),
            "differences": {
                str(self._branches.index(branch)): differences
                for branch, differences in self._differences.items()
            },
        }

    def load(self, state: State) -> None:
        """Go on from a `state`, which may be from a layout in which the cache had another use."""
        self.tally = tally_from_tensor(state["tally"])
        if self._in_use:
            self.reused = state["reused"].tolist()
            self._refreshed_at, self._good_until = state["schedule"].tolist()
            saved = state.get("differences", {})
            self._differences = {self._branches[int(number)]: saved[number] for number in saved}

    @property
    def _reuses_in_a_row(self) -> int:
        return len([step for step in self.reused if step > self._refreshed_at])

    def _drift(self, step: int, predicted: Predictions, streams: Mapping[str, Stream]) -> float:
        """Return the relative error that the estimate would have had, in the worst stream."""
        exact, estimated = guide(predicted, step), guide(self.estimate(predicted), step)

        def size(velocity: Tensor, stream: Stream) -> Tensor:
            norm: Tensor = velocity[:, ~stream.given].norm()
            return norm

        errors = [
            size(estimated[name] - exact[name], stream) / size(exact[name], stream)
            for name, stream in streams.items()
        ]
        # All ranks go by rank 0's figure, since ranks that decided differently would hang.
        drift = self._ranks.gather(torch.stack(errors).max()[None])[0].item()
        # Latents that have overflowed are for the validity gate to report.
        return drift if math.isfinite(drift) else 1.0

    def _steps_within_tolerance(self, drift_per_step: float) -> int:
        if self._forced or drift_per_step * self._steps <= TOLERANCE:
            return self._steps
        return math.floor(TOLERANCE / drift_per_step)
