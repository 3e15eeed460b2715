"""What an operator sees: usage over a window, the workers, and a job's history."""

from datetime import datetime
from typing import Literal

from .base import View
from .job import Failure, Progress
from .request import Priority

Dimension = Literal["pool", "layout", "tenant", "batch"]
Step = Literal["minute", "hour", "day", "month"]
ReplicaState = Literal["starting", "idle", "busy", "unwell", "stopping"]
# Where a pool's replicas are in several of these states, the earliest one here is given.
Shortage = Literal[
    "too_large", "starting", "unwell", "draining", "drained", "stopping", "lost", "no_worker"
]


class Depth(View):
    """The length of the queue at this moment, whichever period was asked for."""

    queued: int
    paused: int
    """Jobs that their batch or their tenant's budget holds back. `queued` leaves them out."""
    running: int
    oldest_wait_seconds: float | None


class Ended(View):
    succeeded: int = 0
    flagged: int = 0
    """Jobs that succeeded with a blank or frozen clip. `succeeded` leaves them out."""
    failed: int = 0
    cancelled: int = 0


class Percentiles(View):
    """Percentiles of a duration in seconds, accurate to 2.5%."""

    p50: float
    p95: float
    p99: float


class GpuSeconds(View):
    """GPU seconds, by how the attempt that used them ended. The parts add up to `total`."""

    succeeded: float = 0
    failed: float = 0
    cancelled: float = 0
    handed_back: float = 0
    running: float = 0
    idle: float = 0
    """Time in which a worker ran no job. It belongs to no tenant or batch."""
    total: float


class Failures(View):
    code: str
    jobs: int
    attempts: int
    """The attempts that failed with this code, including those that were retried."""


class Usage(View):
    jobs: Ended
    latency: dict[str, Percentiles]
    """How long successful jobs took, for each stage in a job's `timings`."""
    failures: list[Failures]
    """Failures by error code, the most common first."""
    video_seconds: float
    """The seconds of video made, without blank and frozen clips."""
    gpu_seconds: GpuSeconds
    node_hours: float
    """Hours of GPU time, where all the GPUs of one worker count as one node."""
    video_seconds_per_node_hour: float | None
    cost: float | None
    """`node_hours` times the node price, or null if no price is set."""
    cost_per_video_second: float | None


class Group(Usage):
    name: str | None
    """The pool, layout, tenant or batch. It is null for usage that has none, such as idle time."""
    tenant: str | None
    """The batch's tenant, when the groups are batches."""
    depth: Depth


class Point(Usage):
    start: datetime


class Stats(Usage):
    since: datetime
    """The start of the period. It and `until` are widened to whole units of `step`, in UTC."""
    until: datetime
    step: Step
    node_price: float | None
    depth: Depth
    groups: list[Group]
    """The usage split by `group_by`. Groups with the most GPU seconds come first."""
    groups_left_out: int
    series: list[Point]
    """The usage over time, with one point for each `step`."""


class HeldJob(View):
    id: str
    tenant: str
    priority: Priority
    progress: Progress
    preempted: bool = False
    """Whether it is paused while its replica runs an interactive job."""


class Replica(View):
    id: str
    layout: str
    gpus: int
    hardware: str | None = None
    """Such as `2 x NVIDIA H100`."""
    memory_mb: int | None = None
    """The memory that the replica may use on each GPU, in MiB."""
    job_memory_mb: int | None = None
    """The part of `memory_mb` that the model leaves for a job."""
    state: ReplicaState
    trouble: str | None
    """Why the replica takes no jobs, if something is wrong."""
    jobs: list[HeldJob]
    """The job that it is generating, and any that it has paused or is still uploading."""
    elastic: bool = False
    """Whether it can form a team with the worker's other replicas."""
    wide_job: str | None = None
    """The job whose team it has joined. That is among the `jobs` of the replica that claimed it."""


class Worker(View):
    name: str
    version: str | None = None
    """The version of reelq that it runs."""
    pools: list[str]
    """The worker's own pool, followed by the pools that it works for when that has no jobs."""
    model: str | None
    drain: Literal["draining", "drained"] | None
    """`draining` while it finishes its last jobs, then `drained`, when it is safe to stop."""
    replicas: list[Replica]
    started_at: datetime
    seen_at: datetime
    silent: bool = False
    """Whether it has missed several reports, so that its replicas' states may be out of date."""
    replaced_by: str | None = None
    """For a lost worker, a live one of the same pool that has started since."""


class UnservedPool(View):
    pool: str
    cause: Shortage
    message: str


class Workers(View):
    data: list[Worker]
    """The live workers."""
    lost: list[Worker] = []
    """The workers that have died or fallen silent in the last day, as they were last seen."""
    unserved: list[UnservedPool] = []
    """The pools in which jobs wait that no replica can take."""


class Demand(View):
    jobs: int
    """The jobs that are running or free to run. It is at least 1 until the pool has a model."""


class Attempt(View):
    number: int
    worker: str
    replica: str
    layout: str
    outcome: Literal["running", "succeeded", "failed", "cancelled", "handed_back"]
    error: Failure | None
    gpu_seconds: float
    started_at: datetime
    ended_at: datetime | None


class Attempts(View):
    data: list[Attempt]
    """The attempts, oldest first."""


class Standing(View):
    """What a job's status leaves out."""

    preempted: bool
    retried: bool
    cancelled_because: str | None
    """Null unless the job was cancelled, and if an earlier release did that."""


class Relations(View):
    """The batch row that a job was made for, and the jobs that have the same request."""

    batch: str | None
    row_id: str | None
    output_index: int | None
    retry_of: str | None
    retries: list[str]
    """Oldest first. Each is the retry of the one before it."""
