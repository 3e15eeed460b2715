"""How closely a transfer's clip follows its source."""

from .base import View

FIDELITY = "fidelity"
"""The name under which a batch's clip has its `Fidelity.score`."""


class Fidelity(View):
    """Each score is from 0 to 1, or null where there was nothing to compare."""

    score: float | None
    """The geometric mean of `edges` and `motion`."""
    edges: float | None
    """How well the clip's outlines agree with those of the source, or else of the control."""
    motion: float | None
    """How well the places where something moves agree."""
    worst_frame: int | None
    """The frame with the lowest score, counted from 0."""
