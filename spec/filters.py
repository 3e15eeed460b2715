"""The filter of a list of jobs. The route, the query and the command all take it from here."""

from datetime import UTC, datetime
from typing import Annotated

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from .job import Status
from .request import Priority

Name = Annotated[str, Field(max_length=128, pattern=r"^[^\x00]*$")]
"""The type of a name or id in a query string."""

_Time = Annotated[
    AwareDatetime, Field(ge=datetime(1970, 1, 1, tzinfo=UTC), le=datetime(9000, 1, 1, tzinfo=UTC))
]


class JobFilter(BaseModel):
    """Which jobs to list. A job must match all that is given."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    status: Status | None = None
    pool: Name | None = None
    priority: Priority | None = None
    batch: Name | None = None
    """List only this batch's jobs, superseded ones included."""
    error_code: Name | None = None
    """List only the jobs that failed with this code."""
    created_after: _Time | None = None
    """List only the jobs that were submitted at this time or later, such as 2026-01-31T00:00Z."""
    created_before: _Time | None = None
