"""What a user asks for. A field left as None takes the model's default when it is resolved."""

import difflib
import itertools
import json
import re
import secrets
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from .actions import (
    CHUNK_SIZE,
    DOMAIN_PATTERN,
    MAX_ACTIONS,
    MAX_CHUNK_SIZE,
    MAX_VALUES,
    MAX_WIDTH,
    ActionMode,
    ActionSpace,
    ActionStats,
    Row,
    ViewPoint,
)
from .controls import HINTS, Control, Hint
from .errors import InvalidRequest
from .jsontext import brief, check_json
from .sizes import ACTION_TIERS, AspectRatio, frame_size
from .speedups import Speedups, parse_speedups
from .traits import Trait
from .upload import inputs_of
from .views import (
    MAX_VIEWS,
    NO_LIDAR,
    NVIDIA_VIEW_KEYS,
    VIEW_FILES,
    CameraView,
    captions_of,
    is_blank,
    is_lidar,
    view_input_name,
    views_in,
)

RELEASE = 3
"""The number of this release. Each job stores it, and so keeps its defaults in upgrades."""
MAX_BODY_BYTES = 4 << 20
MAX_PROMPT_CHARACTERS = 100_000
MAX_METADATA_CHARACTERS = 65_536
MAX_FRAMES = 20_001
MAX_CHUNK_FRAMES = 2001
MAX_PROMPT_TOKENS = 16_384
MAX_FPS = 120
MAX_STEPS = 200
MAX_WAIT_SECONDS = 365 * 86400
POOL_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$"
# The prefix says what the file is, so that a request resolves without a database.
UPLOAD_PATTERN = r"(image|video)_[0-9a-f]{32}"
# Only the API's own OpenPI calls can have such an input, since no upload has that id.
_OBSERVATION_PATTERN = r"observation_[0-9a-f]{32}"

Priority = Literal["interactive", "normal", "bulk"]
Schedule = Literal["shifted", "checkpoint"]
Prompt = str | dict[str, Any]

# These are other servers' and NVIDIA's names for our fields. An error message suggests ours.
_OTHER_NAMES: dict[str, str] = {
    "true_cfg_scale": "guidance_scale",
    "cfg_scale": "guidance_scale",
    "guidance": "guidance_scale",
    "steps": "num_inference_steps",
    "num_steps": "num_inference_steps",
    "shift": "flow_shift",
    "width": "size",
    "height": "size",
    "resolution": "size",
    "seconds": "num_frames",
    "duration": "num_frames",
    "image": "input",
    "video": "input",
    "input_reference": "input",
    "enable_sound": "generate_sound",
    "image_size": "size",
    "view_point": "action_view_point",
    "domain_id": "domain_name",
    "frames": "num_frames",
    "negative": "negative_prompt",
    "callback_url": "webhook_url",
    "webhook": "webhook_url",
    **dict.fromkeys(map(str, HINTS), "controls"),
    "multiview": "views",
    "cameras": "views",
}
_OTHER_NAMES_IN_VIEWS = NVIDIA_VIEW_KEYS | {
    **dict.fromkeys(("caption", "caption_path", "prompt_path"), "prompt"),
    "wsm": "control",
    "image": "input",
}
_NOT_WITH_VIEWS = {
    "input": "give each view its own input",
    "controls": "give each view its own control",
    "keep_mask": "leave it out",
    "action_mode": "leave one of them out",
    "upsample_prompt": "write each camera's caption yourself",
}
_NOT_AN_UPLOAD = "is not an upload's id; send the file to POST /uploads first"
_MISSPELLING_SIMILARITY = 0.8
# These are words in their own right, which differ from a field's name by a letter or two.
_NOT_MISSPELLINGS = {"speed", "speeds", "mode", "loop", "fraction", "traction"}


class _PlainError(ValueError):
    """A validator's refusal that names its own field, and is shown as it is."""


def _refuse_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("is not a number")
    return value


