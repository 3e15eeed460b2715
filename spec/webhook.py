"""A webhook as its receiver gets it, and as the delivery log shows it."""

from datetime import datetime
from typing import Literal

from .base import View
from .batch import Batch
from .job import Job

DeliveryStatus = Literal["pending", "delivered", "failed"]


class JobEvent(View):
    type: Literal["job.succeeded", "job.failed", "job.cancelled"]
    timestamp: datetime
    """When the job ended."""
    data: Job


class BatchEvent(View):
    type: Literal["batch.completed"]
    timestamp: datetime
    data: Batch


class DeliveryAttempt(View):
    started_at: datetime
    seconds: float
    status_code: int | None
    """The receiver's HTTP status, or null if it gave no answer."""
    error: str | None
    """Why the attempt failed, or null if it succeeded."""


class Delivery(View):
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


class DeliveryPage(View):
    data: list[Delivery]
    """The deliveries, newest first."""
    next_cursor: str | None
