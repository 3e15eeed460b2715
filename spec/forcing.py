"""Environment variables that make an approximation ignore its checks, so that it can be timed."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple, Self

from .card import ModelCard
from .errors import CannotServe
from .jsontext import brief

SPARSE_SHARE = "REELQ_FORCE_SPARSE_SHARE"
GUIDANCE_REUSE = "REELQ_FORCE_GUIDANCE_REUSE"


class Forced(NamedTuple):
    sparse_share: float | None = None
    """The share of its blocks that sparse attention keeps, at any error."""
    guidance_reuse: bool = False
    """Whether the guidance cache keeps to its sparsest schedule, at any drift."""

    @classmethod
    def of(cls, card: ModelCard, environment: Mapping[str, str]) -> Self:
        """Read the variables. They would spoil real clips, so only random weights take them."""
        for name in SPARSE_SHARE, GUIDANCE_REUSE:
            if environment.get(name) and not card.name.startswith("random:"):
                raise CannotServe(
                    f"{name} is only for timing random weights; unset it for {card.name}"
                )
        share, reuse = environment.get(SPARSE_SHARE), environment.get(GUIDANCE_REUSE)
        if reuse and reuse != "1":
            raise CannotServe(f"{GUIDANCE_REUSE}: {brief(reuse)} is not 1; unset it to turn it off")
        return cls(_share(share) if share else None, bool(reuse))


def _share(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise CannotServe(
        f"{SPARSE_SHARE}: {brief(text)} is not a share above 0 and up to 1, such as 0.25"
    )
