"""How long the stages may take. These only catch a hang, so they are far above any real time."""

from ...jobs.settings import Settings
from ...jobs.storage.store import Store

STORE_OUTAGE_SECONDS = 600
"""How long a job waits for the store. After that it moves on, as the fault may be this worker's."""

_LEAST_TIMEOUT_SECONDS = 15
_SLOWEST_BYTES_A_SECOND = 200_000
_SLOWEST_PIXELS_A_SECOND = 500_000


def base_timeout(settings: Settings) -> float:
    """Return the seconds that any one action may take beyond the allowance for its work."""
    return max(2 * settings.lease_seconds, _LEAST_TIMEOUT_SECONDS)


def transfer_seconds(settings: Settings, store: Store, size: int) -> float:
    """Return how long an upload or download of that many bytes may take."""
    return base_timeout(settings) + store.call_seconds + size / _SLOWEST_BYTES_A_SECOND


def encoding_seconds(settings: Settings, pixels: int) -> float:
    """Return how long encoding or checking a clip with that many pixels may take."""
    return base_timeout(settings) + pixels / _SLOWEST_PIXELS_A_SECOND
