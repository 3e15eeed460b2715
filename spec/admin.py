"""What an operator sees: usage over a window, the workers, and a job's attempts."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict

from .job import Failure, Progress
from .request import Priority

Dimension = Literal["pool", "layout", "tenant", "batch"]
Step = Literal["minute", "hour", "day", "month"]
ReplicaState = Literal["starting", "idle", "busy", "unwell", "stopping"]


class _View(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class Depth(_View):
    """Now, whatever the window."""

    queued: int
    paused: int
    """Queued in a batch that is paused, or pinned to another model. Not among `queued`."""
    running: int
    oldest_wait_seconds: float | None


class Ended(_View):
    succeeded: int = 0
    flagged: int = 0
    """Succeeded with a blank or frozen clip. Not among `succeeded`."""
    failed: int = 0
    cancelled: int = 0


class Percentiles(_View):
    """Seconds, to within 2.5%."""

    p50: float
    p95: float
    p99: float


class GpuSeconds(_View):
    """By how the attempt that used them ended. The others add up to `total`."""

    succeeded: float = 0
    failed: float = 0
    cancelled: float = 0
    handed_back: float = 0
    running: float = 0
    idle: float = 0
    """Held by a worker and used by no job. It belongs to no tenant or batch."""
    total: float


class Failures(_View):
    code: str
    jobs: int
    attempts: int
    """Those that were retried too."""


class Usage(_View):
    jobs: Ended
    latency: dict[str, Percentiles]
    """By the stages of a job's `timings`, over the jobs that succeeded."""
    failures: list[Failures]
    """The commonest first."""
    video_seconds: float
    """Of clips that are neither blank nor frozen."""
    gpu_seconds: GpuSeconds
    node_hours: float
    """A node is the GPUs of one worker."""
    video_seconds_per_node_hour: float | None
    cost: float | None
    """Null without a node price."""
    cost_per_video_second: float | None


class Group(Usage):
    name: str | None
    """Null for what has no such thing: idle time, jobs outside batches, jobs not yet started."""
    tenant: str | None
    """Whose batch it is."""
    depth: Depth


class Point(Usage):
    start: datetime


class Stats(Usage):
    since: datetime
    """As asked, but widened to a whole `step` in UTC, as is `until`."""
    until: datetime
    step: Step
    node_price: float | None
    depth: Depth
    groups: list[Group]
    """By `group_by`, those with the most GPU seconds first."""
    groups_left_out: int
    series: list[Point]
    """One for each `step`."""


class HeldJob(_View):
    id: str
    tenant: str
    priority: Priority
    progress: Progress


class Replica(_View):
    id: str
    layout: str
    gpus: int
    state: ReplicaState
    trouble: str | None
    """Why it claims nothing."""
    jobs: list[HeldJob]
    """Beside the one that it denoises, it may be finishing one, or have paused one."""


class Worker(_View):
    name: str
    pools: list[str]
    """Its own first, then those that it lends idle time to."""
    model: str | None
    drain: Literal["draining", "drained"] | None
    """`drained` once it holds no job, and is safe to stop."""
    replicas: list[Replica]
    started_at: datetime
    seen_at: datetime


class Workers(_View):
    data: list[Worker]


class Attempt(_View):
    number: int
    replica: str
    layout: str
    outcome: Literal["running", "succeeded", "failed", "cancelled", "handed_back"]
    error: Failure | None
    gpu_seconds: float
    started_at: datetime
    ended_at: datetime | None


class Attempts(_View):
    data: list[Attempt]
    """The first first."""
