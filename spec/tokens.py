"""Short-lived tokens, which a back end hands to a browser in place of its key."""

from datetime import datetime
from typing import Annotated

from pydantic import Field

from .base import Body, View


class NewToken(Body):
    """Give either `job_id`, or `max_jobs` and `max_gpu_seconds`."""

    job_id: str | None = None
    """The one job that the token may read and cancel."""
    max_jobs: Annotated[int, Field(ge=1, le=1000)] | None = None
    """How many jobs the token may submit. It may also read and cancel those."""
    max_gpu_seconds: Annotated[float, Field(gt=0, le=1e9)] | None = None
    """The most that those jobs may cost together, by their estimates at submission."""
    expires_in: Annotated[float, Field(ge=1, le=86400)] = 3600
    """The token's lifetime in seconds."""


class Token(View):
    token: str
    """The secret, which is sent like a key. It is shown only this once."""
    expires_at: datetime
