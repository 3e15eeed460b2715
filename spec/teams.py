"""The teams of an elastic node: runs of neighbouring ranks that can work on one job together.

Every rank holds the whole weights, so a team splits only the guidance branches and the tokens.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .admission import Size, bytes_needed
from .architecture import Architecture
from .card import Capacity
from .layout import Layout
from .memory import CUDA_CONTEXT, NCCL_COMMUNICATOR

# Between two steps a job keeps its latents, its prompts and at most the step cache's residuals.
_PAUSED_SHARE = 1 / 3


class Team(NamedTuple):
    layout: Layout
    ranks: range
    """Their numbers on the node, which are also those of their replicas."""

    @property
    def provenance(self) -> dict[str, object]:
        """What a job's provenance says of the team, in place of the replica that claimed it."""
        return {"layout": self.layout.label, "gpus": self.layout.gpus}


def team_layouts(ranks: int, model: Architecture) -> list[Layout]:
    """Return the layout for teams of 2, 4, 8 and so on, as far as the node and the model allow."""
    cfg = 1 if model.is_distilled else 2
    widths = (2**power for power in range(1, ranks.bit_length()))
    found = (Layout(cfg=cfg, ulysses=width // cfg) for width in widths)
    return [layout for layout in found if not layout.misfit(model.transformer)]


def teams_of(ranks: int, model: Architecture) -> list[Team]:
    """Return a node's teams, the narrowest first. Those of one width share no rank."""
    return [
        Team(layout, range(first, first + layout.gpus))
        for layout in team_layouts(ranks, model)
        for first in range(0, ranks - layout.gpus + 1, layout.gpus)
    ]


def fits_beside(
    size: Size, ranks: int, paused: Sequence[int], capacity: Capacity, model: Architecture
) -> bool:
    """Return whether one of a job's `ranks` has room for it, beside paused jobs of these tokens."""
    kept_tokens = sum(paused) * (1 if model.causal else _PAUSED_SHARE)  # A history is kept whole.
    own = bytes_needed(Size(size.tokens // ranks, size.pixels // ranks), capacity)
    return not paused or own + kept_tokens * capacity.bytes_per_token <= capacity.free


def outside_torch_in_teams(ranks: int, model: Architecture) -> int:
    """Return what a rank of an elastic node takes of its GPU that PyTorch cannot allocate."""
    # Each width adds its whole team and its CFG pair. Its Ulysses ranks are a narrower team.
    return CUDA_CONTEXT + 2 * NCCL_COMMUNICATOR * len(team_layouts(ranks, model))
