"""A webhook as its receiver gets it, and as the delivery log shows it."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict

from .batch import Batch
from .job import Job

DeliveryStatus = Literal["pending", "delivered", "failed"]


class _View(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class JobEvent(_View):
    type: Literal["job.succeeded", "job.failed", "job.cancelled"]
    timestamp: datetime
    """When the job ended."""
    data: Job


class BatchEvent(_View):
    type: Literal["batch.completed"]
    timestamp: datetime
    data: Batch


class DeliveryAttempt(_View):
    started_at: datetime
    seconds: float
    status_code: int | None
    """The receiver's HTTP status, or null if it gave no answer."""
    error: str | None
    """Why the attempt failed, or null if it succeeded."""


class Delivery(_View):
    id: str
    """The value of the `webhook-id` header, which is the same in every retry and replay."""
    type: str
    tenant: str
    job_id: str | None
    url: str
    status: DeliveryStatus
    attempts: list[DeliveryAttempt]
    """The last 50 attempts, oldest first."""
    next_attempt_at: datetime | None
    created_at: datetime


class DeliveryPage(_View):
    data: list[Delivery]
    """The deliveries, newest first."""
    next_cursor: str | None