_NUMBER = BeforeValidator(_refuse_boolean)
# The request's schema is copied into OpenAPI's document, where a reference would not resolve.
_INLINE_STATS = WithJsonSchema({"anyOf": [ActionStats.model_json_schema(), {"const": "none"}]})
_INLINE_CONTROLS = WithJsonSchema(
    {
        "type": "object",
        "properties": dict.fromkeys(HINTS, Control.model_json_schema()),
        "additionalProperties": False,
        "minProperties": 1,
    }
)
_INLINE_VIEWS = WithJsonSchema(
    {"type": "array", "items": CameraView.model_json_schema(), "minItems": 1, "maxItems": MAX_VIEWS}
)
FrameCount = Annotated[int, Field(ge=0, le=MAX_CHUNK_FRAMES), _NUMBER]
# NVIDIA ends an interval at 1001 to include the first step.
Timestep = Annotated[float, Field(ge=0, le=1001), _NUMBER]
LatentFrame = Annotated[int, Field(ge=0, le=500), _NUMBER]
ClipFrames = Annotated[int, Field(ge=1, le=MAX_FRAMES), _NUMBER]
FrameRate = Annotated[float, Field(ge=1, le=MAX_FPS), _NUMBER]
StepCount = Annotated[int, Field(ge=1, le=MAX_STEPS), _NUMBER]
GuidanceScale = Annotated[float, Field(ge=0, le=20), _NUMBER]
Interval = tuple[Timestep, Timestep]
FlowShift = Annotated[float, Field(ge=0.1, le=100), _NUMBER]
Seed = Annotated[int, Field(ge=-(2**63), le=2**63 - 1), _NUMBER]
TokenCount = Annotated[int, Field(ge=1, le=MAX_PROMPT_TOKENS), _NUMBER]
LatentFrames = Annotated[tuple[LatentFrame, ...], Field(min_length=1, max_length=501)]
ChunkFrames = Annotated[int, Field(ge=2, le=MAX_CHUNK_FRAMES), _NUMBER]
ActionRows = Annotated[list[Row], Field(min_length=1, max_length=MAX_ACTIONS)]
ActionChunkSize = Annotated[int, Field(ge=4, le=MAX_CHUNK_SIZE, multiple_of=4), _NUMBER]
ChunkCount = Annotated[int, Field(ge=1, le=MAX_ACTIONS), _NUMBER]
StatsOrNone = Annotated[ActionStats | Literal["none"], _INLINE_STATS]
DomainNames = Annotated[
    tuple[Annotated[str, Field(pattern=DOMAIN_PATTERN)], ...],
    Field(min_length=1, max_length=MAX_ACTIONS),
]
WindowFrames = Annotated[int, Field(ge=0, le=MAX_FRAMES), _NUMBER]
ActionWidth = Annotated[int, Field(ge=1, le=MAX_WIDTH), _NUMBER]
Tolerance = Annotated[float, Field(gt=0, lt=1), _NUMBER]
ModelName = Annotated[str, Field(min_length=1, max_length=512)]
PoolName = Annotated[str, Field(pattern=POOL_PATTERN)]
WaitSeconds = Annotated[float, Field(gt=0, le=MAX_WAIT_SECONDS), _NUMBER]
WebhookUrl = Annotated[str, Field(max_length=2048)]


