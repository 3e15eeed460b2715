"""What the service knows of a model without loading it."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from .actions import DOMAIN_PATTERN, DOMAINS, ActionStats, Domain, ViewPoint
from .architecture import Architecture, StepPolicy
from .errors import InvalidRequest
from .jsontext import brief
from .request import parse_fields
from .sizes import TIERS, AspectRatio, frame_size, nearest_canvas
from .speedups import Speedups
from .upload import Source


class Defaults(BaseModel):
    """The values of request fields that are left out."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    size: str = "720p"
    num_frames: int = 189
    fps: float = 24
    num_inference_steps: int = 35
    guidance_scale: float = 6
    guidance_interval: tuple[float, float] | None = None
    flow_shift: float = 10

    def frame_size(
        self, aspect_ratio: AspectRatio | None, source: Source | None = None
    ) -> tuple[int, int]:
        """Return the width and height. Without `aspect_ratio`, a tier takes `source`'s shape."""
        if source and self.size in TIERS and not aspect_ratio:
            return nearest_canvas(TIERS[self.size], source.width, source.height)
        # A request's own size has been checked, so only a model's default can be refused here.
        try:
            return frame_size(self.size, aspect_ratio)
        except ValueError as error:
            raise InvalidRequest(
                f"size: the model's default, {brief(self.size)}, {error}"
            ) from None


IMAGE_DEFAULTS = Defaults(
    size="1024x1024",
    num_frames=1,
    num_inference_steps=50,
    guidance_scale=7,
    guidance_interval=(400, 1000),
    flow_shift=3,
)


class TransferDefaults(BaseModel):
    """A checkpoint's own values for a request with controls. None leaves it to the control."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    num_video_frames_per_chunk: int | None = None
    guidance_scale: float | None = None
    control_guidance: float | None = None


class Policy(BaseModel):
    """What a policy was trained on. Most of these are defaults for requests in its domain."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    domain_name: str
    raw_action_dim: int | None = None
    action_chunk_size: int | None = None
    action_view_point: ViewPoint | None = None
    format_prompt_as_json: bool | None = None
    size: str | None = None
    fps: float | None = None
    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    guidance_interval: tuple[float, float] | None = None
    flow_shift: float | None = None
    takes_state: bool = False
    """Whether it starts from the robot's state, which a request must then give."""
    view_description: str = ""
    """Says how its cameras are tiled. It follows the prompt's sentence for its view point."""

    @model_validator(mode="after")
    def _suits_a_request(self) -> Self:
        try:
            parse_fields(self.request_fields | {"action_mode": "policy"})
        except InvalidRequest as error:
            raise ValueError(error.message) from None
        return self

    @property
    def request_fields(self) -> dict[str, Any]:
        return self.model_dump(exclude={"takes_state", "view_description"}, exclude_none=True)

    @property
    def drives_droid(self) -> bool:
        """Whether it takes and gives DROID's joint positions, as OpenPI's clients expect."""
        return self.takes_state and (self.domain_name, self.raw_action_dim) == ("droid_lerobot", 8)


class Capacity(BaseModel):
    """The memory that each rank of a replica has for one job, in bytes. See `admission.py`."""

    model_config = ConfigDict(frozen=True)

    replica: str
    """Describes the replica in messages, such as `1 x NVIDIA H100`."""
    memory: int
    reserved: int
    """The part of `memory` that weights and caches take."""
    bytes_per_token: float
    """Denoising needs this much for each video token."""
    bytes_per_pixel: float
    """Decoding needs this much for each pixel of one frame."""
    fp8_factor: float = 1
    """Denoising with `speedup: fp8` needs this many times as much."""
    bytes_per_stored_token: int = 0
    """A causal model's history needs this much for each token in its window."""
    fp8_weights: int = 0
    """A causal job with `speedup: fp8` needs this much for its rounded copy of the weights."""
    bytes_per_camera_pixel: float = 0
    """Each camera of a causal job after the first needs this much a pixel, for the VAE's states."""

    @property
    def free(self) -> int:
        return max(self.memory - self.reserved, 0)


class Adapter(BaseModel):
    """A LoRA adapter that a pool's workers were given."""

    model_config = ConfigDict(frozen=True)

    name: str
    sha256: str
    """Identifies its tensors and their alphas, however they are named and wherever they are."""
    parameters: int
    """About how many values it keeps on each GPU."""
    path: str = Field("", exclude=True)
    """Where this worker has it. That is not stored with the pool, since workers may differ."""


class ModelCard(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    """A hub id, a folder, `demo` or `random:SHAPE`."""
    served_names: tuple[str, ...] = ()
    """Other names by which requests may ask for it."""
    revision: str | None = None
    """The hub commit that is served, which is that of `base` if there is one."""
    fingerprint: str | None = None
    """Identifies the contents of `demo`, or of a model in a folder, wherever that is mounted."""
    base: str | None = None
    """For a fine-tune that NVIDIA's framework exported, the model that has its other parts."""
    architecture: Architecture
    adapters: tuple[Adapter, ...] = ()
    defaults: Defaults = Defaults()
    image_defaults: Defaults = IMAGE_DEFAULTS
    transfer_defaults: TransferDefaults = TransferDefaults()
    vocabulary: tuple[str, ...] = ()
    """The words that a miniature model knows. A real model has none listed."""
    task: Literal["text2image", "image2video"] | None = None
    """The only task that the checkpoint was trained for."""
    policy: Policy | None = None
    """Set if the checkpoint was trained to drive a robot."""
    domains: dict[Annotated[str, Field(pattern=DOMAIN_PATTERN)], Domain] = {}
    """The domains that the checkpoint declares. They go before the published ones."""
    use_system_prompt: bool = False
    """Whether the checkpoint wants a system prompt in every mode."""
    speedup: Speedups = "none"
    """The approximations that the operator chose for requests that name none."""
    negative_prompt: str = ""
    """The operator's negative prompt for requests that have none."""
    action_stats: ActionStats | dict[str, ActionStats] | None = None
    """The statistics that the checkpoint was trained with, for all domains or by domain name."""
    guardrails: bool = False
    """Whether prompts and frames are checked."""
    guardrails_required: bool = False
    """Whether a request may not opt out."""
    capacity: Capacity | None = None
    """On a pool's card, the memory of the largest replica that the pool has had."""

    @property
    def all_domains(self) -> dict[str, Domain]:
        return self.domains if self.architecture.causal else DOMAINS | self.domains

    def answers_to(self, model: str) -> bool:
        return model == self.name or model in self.served_names

    def for_probes(self) -> Self:
        """Return the card for warm-ups and self-tests, which accepts their plain, exact clips."""
        plain = {"task": None, "speedup": "none", "negative_prompt": ""}
        rig = self.architecture.rig  # It stays without its cameras, since it has weights to load.
        no_cameras = rig.model_copy(update={"cameras": (), "rows": ()}) if rig else None
        architecture = self.architecture.model_copy(update={"causal": None, "rig": no_cameras})
        return self.model_copy(update=plain | {"architecture": architecture})

    def in_fp8(self) -> Self:
        """Return the card of this model's FP8 release."""
        architecture = self.architecture.model_copy(update={"fp8": StepPolicy()})
        return self.model_copy(update={"architecture": architecture})
