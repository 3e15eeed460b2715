"""How long the stages may take. These only catch a hang, so they are far above any real time."""

from ...jobs.settings import Settings
from ...jobs.storage.store import Store

STORE_PATIENCE_SECONDS = 600
"""A store that stays away this long may be failing for this worker alone, so the job moves on."""

_LEAST_PATIENCE_SECONDS = 15
_SLOWEST_BYTES_A_SECOND = 200_000
_SLOWEST_PIXELS_A_SECOND = 500_000


def patience_seconds(settings: Settings) -> float:
    """What any one action may take beyond the allowance for its work."""
    return max(2 * settings.lease_seconds, _LEAST_PATIENCE_SECONDS)


def transfer_seconds(settings: Settings, store: Store, size: int) -> float:
    return patience_seconds(settings) + store.call_seconds + size / _SLOWEST_BYTES_A_SECOND


def encoding_seconds(settings: Settings, pixels: int) -> float:
    return patience_seconds(settings) + pixels / _SLOWEST_PIXELS_A_SECOND