class Lora(BaseModel):
    """One of the adapters that the pool's workers were given with `--lora NAME=PATH`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    name: Annotated[str, Field(pattern=POOL_PATTERN)]
    scale: Annotated[float, Field(ge=-10, le=10), _NUMBER] = 1.0


class JobRequest(BaseModel):
    """One clip to generate. Only `prompt` is required, unless `views` have their own."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        json_schema_extra={"examples": [{"prompt": "A robot arm stacks three wooden blocks"}]},
    )

    prompt: Annotated[Prompt, Trait.CONTENT, Trait.SHOWN_TO_UPSAMPLER, Trait.NO_REQUEST_FLAG]
    """What to generate: text, or one of Cosmos's structured prompts as a JSON object or string."""
    negative_prompt: Annotated[Prompt, Trait.CONTENT] = ""
    """What the clip should avoid, as text or a JSON object. The default is the pool's, if any."""
    upsample_prompt: Annotated[bool, Trait.EDITS_PROMPT] = False
    """Have the server's language model turn a short prompt into a structured one first."""
    size: str | None = None
    """The frame size: `WxH` in multiples of 16, or `256p`, `480p` or `720p`.

    With `action_mode` it is one of those tiers or `704p`, and the frames keep the input's shape.
    """
    aspect_ratio: Annotated[AspectRatio | None, Trait.IGNORED_WITH_ACTIONS] = None
    """The shape of a `256p`, `480p` or `720p` frame. The default is the input's, or 16:9."""
    num_frames: Annotated[ClipFrames | None, Trait.SHOWN_TO_UPSAMPLER] = None
    """The number of frames, rounded up to 1, 5, 9, 13 and so on. 1 makes a PNG image.

    With `controls` it is not rounded, and the default is the control's length.
    """
    fps: Annotated[
        FrameRate | None,
        Trait.SHOWN_TO_UPSAMPLER,
        Trait.SAMPLING,
    ] = None
    """Frames per second. The default is the rate of the input video or control, if there is one."""
    num_inference_steps: Annotated[StepCount | None, Trait.SAMPLING] = None
    """The number of denoising steps."""
    guidance_scale: Annotated[GuidanceScale | None, Trait.SAMPLING] = None
    """How closely to follow the prompt. 1 or less turns guidance off, which halves the work."""
    guidance_interval: Annotated[Interval | None, Trait.SAMPLING] = None
    """Apply guidance only at timesteps from the first value to the second, both included."""
    flow_shift: Annotated[FlowShift | None, Trait.SAMPLING] = None
    """How far the `shifted` schedule leans towards high noise."""
    schedule: Annotated[Schedule, Trait.SAMPLING] = "shifted"
    """The noise schedule: `shifted` as in vLLM-Omni, or the `checkpoint`'s own as in diffusers."""
    seed: Annotated[
        Seed | None,
        Trait.CONTENT,
        Trait.SAMPLING,
    ] = None
    """The random seed. If it is left out, one is drawn at submission."""
    use_system_prompt: bool | None = None
    """Put a system prompt before both prompts. It is on with an input video or `system_prompt`."""
    system_prompt: str | None = None
    """The system prompt to use instead of Cosmos's own."""
    use_resolution_template: Annotated[
        bool, Trait.IGNORED_WITH_ACTIONS, Trait.ON_IN_SOME_MODES, Trait.EDITS_PROMPT
    ] = False
    """Append a sentence to the prompt that states the frame size."""
    use_duration_template: Annotated[
        bool, Trait.IGNORED_WITH_ACTIONS, Trait.ON_IN_SOME_MODES, Trait.EDITS_PROMPT
    ] = False
    """Append a sentence to the prompt that states the length and frame rate."""
    negative_metadata_mode: Literal["inverse", "same", "none"] = "inverse"
    """How the negative prompt gets the templates' sentences: negated, unchanged or not at all."""
    max_sequence_length: Annotated[TokenCount | None, Trait.SAMPLING] = None
    """Cut a longer prompt to this many tokens. By default nothing is cut."""
    input: Annotated[str | None, Trait.SHOWN_TO_UPSAMPLER] = None
    """An image that starts the clip, or a video to continue: an id from `POST /uploads`, or an
    http(s) or `data:` URL, which the server replaces with such an id."""
    condition_frame_indexes_vision: Annotated[
        LatentFrames | None,
        Trait.IGNORED_WITH_ACTIONS,
    ] = None
    """The latent frames that an input video fills. The default, `[0, 1]`, takes five frames."""
    condition_video_keep: Annotated[Literal["first", "last"], Trait.SHOWN_TO_UPSAMPLER] = "first"
    """Whether to take the first or the last frames of an input video."""
    generate_sound: bool = False
    """Add a soundtrack, made together with the picture."""
    sound_duration: Annotated[float, Field(gt=0, le=120), _NUMBER] | None = None
    """The seconds of sound. The default is the clip's length."""
    num_video_frames_per_chunk: Annotated[ChunkFrames | None, Trait.IGNORED_WITH_ACTIONS] = None
    """Make a longer clip as a chain of chunks of this length. With `controls` the default is 93."""
    num_conditional_frames: Annotated[FrameCount | None, Trait.IGNORED_WITH_ACTIONS] = None
    """How many of a chunk's last frames the next one starts from: 5, or 1 with `controls`."""
    controls: Annotated[dict[Hint, Control], Field(min_length=1), _INLINE_CONTROLS] | None = None
    """Videos that the clip follows frame by frame, by kind: `edge`, `blur`, `depth`, `seg` or
    `wsm`. Each is an object with `input`, `weight`, `preset`, `format` and `range`."""
    control_guidance: Annotated[GuidanceScale | None, Trait.NEEDS_CONTROLS] = None
    """How closely to follow the controls. 1 turns this guidance off, which saves a pass."""
    control_guidance_interval: Annotated[Interval | None, Trait.NEEDS_CONTROLS] = None
    """Apply control guidance only at timesteps from the first value to the second."""
    emphasize_control_in_prompt: Annotated[
        bool | None, Trait.NEEDS_CONTROLS, Trait.ON_IN_SOME_MODES
    ] = None
    """Append a sentence to the prompt that names the controls. The default is on."""
    num_first_chunk_conditional_frames: Annotated[FrameCount | None, Trait.NEEDS_CONTROLS] = None
    """With `controls`, how many of the first frames of `input` start the clip. The default is 0."""
    match_input: Annotated[bool, Trait.ON_IN_SOME_MODES, Trait.SAMPLING] = False
    """Make the clip from the input's whole picture, and return it at that size and rate."""
    keep_mask: Annotated[str | None, Trait.NEEDS_CONTROLS] = None
    """With `controls`, an image or a video like `input`. Where it is white, the input is kept."""
    views: Annotated[tuple[CameraView, ...], _INLINE_VIEWS] | None = None
    """The cameras to make together, for a model with several. Each is an object with `camera`,
    `prompt`, `control` and `input`."""
    action_mode: ActionMode | None = None
    """`forward_dynamics` makes video from actions, `inverse_dynamics` actions from video, and
    `policy` both. Each needs `input` and `domain_name`."""
    domain_name: Annotated[str | None, Trait.NEEDS_ACTION_MODE] = None
    """The robot or vehicle that acts, such as `av`, `umi` or `droid_lerobot`."""
    action: Annotated[ActionRows | None, Trait.NEEDS_ACTION_MODE, Trait.READ_FROM_FILE] = None
    """For `forward_dynamics`, a list of rows: one action for each frame after the first."""
    action_chunk_size: Annotated[
        ActionChunkSize | None,
        Trait.NEEDS_ACTION_MODE,
    ] = None
    """How many actions the model handles at a time. The default is the policy's, or 16."""
    num_chunks: Annotated[ChunkCount | None, Trait.NEEDS_ACTION_MODE] = None
    """The chunks to chain. The default covers all of the actions or the video, or is 1."""
    action_view_point: Annotated[ViewPoint | None, Trait.NEEDS_ACTION_MODE] = None
    """Where the camera is: `ego_view`, the default, `third_person_view`, `wrist_view` or
    `concat_view`."""
    action_stats: Annotated[StatsOrNone | None, Trait.NEEDS_ACTION_MODE, Trait.READ_FROM_FILE] = (
        None
    )
    """`q01` and `q99` of each column. With them, actions go in and come out in real units.

    The default is the checkpoint's. With `none`, actions reach the model as they are, unchecked.
    """
    raw_action_dim: Annotated[ActionWidth | None, Trait.NEEDS_ACTION_MODE] = None
    """The values in one action, for a domain that has several forms, such as `libero`."""
    state: Annotated[Row | None, Trait.NEEDS_ACTION_MODE] = None
    """The robot's present state, for a policy that takes one. It has the form of one action."""
    format_prompt_as_json: Annotated[
        bool | None, Trait.NEEDS_ACTION_MODE, Trait.ON_IN_SOME_MODES
    ] = None
    """With `action_mode`, wrap the prompt in a JSON caption. The default is on."""
    domain_names: Annotated[DomainNames | None, Trait.NEEDS_ACTION_MODE, Trait.CAUSAL_ONLY] = None
    """For Sim-Bimanual, a domain for each row of `action`, in place of `domain_name`."""
    action_space: Annotated[ActionSpace | None, Trait.NEEDS_ACTION_MODE, Trait.CAUSAL_ONLY] = None
    """For Sim-Bimanual, `normalized_unified_v1` says that `action` is normalised already."""
    kv_cache_inference_size: Annotated[WindowFrames | None, Trait.SAMPLING, Trait.CAUSAL_ONLY] = (
        None
    )
    """A causal model's window, in latent frames. The default is the checkpoint's; 0 keeps all."""
    attention_sink_size: Annotated[WindowFrames | None, Trait.SAMPLING, Trait.CAUSAL_ONLY] = None
    """How many of the clip's first latent frames stay in that window."""
    lora: Annotated[Lora, WithJsonSchema(Lora.model_json_schema())] | None = None
    """The `name` of one of the pool's adapters, and a `scale`, which is 1 by default."""
    guardrails: Annotated[bool | None, Trait.NO_REQUEST_FLAG] = None
    """Whether to screen the prompt and the frames. The default is the pool's policy."""
    speedup: Annotated[Speedups, Trait.SAMPLING] = "none"
    """The approximations to use: one name or a list. `none` is exact."""
    attention_tolerance: Annotated[Tolerance | None, Trait.SAMPLING] = None
    """The share of its attention that a layer may lose under `sparse`. The default is 0.05."""
    crf: Annotated[int, Field(ge=0, le=51), _NUMBER, Trait.SAMPLING] = 18
    """The H.264 quality. A lower value gives a better picture and a larger file."""
    lossless: Annotated[bool, Trait.SAMPLING] = False
    """Encode losslessly, as RGB H.264 that decodes to exactly the generated pixels."""
    as_release: Annotated[int, Field(ge=1, le=RELEASE), _NUMBER] | None = None
    """Make the clip that this release of reelq made, with its defaults and its faults."""
    model: Annotated[ModelName | None, Trait.BATCH_WIDE, Trait.DELIVERY] = None
    """Run in a pool that serves this model."""
    pool: Annotated[PoolName | None, Trait.BATCH_WIDE, Trait.DELIVERY] = None
    """The pool of workers to run in. The default is `default`, unless `model` picks another."""
    priority: Annotated[Priority, Trait.BATCH_WIDE, Trait.DELIVERY] = "normal"
    """`interactive` runs first and `bulk` last."""
    expires_after: Annotated[WaitSeconds | None, Trait.DELIVERY, Trait.SINGLE_JOB_ONLY] = None
    """The seconds within which the job must start. Otherwise it fails with the code `expired`."""
    webhook_url: Annotated[WebhookUrl | None, Trait.BATCH_WIDE, Trait.DELIVERY] = None
    """A URL that gets a signed POST when the job ends."""
    metadata: Annotated[dict[str, Any] | None, Trait.CONTENT, Trait.DELIVERY] = None
    """Any JSON object of your own. It is returned with the job, unchanged."""

    @model_validator(mode="before")
    @classmethod
    def _drop_unused_actions(cls, values: Any) -> Any:
        return without_unused_actions(values) if isinstance(values, dict) else values

    @model_validator(mode="before")
    @classmethod
    def _views_stand_in_for_prompt(cls, values: Any) -> Any:
        needs_prompt = cls.model_fields["prompt"].is_required()
        if needs_prompt and isinstance(values, dict) and values.get("views") is not None:
            return {"prompt": ""} | values
        return values

    @field_validator("views", mode="before")
    @classmethod
    def _views_are_cameras(cls, value: object) -> object:
        if value is not None and not (isinstance(value, list | tuple) and value):
            raise ValueError('is not a list like [{"camera": "...", "control": "video_..."}]')
        if value and len(value) > MAX_VIEWS:
            raise _PlainError(f"views: there are {len(value):,}; the limit is {MAX_VIEWS}")
        for index, view in views_in({"views": value}).items():
            if is_lidar(view.get("camera")):
                raise _PlainError(f"views.{index}.camera: {brief(view['camera'])}: {NO_LIDAR}")
            if not isinstance(view.get("prompt"), str | dict | None):
                raise _PlainError(f"views.{index}.prompt: this is neither text nor a JSON object")
        return value

    @field_validator("action_stats", mode="before")
    @classmethod
    def _stats_or_none(cls, value: object) -> object:
        """Pick the union's member here, so that an error speaks only of the one that was meant."""
        if isinstance(value, str) and value != "none":
            raise ValueError('is neither "none" nor an object with q01 and q99')
        return value if value in (None, "none") else ActionStats.model_validate(value)

    @field_validator("prompt", "negative_prompt", mode="before")
    @classmethod
    def _text_or_object(cls, value: object) -> object:
        if not isinstance(value, str | dict):
            raise ValueError("is neither text nor a JSON object")
        return value

    @field_validator("prompt", "negative_prompt", "system_prompt")
    @classmethod
    def _prompt_fits(cls, value: Prompt | None) -> Prompt | None:
        _check_length(value, MAX_PROMPT_CHARACTERS)
        return value

    @field_validator("metadata")
    @classmethod
    def _metadata_fits(cls, value: dict[str, Any] | None) -> dict[str, Any] | None:
        _check_length(value, MAX_METADATA_CHARACTERS)
        return value

    @field_validator("guidance_interval", "control_guidance_interval")
    @classmethod
    def _ascends(cls, value: tuple[float, float] | None) -> tuple[float, float] | None:
        if value and value[0] > value[1]:
            raise ValueError("runs backwards; give the lower timestep first")
        return value

    @field_validator("speedup", mode="before")
    @classmethod
    def _speedups_combine(cls, value: object) -> object:
        return parse_speedups(value)

    @field_validator("input")
    @classmethod
    def _is_upload(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(
            f"{UPLOAD_PATTERN}|{_OBSERVATION_PATTERN}", value
        ):
            raise ValueError(_NOT_AN_UPLOAD)
        return value

    @field_validator("keep_mask")
    @classmethod
    def _mask_is_upload(cls, value: str | None) -> str | None:
        if value is not None and not re.fullmatch(UPLOAD_PATTERN, value):
            raise ValueError(_NOT_AN_UPLOAD)
        return value

    @field_validator("lora", mode="before")
    @classmethod
    def _names_an_adapter(cls, value: object) -> object:
        is_object = isinstance(value, dict) and value.keys() <= Lora.model_fields.keys()
        if not (is_object or isinstance(value, Lora | None)):
            raise ValueError(
                'is not like {"name": "...", "scale": 1}. GET /v1/models lists the names; only a '
                "worker's --lora NAME=PATH takes a path"
            )
        return value

    @field_validator("domain_name")
    @classmethod
    def _is_domain(cls, value: str | None) -> str | None:
        """Check only the name's form, since a checkpoint may declare domains of its own."""
        if value is None:
            return None
        name = value.strip().lower()
        if not re.fullmatch(DOMAIN_PATTERN, name):
            raise ValueError("is not a domain; GET /models lists them")
        return name

    @field_validator("action")
    @classmethod
    def _actions_fit(cls, value: list[Row] | None) -> list[Row] | None:
        count = sum(len(row) for row in value or ())
        if count > MAX_VALUES:
            raise ValueError(
                f"has {count:,} values; the limit is {MAX_VALUES:,}. Take its start with num_chunks"
            )
        return value

    @field_validator("webhook_url")
    @classmethod
    def _is_http(cls, value: str | None) -> str | None:
        if value is not None:
            try:
                url = urlsplit(value)
                usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
            except ValueError:
                usable = False
            if not usable or " " in value or not value.isprintable():
                raise ValueError("is not an http or https URL, such as https://example.com/hook")
        return value

    @model_validator(mode="after")
    def _views_fit(self) -> Self:
        if self.views is None:
            return self
        for name, remedy in _NOT_WITH_VIEWS.items():
            if getattr(self, name):
                raise ValueError(f"{name}: this cannot go with views; {remedy}")
        cameras = [view.camera for view in self.views]
        for index, view in enumerate(self.views):
            if view.camera in cameras[:index]:
                raise ValueError(
                    f"views.{index}.camera: {view.camera} is repeated; name each camera once"
                )
            _check_view(index, view)
        return self

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        """Refuse an empty prompt, unless actions stand in for it as in NVIDIA's datasets."""
        if "prompt" not in self.model_fields_set or self.action_mode:
            return self
        if self.views is None and is_blank(self.prompt):
            raise ValueError(f"prompt: {brief(self.prompt)} is empty; describe the clip")
        for index, (camera, caption) in enumerate(self.captions.items()):
            if is_blank(caption):
                raise ValueError(
                    f"views.{index}.prompt: {camera} has no caption; give it one, or give the "
                    "request a prompt for all cameras without their own"
                )
        return self

    @model_validator(mode="after")
    def _controls_are_uploads(self) -> Self:
        for hint, control in (self.controls or {}).items():
            if control.input is not None and not re.fullmatch(UPLOAD_PATTERN, control.input):
                raise ValueError(f"controls.{hint}.input: {brief(control.input)} {_NOT_AN_UPLOAD}")
        return self

    @model_validator(mode="after")
    def _can_be_upsampled(self) -> Self:
        if self.upsample_prompt and self.action_mode:
            raise ValueError("upsample_prompt: actions were trained on short prompts; leave it out")
        return self

    @model_validator(mode="after")
    def _size_exists(self) -> Self:
        if self.size is not None and not (self.action_mode and self.size in ACTION_TIERS):
            try:
                frame_size(self.size, self.aspect_ratio)
            except ValueError as error:
                raise ValueError(f"size: {brief(self.size)} {error}") from None
        return self

    @property
    def inputs(self) -> dict[str, str]:
        """The uploads that it names, by the name of each input."""
        return inputs_of(self.model_dump(include={"input", "controls", "keep_mask", "views"}))

    @property
    def captions(self) -> dict[str, Prompt]:
        """Each view's prompt, or else the request's, by camera and in the order of `views`."""
        return captions_of(self.model_dump(include={"prompt", "views"})) if self.views else {}

    @property
    def continues_video(self) -> bool:
        return self.input is not None and self.input.startswith("video_")

    @property
    def is_observation(self) -> bool:
        return self.input is not None and self.input.startswith("observation_")

    @property
    def release(self) -> int:
        return self.as_release or RELEASE

    def stored_by(self, release: int) -> Self:
        """Return the request with the defaults of the release that stored it."""
        if self.as_release or release == RELEASE:
            return self
        return self.model_copy(update={"as_release": release})

    def with_seed(self) -> Self:
        """Return the request with a seed, so that every retry gives the same clip."""
        if self.seed is not None:
            return self
        return self.model_copy(update={"seed": secrets.randbits(32)})


def fields_with(trait: Trait) -> tuple[str, ...]:
    """Return the names of the request fields that have a trait, in the order of declaration."""
    return tuple(name for name, field in JobRequest.model_fields.items() if trait in field.metadata)


ACTION_FIELDS = fields_with(Trait.NEEDS_ACTION_MODE)
TRANSFER_FIELDS = fields_with(Trait.NEEDS_CONTROLS)
CAUSAL_FIELDS = fields_with(Trait.CAUSAL_ONLY)


class _PartialRequest(JobRequest):
    prompt: Prompt = ""


def without_unused_actions(fields: dict[str, Any]) -> dict[str, Any]:
    """Shorten an `action` that is over the limits, if `num_chunks` or `num_frames` uses less."""

    def number(name: str) -> int:
        text = str(fields.get(name))
        return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else 0

    match fields.get("action"):
        case [[_, *_] as first, *_] as rows:
            most = min(MAX_ACTIONS, MAX_VALUES // len(first))
        case _:
            return fields
    chunks, size = number("num_chunks"), number("action_chunk_size")
    frames = number("num_frames")
    used = frames - 1 if frames else chunks * (size or CHUNK_SIZE)
    if not 0 < used <= most < len(rows):
        return fields
    # A policy's checkpoint may have longer chunks than usual.
    kept = max(used, min(chunks * (size or MAX_CHUNK_SIZE), most))
    return fields | {"action": rows[:kept]}


def parse_request(data: object) -> JobRequest:
    """Validate a request from outside. The error lists each bad field with value and remedy."""
    return _parse(JobRequest, data)


def parse_fields(fields: dict[str, Any]) -> JobRequest:
    """Validate some fields of a request, such as a batch's defaults, which need have no prompt."""
    return _parse(_PartialRequest, fields)


def _parse(model: type[JobRequest], data: object) -> JobRequest:
    if not isinstance(data, dict):
        raise InvalidRequest(
            f'A request is a JSON object such as {{"prompt": "..."}}, not {brief(data)}'
        )
    check_json(data)
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems = error.errors(include_url=False)[:8]
        raise InvalidRequest(". ".join(_explain(problem) for problem in problems)) from None


def nearest_field(name: str, among: Collection[str] = JobRequest.model_fields) -> str | None:
    """Return the field of which `name` is another name or a misspelling, if there is one."""
    name = name[:60].lower()
    if name in _NOT_MISSPELLINGS:
        return None
    close = difflib.get_close_matches(name, among, n=1, cutoff=_MISSPELLING_SIMILARITY)
    swapped = (field for field in among if sorted(field) == sorted(name))
    return _OTHER_NAMES.get(name) or next(itertools.chain(close, swapped), None)


def _check_view(index: int, view: CameraView) -> None:
    try:
        _check_length(view.prompt, MAX_PROMPT_CHARACTERS)
    except ValueError as error:
        raise ValueError(f"views.{index}.prompt: this {error}") from None
    for file in VIEW_FILES:
        upload = getattr(view, file)
        if upload is not None and not re.fullmatch(UPLOAD_PATTERN, upload):
            raise ValueError(f"{view_input_name(index, file)}: {brief(upload)} {_NOT_AN_UPLOAD}")


def _check_length(value: Prompt | None, limit: int) -> None:
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else value or ""
    if len(text) > limit:
        raise ValueError(f"has {len(text):,} characters; the limit is {limit:,}")


def _explain(problem: Mapping[str, Any]) -> str:
    """Word one of pydantic's errors for the user."""
    field = ".".join(str(part)[:60] for part in problem["loc"] if part != "[key]")
    value = brief(problem["input"])
    match problem["type"]:
        case "missing":
            return f"{field}: this is required"
        case "extra_forbidden" if is_lidar(problem["loc"][-1]):
            return f"{field}: {NO_LIDAR}"
        case "extra_forbidden" if problem["loc"][0] == "views":
            meant = _OTHER_NAMES_IN_VIEWS.get(problem["loc"][-1])
            known = f"a view has {', '.join(CameraView.model_fields)}"
            return f"{field}: unknown field; {f'the name here is {meant}' if meant else known}"
        case "literal_error" if is_lidar(problem["input"]):
            return f"{field}: {NO_LIDAR}"
        case "string_pattern_mismatch" if problem["loc"][0] == "views":
            return f"{field}: {value} is not a camera's name; GET /models lists them"
        case "extra_forbidden" if problem["loc"][0] == "controls" and len(problem["loc"]) > 1:
            return f"{field}: unknown field; a control has {', '.join(Control.model_fields)}"
        case "extra_forbidden":
            meant = nearest_field(field)
            remedy = f"did you mean {meant}?" if meant else "put data of your own under metadata"
            return f"{field}: unknown field; {remedy}"
        case "value_error" if not field or isinstance(problem["ctx"]["error"], _PlainError):
            return str(problem["ctx"]["error"])
        case "value_error":
            return f"{field}: {value} {problem['ctx']['error']}"
        case _:
            rule = problem["msg"].split(" ", 1)[1]  # pydantic's "Input should be ..."
            return f"{field}: {value} is not allowed; it {rule}"
