"""The JSON that each benchmark writes. That of `reelq bench serve` is in `serving/record.py`."""

from typing import Any, NotRequired, TypedDict

FORMAT = 1
"""The version of these files."""


class FileHeader(TypedDict):
    format: int
    benchmark: str


class EngineHeader(FileHeader):
    """What every benchmark that runs the engine in its own process records."""

    model: str
    revision: str | None
    device: str
    dtype: str
    attention: str
    versions: dict[str, str]


class SpeedupFields(TypedDict):
    """What the approximations that check themselves have done, as a job's provenance has it."""

    sparse_attention: dict[str, Any] | None
    fp8_attention: NotRequired[dict[str, Any]]
    guidance_cache: NotRequired[dict[str, Any]]


class Stages(TypedDict):
    text_seconds: float | None
    """None for diffusers, which reads the prompt again at every step."""
    step_seconds: float
    steps_timed: int
    decode_seconds: float
    total_seconds: float
    """From prompt to frames. Each step that was not run is counted at the median step time."""
    peak_memory_bytes: int


class OutputError(TypedDict):
    velocity: float
    """The relative error of the first step's velocity."""
    frames_psnr: float | None
    """The PSNR of the decoded frames in dB, or None if they are the same."""


class ErrorsAgainstFloat32(TypedDict):
    ours: OutputError
    diffusers: OutputError


class OurEngineRun(SpeedupFields):
    size: str
    num_frames: int
    num_inference_steps: int
    speedup: str | tuple[str, ...]
    text_tokens: list[int]
    first_step_sha256: str
    ours: Stages


class EngineRun(OurEngineRun):
    """Our engine's run, and the comparisons that were made with it."""

    diffusers: NotRequired[Stages]
    against_diffusers: NotRequired[OutputError]
    against_float32: NotRequired[ErrorsAgainstFloat32]


class EngineResults(EngineHeader):
    resident_blocks: dict[str, int] | None
    runs: list[EngineRun]


class RankRun(TypedDict):
    label: str
    layout: dict[str, Any]
    gpus: int
    size: str
    num_frames: int
    step_seconds: float
    step_bytes: int
    decode_seconds: float
    decode_bytes: int
    over_perfect_split: NotRequired[float]
    """By what share a step is slower than one GPU's step divided by `gpus`."""


class RankResults(EngineHeader):
    runs: list[RankRun]


class Differences(TypedDict):
    psnr: float | None
    """In dB, or None if the clips are the same."""
    ssim: float
    flicker: float
    """How much the error changes from frame to frame, in 8-bit levels. A steady error has none."""


class Rendering(SpeedupFields):
    prompt: str
    num_inference_steps: int
    attention_tolerance: float | None
    warnings: list[str]
    computed_steps: int
    seconds: float


class QualityRun(Rendering, Differences):
    speedup: str


class QualityResults(EngineHeader):
    runs: list[QualityRun]


class ClipShape(TypedDict):
    width: int
    height: int
    num_frames: int


class ActionRun(ClipShape):
    num_inference_steps: int
    mode: str
    seconds: float
    diffusers_seconds: float
    latents_error: float


class ActionResults(EngineHeader):
    runs: list[ActionRun]


class TransferRun(ClipShape):
    begin_seconds: float
    step_seconds: float
    decode_seconds: float
    peak_memory_bytes: int
    diffusers_step_seconds: NotRequired[float]
    latents_error: NotRequired[float]


class TransferResults(EngineHeader):
    runs: list[TransferRun]


class WeightsRun(TypedDict):
    variant: str
    begin_seconds: float
    first_step_seconds: float
    outer_step_seconds: float
    """A step near the start or the end, which an FP8 checkpoint takes in 16 bits."""
    inner_step_seconds: float
    total_seconds: float


class WeightsResults(EngineHeader, ClipShape):
    rank: int
    decode_seconds: float
    fp8_checkpoint_peak_memory_bytes: int
    runs: list[WeightsRun]


class JobRun(TypedDict):
    """One job alone on a server. The last three fields are the job's own JSON."""

    size: str
    speedup: str
    prompt_to_frames_seconds: float
    post_to_mp4_seconds: float
    frames_to_result_seconds: float
    output: dict[str, Any]
    timings: dict[str, float | None]
    provenance: Any


class Backlog(TypedDict):
    jobs: int
    seconds: float
    """From the first job's start to the last one's."""
    busy_seconds: float | None
    """How much of that the ranks worked. None if jobs shared steps, since their times overlap."""
    idle_share: float | None
    seconds_a_job: float
    shared_steps: int
    mean_timings: dict[str, float]


class JobResults(FileHeader):
    runs: list[JobRun]
    backlog: Backlog | None


class OpenPiCall(TypedDict):
    seconds: float
    gpu_seconds: float
    added_seconds: float


class OpenPiResults(FileHeader):
    model: str
    layout: str
    device: str
    dtype: str
    versions: dict[str, str]
    median: OpenPiCall
    runs: list[OpenPiCall]


class ResumeResults(FileHeader):
    checkpoint_seconds: float
    grace_seconds: float
    gpu_seconds_without_saving: list[float]
    gpu_seconds_with_saving: list[float]
    cost_of_saving: float
    steps_done_at_sigterm: int
    exit_seconds: float
    resumed_at_step: int | None
    same_bytes: bool
    provenance: dict[str, Any]
