"""What the service knows of `speedup: sparse`: its sizes, and the account that a job gives."""

from contextlib import suppress
from typing import NamedTuple

from .card import ModelCard
from .errors import CannotServe
from .jsontext import brief

BLOCK = 128
"""The queries that share one choice of keys."""
PAGE = 176
"""The keys that are kept or left out together. Both sizes are FlashAttention-3's own tile."""
DEFAULT_TOLERANCE = 0.05
FORCING = "REELQ_FORCE_SPARSE_SHARE"
"""This environment variable forces a share of the blocks, so that it can be timed."""


def forced_share(card: ModelCard, text: str | None) -> float | None:
    """Read the value of `FORCING`. It would spoil real clips, so only random weights take it."""
    if not text:
        return None
    if not card.name.startswith("random:"):
        raise CannotServe(f"{FORCING} is only for timing random weights; unset it for {card.name}")
    with suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise CannotServe(f"{FORCING}: {brief(text)} is not a share above 0 and up to 1, such as 0.25")


class Tally(NamedTuple):
    """What sparse attention has done so far."""

    scores: float = 0
    """The pairs of a query and a key that dense attention has, the text's keys left out."""
    skipped: float = 0
    error: float = 0
    """The largest error of any result that was used."""
    fallbacks: int = 0

    def plus(self, other: "Tally") -> "Tally":
        return Tally(
            self.scores + other.scores,
            self.skipped + other.skipped,
            max(self.error, other.error),
            self.fallbacks + other.fallbacks,
        )

    def report(self, forced_share: float | None) -> dict[str, float | None]:
        """The fields of a provenance's `sparse_attention`."""
        return {
            "share": round(1 - self.skipped / max(self.scores, 1), 4),
            "error": round(self.error, 6),
            "fallbacks": self.fallbacks,
            "forced_share": forced_share,
        }
