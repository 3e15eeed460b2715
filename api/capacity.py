"""Limits what callers may hold of one API process, so that none can crowd out the rest.

Everything here is used on the event loop only.
"""

import math
import resource
import shutil
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import ParamSpec, TypeVar

import anyio
from starlette.requests import HTTPConnection

from ..jobs.errors import Unavailable
from ..jobs.webhooks.sender import MOST_IN_FLIGHT

P = ParamSpec("P")
T = TypeVar("T")

_MAX_WAITS = 10_000
_MAX_REQUESTS = 2_000
_MAX_BODY_MEMORY_BYTES = 256 << 20
# Each websocket may buffer a whole message before we see it.
_MAX_ROBOTS = 128
# A tenant may hold this share of whatever the other tenants have left.
_TENANT_SHARE = 0.9
_MAX_IDLE_CONNECTIONS = 1_000
# A request may hold a file beside its socket.
_CALLERS_DESCRIPTORS = _MAX_WAITS + 2 * _MAX_REQUESTS + _MAX_IDLE_CONNECTIONS
# These are kept for the database, the store, decoders, and a worker in the same process.
_OWN_DESCRIPTORS = 200
_MAX_DESCRIPTORS = 16_384

# How many of a tenant's calls of each kind are worked on at once. The others wait their turn.
_THREADS_PER_TENANT = 8
_PAGES_PER_TENANT = 4
_DECODERS_PER_TENANT = 3
_DECODERS = 4  # Each is a process that may take gigabytes.


class Overloaded(Unavailable):
    """The server has no room for a request. Nothing has changed, so it is safe to repeat."""

    code = "overloaded"


class Budget:
    """An amount of a resource that tenants share. The tenant None is any unidentified caller."""

    def __init__(self, what: str, total: int) -> None:
        self.total = total
        self.used = 0
        self._what = what
        self._held = Counter[str | None]()

    def require(self, tenant: str | None, amount: int) -> None:
        """Raise `Overloaded` unless the tenant may take this much more."""
        held = self._held[tenant]
        left_by_others = self.total - (self.used - held)
        share = 1 if tenant is None else _TENANT_SHARE
        allowed = math.ceil(left_by_others * share)
        if held + amount > allowed:
            raise Overloaded(
                f"This server has no room for more {self._what}: you may have {max(allowed, 0):,} "
                "at the moment. Try again shortly"
            )

    def add(self, tenant: str | None, amount: int) -> None:
        """Take this much for the tenant, or give it back if the amount is negative."""
        if amount > 0:
            self.require(tenant, amount)
        self._held[tenant] += amount
        self.used += amount


class _TemporaryFiles(Budget):
    """A budget whose total follows the free disk space, which other programs use too."""

    def require(self, tenant: str | None, amount: int) -> None:
        self.total = self.used
        with suppress(OSError):  # A container may have no temporary folder at all.
            self.total += shutil.disk_usage(tempfile.gettempdir()).free
        super().require(tenant, amount)


class ApiCapacity:
    """The limits of one API process. They shrink to fit a low limit on file descriptors."""

    def __init__(self, descriptors: int | None = None) -> None:
        descriptors = descriptors or _usable(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        self.webhooks = min(MOST_IN_FLIGHT, max(descriptors // 16, 32))
        spare = max(descriptors - _OWN_DESCRIPTORS - self.webhooks, 100)
        scale = min(spare / _CALLERS_DESCRIPTORS, 1)
        self.waits = Budget("waiting calls", int(_MAX_WAITS * scale))
        self.requests = Budget("requests in progress", int(_MAX_REQUESTS * scale))
        self.connections = (
            self.waits.total + self.requests.total + int(_MAX_IDLE_CONNECTIONS * scale)
        )
        self.robots = Budget("OpenPI connections", _MAX_ROBOTS)
        self.memory = Budget("bytes of request bodies", _MAX_BODY_MEMORY_BYTES)
        self.disk = _TemporaryFiles("bytes of uploads in its temporary folder, TMPDIR", 0)
        self.threads = _per_tenant(anyio.CapacityLimiter, _THREADS_PER_TENANT)
        self.pages = _per_tenant(anyio.Semaphore, _PAGES_PER_TENANT)
        self.uploads = _per_tenant(anyio.Semaphore, _DECODERS_PER_TENANT)
        self.decoders = anyio.CapacityLimiter(_DECODERS)


class RequestSlot:
    """What one request holds of each budget. `Admission` releases it all at the end."""

    def __init__(self, capacity: ApiCapacity) -> None:
        self.capacity = capacity
        self.tenant: str | None = None
        self._held = Counter[Budget]()

    def hold(self, budget: Budget, amount: int) -> None:
        """Hold this much of a budget from now on, or raise `Overloaded`."""
        budget.add(self.tenant, amount - self._held[budget])
        self._held[budget] = amount

    def charge_to(self, tenant: str) -> None:
        """Count the request against a tenant, now that its caller is identified."""
        self.release()
        self.tenant = tenant
        self.hold(self.capacity.requests, 1)

    def start_waiting(self) -> None:
        """Move the request to the budget of calls that stay open until a job ends."""
        self.hold(self.capacity.waits, 1)
        self.hold(self.capacity.requests, 0)

    def release(self) -> None:
        while self._held:
            budget, amount = self._held.popitem()
            budget.add(self.tenant, -amount)


def slot_of(request: HTTPConnection) -> RequestSlot:
    slot: RequestSlot = request.scope["slot"]
    return slot


async def in_tenant_thread(
    request: HTTPConnection, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
) -> T:
    """Call `function` in one of the tenant's own threads, so that other tenants never queue."""
    slot = slot_of(request)
    limiter = slot.capacity.threads[slot.tenant]
    return await anyio.to_thread.run_sync(lambda: function(*args, **kwargs), limiter=limiter)


def raise_descriptor_limit() -> None:
    """Raise the soft limit on open files, whose usual 1,024 is too low for a server."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if _usable(soft) < _usable(hard):
        with suppress(ValueError):  # macOS may allow less than its hard limit says.
            resource.setrlimit(resource.RLIMIT_NOFILE, (_usable(hard), hard))


def _usable(limit: int) -> int:
    """Return how many descriptors the API would use under this resource limit."""
    return _MAX_DESCRIPTORS if limit == resource.RLIM_INFINITY else min(limit, _MAX_DESCRIPTORS)


def _per_tenant(limiter: Callable[[int], T], count: int) -> defaultdict[str | None, T]:
    return defaultdict(lambda: limiter(count))
