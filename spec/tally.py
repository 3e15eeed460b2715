"""What the approximations that check themselves have done, and how provenance reports it."""

from collections.abc import Mapping
from typing import NamedTuple

from .forcing import Forced

Reports = dict[str, dict[str, float | str | None]]
"""Fields of a job's provenance, by name."""


class Tally(NamedTuple):
    """One approximation's account of the steps that ran."""

    work: float = 0
    """What exact steps would have computed: attention scores, or passes of the transformer."""
    approximated: float = 0
    """How much of that was left out, or computed in FP8."""
    error: float = 0
    """The largest error that was measured in a result that was used."""
    fallbacks: int = 0

    @property
    def share(self) -> float:
        return self.approximated / max(self.work, 1)

    def plus(self, other: "Tally") -> "Tally":
        return Tally(
            self.work + other.work,
            self.approximated + other.approximated,
            max(self.error, other.error),
            self.fallbacks + other.fallbacks,
        )


def reports(tallies: Mapping[str, Tally], unused: Mapping[str, str], forced: Forced) -> Reports:
    """Turn each approximation's tally into its field. `unused` says why any of them stayed off."""
    fields: Reports = {}
    if tally := tallies.get("sparse"):
        fields["sparse_attention"] = {
            "share": round(1 - tally.share, 4),
            "error": round(tally.error, 6),
            "fallbacks": tally.fallbacks,
            "forced_share": forced.sparse_share,
        }
    if tally := tallies.get("fp8_attention"):
        fields["fp8_attention"] = {
            "share": round(tally.share, 4),
            "error": round(tally.error, 6),
            "fallbacks": tally.fallbacks,
            "unused": unused.get("fp8_attention"),
        }
    if tally := tallies.get("guidance_cache"):
        fields["guidance_cache"] = {
            "passes": round(tally.work - tally.approximated),
            "saved_passes": round(tally.approximated),
            "drift": round(tally.error, 6),
            "forced": forced.guidance_reuse,
            "unused": unused.get("guidance_cache"),
        }
    return fields
