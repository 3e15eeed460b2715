"""Decides whether a layer may approximate its attention, from the error on a sample of rows.

Every rank gets the errors of all heads and branches. So the ranks agree, and their tallies too.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..spec.architecture import TransformerConfig
from ..spec.tally import Tally
from .parallel.mesh import Mesh


@dataclass(frozen=True)
class OwnBranches:
    """The branches of one group that this rank runs in a pass."""

    group: int
    own: Sequence[int]
    """Their numbers within the group."""
    active: Sequence[int]
    """The group's branches that have a weight at this step. Only their errors count."""


class Guard:
    """The check on one approximation of attention, and the tally of its verdicts."""

    def __init__(self, config: TransformerConfig, mesh: Mesh, tolerance: float) -> None:
        self.tally = Tally()
        self._config, self._mesh, self._tolerance = config, mesh, tolerance

    def count(self, scores: int) -> None:
        """Count a step, in which exact attention would compute this many scores."""
        self.tally = self.tally.plus(Tally(work=scores))

    def accepts(self, errors: Sequence[Tensor], branches: OwnBranches, scores: float) -> bool:
        """Return whether the worst key head and branch is within the tolerance, and tally that.

        `errors` has `[own key heads]` for each of this rank's branches, and `scores` is how many of
        a branch's scores are approximated. This waits for the device, so no bad result is used.
        """
        error = self.of_all_ranks(errors, branches).max().item()
        if error <= self._tolerance:
            approximated = scores * len(branches.active)
            self.tally = self.tally.plus(Tally(approximated=approximated, error=error))
            return True
        self.tally = self.tally.plus(Tally(fallbacks=1))
        return False

    def of_all_ranks(self, own: Sequence[Tensor], branches: OwnBranches) -> Tensor:
        """Gather `[own key heads, ...]` of each own branch into `[active, key heads, ...]`."""
        mesh = self._mesh
        by_head = mesh.tensor.gather(mesh.ulysses.gather(torch.stack(list(own), dim=1)))
        # Ranks that share a key head each have some of its query heads.
        by_head = by_head.view(self._config.num_key_value_heads, -1, *by_head.shape[1:]).mean(1)
        by_branch = mesh.cfg.gather(by_head.transpose(0, 1))
        # Under CFG parallelism, the ranks' shares together hold every branch in order.
        first = 0 if mesh.cfg.size > 1 else branches.own[0]
        return torch.stack([by_branch[branch - first] for branch in branches.active])
