"""A job as its owner sees it."""

import html
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, get_args

from pydantic import computed_field

from .base import View
from .fidelity import Fidelity
from .geometry import Geometry
from .jsontext import brief
from .request import Priority, Prompt
from .views import prompt_of

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Flag = Literal["blank", "frozen"]

UNFINISHED: tuple[Status, ...] = ("queued", "running")
PRIORITIES: tuple[Priority, ...] = ("interactive", "normal", "bulk")
DEFAULT_POOL = "default"
VIDEO = "video"
"""The name of the artifact that is the job's clip or image."""
POSTER = "poster"
"""The name under which a clip's first frame is stored. It is shown as `output.poster_url`."""
ACTIONS = "actions"
"""The name of the artifact that lists the actions of a job with an `action_mode`."""


def camera_artifact(camera: str) -> str:
    """Return the name of the artifact that is one camera's clip, in a job with `views`."""
    return f"{VIDEO}_{camera}"


def flag_of(checks: Mapping[str, Any]) -> Flag | None:
    """Return why a valid clip is probably useless, going by its `checks`.

    A blank clip is also frozen, and is flagged as blank.
    """
    return next((flag for flag in get_args(Flag) if checks.get(flag)), None)


@dataclass(frozen=True)
class Tenant:
    """The owner of a job, with the limits on what it may submit."""

    name: str = "default"
    max_queued: int | None = None
    max_priority: Priority = "interactive"
    max_gpu_hours: float | None = None


class Progress(View):
    """How far a job's denoising has come."""

    step: int
    """Denoising steps done, over all chunks. After a fault, only those that were saved count."""
    steps: int | None
    """The steps in all. Null until the pool has a model, unless the request names a number."""


class Failure(View):
    """Why a job failed."""

    code: str
    message: str


class Output(View):
    """The clip or image that a job has made."""

    url: str
    """A link that needs no key until `url_expires_at`. Read the job again for a fresh one."""
    url_expires_at: datetime
    poster_url: str | None = None
    """A link like `url`, to a JPEG of the clip's first frame. An image has none."""
    sha256: str
    bytes: int
    width: int
    height: int
    num_frames: int
    fps: float
    checks: dict[str, Any]
    """What reelq found when it decoded the file, such as whether the clip is blank or frozen."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def flag(self) -> Flag | None:
        """Why the clip is probably useless, if it is."""
        return flag_of(self.checks)


class CameraClip(Output):
    """The clip of one of a job's `views`."""

    prompt: Prompt
    """The camera's caption: the view's prompt, or else the request's."""
    fidelity: Fidelity | None = None
    """How closely the clip follows the camera's control."""


class Artifact(View):
    """One of the files that a job has made."""

    url: str
    """A link that needs no key, for as long as `output.url` needs none."""
    sha256: str
    bytes: int
    content_type: str


class Timings(View):
    """The seconds that each stage took in the attempt that succeeded. Decode and encode overlap."""

    queued: float | None = None
    """The time from submission to the first claim."""
    input: float | None = None
    """The wait for the inputs to be fetched and decoded, which is often done ahead."""
    text: float | None = None
    denoise: float | None = None
    paused: float | None = None
    """The time for which the job was paused, so that interactive jobs could run."""
    decode: float | None = None
    encode: float | None = None
    check: float | None = None
    """The part of the validity check that is left after encoding. The rest runs beside that."""
    upload: float | None = None
    total: float | None = None
    """The time from submission to the result."""


class SparseAttention(View):
    """What `speedup: sparse` computed and measured in a job."""

    share: float
    """The share of attention's blocks that was computed, over all the steps that ran."""
    error: float
    """The most that a key head lost of its attention, in any layer and step that stayed sparse."""
    fallbacks: int
    """How often a layer exceeded `attention_tolerance`, and was computed again densely."""
    forced_share: float | None = None
    """The share that a benchmark forced, if any. No layer falls back then."""


class Fp8Attention(View):
    """What `speedup: fp8_attention` computed and measured in a job."""

    share: float
    """The share of attention that ran in FP8, over all the steps that ran. The rest was BF16."""
    error: float
    """The largest relative error of a key head, in any layer and step that ran in FP8."""
    fallbacks: int
    """How often a layer failed its check, and ran in BF16 for that step."""
    unused: str | None = None
    """Why attention stayed in BF16 throughout, if the GPU or the job ruled FP8 out."""


class GuidanceCache(View):
    """What `speedup: guidance_cache` computed and measured in a job."""

    passes: int
    """The passes of the transformer that ran: one for each branch at each computed step."""
    saved_passes: int
    drift: float
    """The largest relative error of the guided velocity that a refresh found after any reuse."""
    forced: bool = False
    """Whether a benchmark forced the sparsest schedule."""
    unused: str | None = None
    """Why the cache stayed off, if the layout or the job ruled it out."""


