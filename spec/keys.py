"""API keys, and the limits and usage of the tenants that they belong to."""

from datetime import datetime
from typing import Annotated

from pydantic import AwareDatetime, Field

from .base import Body, View
from .job import Tenant
from .request import Priority

MAX_LIMIT = 10**9


class Limits(Body):
    """A change to a tenant's limits. One that is left out stays as it is."""

    max_queued: Annotated[int, Field(ge=1, le=MAX_LIMIT)] | None = None
    """The most jobs that the tenant may queue. Null lifts the limit."""
    max_priority: Priority = Tenant.max_priority
    """The highest priority that the tenant may ask for."""
    max_gpu_hours: Annotated[float, Field(ge=0, le=MAX_LIMIT)] | None = None
    """The tenant's budget for each calendar month. Null lifts the limit."""

    def changes(self) -> dict[str, object]:
        return self.model_dump(include=set(Limits.model_fields), exclude_unset=True)


class NewKey(Limits):
    """A key to make. Any limits apply to its whole tenant."""

    tenant: str = Tenant.name
    admin: bool = False
    """Whether the key sees and controls the work of all tenants."""
    read_only: bool = False
    """Whether the key may change nothing, and read no secret."""
    label: str = ""
    expires_at: AwareDatetime | None = None


class Key(View):
    """What is stored of a key, with its tenant's limits. Its secret is not stored."""

    id: str
    tenant: str
    admin: bool
    read_only: bool
    label: str
    max_queued: int | None
    max_priority: Priority
    max_gpu_hours: float | None
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None


class CreatedKey(Key):
    key: str
    """The secret. It is shown only this once."""


class Keys(View):
    data: list[Key]
    """All keys, oldest first, including those that are revoked or expired."""


class Revocation(View):
    key: str
    """The key's id, or the key itself."""


class TenantUsage(View):
    tenant: str
    since: datetime
    """The start of this calendar month, in UTC."""
    until: datetime
    """The start of the next month, when `gpu_hours` is 0 again."""
    gpu_hours: float
    """What the tenant's jobs have used this month, including failed and running attempts."""
    max_gpu_hours: float | None
    """The tenant's budget for each month, if it has one."""
    max_queued: int | None
    max_priority: Priority