class SpeedupReports(View):
    """The fields of a `Provenance` in which the speedups that check themselves report."""

    sparse_attention: SparseAttention | None = None
    fp8_attention: Fp8Attention | None = None
    guidance_cache: GuidanceCache | None = None


class Provenance(View):
    """All that it takes to make the same clip again."""

    request: dict[str, Any]
    """The resolved request: defaults, rounding and templates applied."""
    model: str
    revision: str | None
    base_model: str | None = None
    """The model that supplied the other parts of a fine-tuned transformer."""
    quantization: Literal["fp8"] | None = None
    """The format of a quantized checkpoint's weights."""
    geometry: Geometry | None = None
    """How the input's pixels map to the clip's. Null for a job with no input."""
    upsampled_by: str | None = None
    """The language model that wrote the prompt."""
    layout: str
    gpus: int
    device: str
    dtype: str
    approximations: list[str]
    computed_steps: int | None = None
    """The steps that ran the transformer, which under `speedup: cache` are fewer than all."""
    shared_steps: int = 0
    """The steps taken together with other jobs under `--max-batch`, which changes the rounding."""
    sparse_attention: SparseAttention | None = None
    """What `speedup: sparse` computed and measured. Null for any other job."""
    fp8_attention: Fp8Attention | None = None
    """What `speedup: fp8_attention` computed and measured. Null for any other job."""
    guidance_cache: GuidanceCache | None = None
    """What `speedup: guidance_cache` computed and measured. Null for any other job."""
    resumed_at_step: int | None = None
    """The steps, over all chunks, that were taken from an earlier attempt. Null if none were."""
    resumed_from: list[str] = []
    """The layouts that took those steps. Any other than `layout` changes the clip by rounding."""
    peak_memory_mb: float | None = None
    """The peak memory of any of the replica's ranks so far, in MiB. Null until the job ends."""
    checks: list[str]
    """The checks that ran on the prompt and the clip."""
    versions: dict[str, str]


class Job(View):
    """One request for a clip, from its submission to its result."""

    id: str
    status: Status
    pool: str
    priority: Priority
    tenant: str
    request: dict[str, Any]
    """The request as it was submitted, with the seed that it was given."""
    upsampled_prompt: dict[str, Any] | None = None
    """With `upsample_prompt`, the structured prompt that the language model wrote, once it has."""
    progress: Progress
    queue_position: int | None
    """The place in the queue, where 1 is next. Later jobs may go first.

    Null unless the job is queued, and while it is paused or its prompt is upsampled.
    """
    paused: bool = False
    """Whether the job is queued in a batch that is paused."""
    eta_seconds: float | None
    """The expected time until the result. Null until the pool has finished a job."""
    attempts: int
    """Attempts that count against the limit, the running one included."""
    warnings: list[str]
    error: Failure | None
    output: Output | None
    """The clip or image, once the job has succeeded. An OpenPI call makes none."""
    artifacts: dict[str, Artifact] = {}
    """All of the job's files by name, once it has succeeded. The clip or image is `video`."""
    fidelity: Fidelity | None = None
    """How closely a transfer's clip follows its source, once the job has succeeded."""
    views: dict[str, CameraClip] = {}
    """With `views`, each camera's clip in the request's order, once the job has succeeded.

    `output` then shows them side by side, and has the flag and the fidelity of the worst.
    """
    timings: Timings
    gpu_seconds: float
    """The seconds for which the job held a replica, times its GPUs, over all attempts."""
    provenance: Provenance | None
    metadata: dict[str, Any] | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None

    @property
    def finished(self) -> bool:
        return self.status not in UNFINISHED

    def __repr__(self) -> str:
        prompt = brief(prompt_of(self.request))
        return f"Job(id={self.id!r}, status={self.status!r}, prompt={prompt})"

    def _repr_html_(self) -> str:
        """Show the job in a notebook, with its clip or image once it has one."""
        about = self.error.message if self.error else brief(prompt_of(self.request), 200)
        caption = f"<p><code>{html.escape(self.id)}</code> {self.status}: {html.escape(about)}</p>"
        if self.output is None:
            return caption
        source = f'src="{html.escape(self.output.url)}" style="max-width: 100%"'
        if self.output.num_frames == 1:
            return f"<img {source}>{caption}"
        return f"<video {source} controls loop playsinline></video>{caption}"


class JobPage(View):
    """One page of a list of jobs."""

    data: list[Job]
    """The jobs, newest first."""
    next_cursor: str | None


class Pool(View):
    """The replicas that serve one model."""

    name: str
    model: str
    revision: str | None
    guardrails: bool
    adapters: list[str] = []
    """The names that a request's `lora` can have."""
    bound_at: datetime
    replicas: int
    """The number of replicas that are ready for the pool's jobs."""
