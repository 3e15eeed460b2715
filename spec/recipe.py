"""A resolved request: every value that decides the clip, and nothing left to default."""

import math
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from .actions import ActionMode, ActionStats
from .controls import Hint, Preset, input_name
from .frames import Conversion
from .mosaic import Mosaic
from .request import Schedule
from .sizes import Fit
from .speedups import Speedups, approximations
from .views import view_input_name

RECIPE_VERSION = 1
"""The format of recipes. Raise it when a stored one would not load, or would make another clip."""
STATE_VERSION = 1
"""The format of saved states. Raise it when a stored one would not load, or changes meaning."""
KEPT, KEEP_MASK = "kept", "keep_mask"
"""The names of the inputs that hold the frames to keep parts of, and which parts those are."""

# A causal chunk takes a fraction of a second, which is too little for a file and a row of its own.
_CAUSAL_CHUNKS_A_STATE = 16
# Releases 1 and 2 had NVIDIA's first blur presets, which it has since put in order.
_EARLIER_BLURS: dict[Preset, Preset] = {
    "very_low": "low",
    "low": "very_low",
    "high": "very_high",
    "very_high": "high",
}


class Input(NamedTuple):
    """The frames that a job reads from one upload."""

    upload: str
    size: tuple[int, int]
    fit: Fit
    frames: int
    """How many frames a chunk gets."""
    keep: Literal["first", "last"]
    follows_clip: bool = False
    """Whether each chunk gets the frames at its place in the clip, or only the first gets any."""
    fps: float | None = None
    """The rate at which a video is sampled. None takes its frames as they are stored."""
    whole: bool = False
    """Whether the picture is stretched to `size`, and not cropped."""
    conversion: Conversion | None = None
    depth_range: tuple[float, float] | None = None


class Chunk(NamedTuple):
    """One generation of a job. A long job is a chain of them, each starting from the last's end."""

    number: int
    seed: int | None
    """None if its noise continues from that of the chunk before."""
    start: int
    """The frame of the clip at which it starts."""
    overlap: int
    """How many of its first frames repeat the end of the chunk before, and so are dropped."""
    length: int
    """How many of its frames, the overlap included, are within the clip. Any others are dropped."""


class ActionRecipe(BaseModel):
    model_config = ConfigDict(frozen=True)

    mode: ActionMode
    domain_name: str
    domain_id: int
    width: int
    """How many values an action has."""
    given: list[list[float]] | None
    """The actions of all chunks, in the request's units. None if they are to be predicted."""
    stats: ActionStats | None
    canvas: tuple[int, int]
    """The width and height to which frames are padded before they are encoded."""
    picture: tuple[int, int]
    """The width and height of the input on that canvas."""
    state: list[float] | None = None
    """The robot's state at the first frame, in the request's units."""
    domain_ids: tuple[int, ...] | None = None
    """The domain of each action, if they are not all in `domain_id`."""

    def in_model_units(self, rows: list[list[float]]) -> list[list[float]]:
        return self.stats.normalize(rows) if self.stats else rows

    def domain_of(self, row: int) -> int:
        return self.domain_ids[row] if self.domain_ids else self.domain_id

    def unified(self, row: int) -> list[float]:
        """Return one of the given actions in Sim-Bimanual's units."""
        assert self.given
        values = self.given[row]
        return self.stats.compress(values, self.domain_of(row)) if self.stats else values


class AdapterRecipe(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    scale: float
    sha256: str


class ControlRecipe(BaseModel):
    model_config = ConfigDict(frozen=True)

    hint: Hint
    input: str
    weight: float
    """The weights of a job's controls sum to 1."""
    preset: Preset | None
    """How the control is derived from `input`, or None if that is the control itself."""
    conversion: Conversion | None = None
    """What the file's values are, or None if it is a picture that the model takes as it is."""
    depth_range: tuple[float, float] | None = None

    @property
    def name(self) -> str:
        return input_name(self.hint)

    @property
    def fit(self) -> Fit:
        if self.preset:
            return "scene"
        return "levels" if self.hint in ("depth", "seg") else "control"


class TransferRecipe(BaseModel):
    model_config = ConfigDict(frozen=True)

    controls: tuple[ControlRecipe, ...]
    guidance: float
    guidance_interval: tuple[float, float] | None
    keep_mask: str | None = None
    """The upload that is white where the clip keeps the input."""

    def guidance_at(self, timestep: float) -> float:
        low, high = self.guidance_interval or (timestep, timestep)
        return self.guidance if low <= timestep <= high else 1


class ViewRecipe(BaseModel):
    """One camera of a job with `views`."""

    model_config = ConfigDict(frozen=True)

    camera: str
    caption: str
    """What the request says that it sees."""
    prompt: str
    """The final text, which holds the caption."""
    control: str
    input: str | None


class Texts(NamedTuple):
    """A job's final prompts, templates included."""

    prompt: str
    negative_prompt: str
    system_prompt: str | None


class ResolvedClip(NamedTuple):
    """The fields of a `Recipe` that a plain clip, a transfer and a rollout each resolve apart."""

    texts: Texts
    width: int
    height: int
    num_frames: int
    chunk_frames: int | None
    chunk_overlap: int
    input_frames: int
    given_latent_frames: tuple[int, ...]
    sound_samples: int = 0
    actions: ActionRecipe | None = None
    transfer: TransferRecipe | None = None
    views: tuple[ViewRecipe, ...] = ()
    warnings: tuple[str, ...] = ()


class Recipe(BaseModel):
    """Everything that decides a clip.

    A field that is added later needs a default, which must be what the stored recipes without it
    mean.
    """

    model_config = ConfigDict(frozen=True)

    prompt: str
    """The final text, templates included. It is empty with `views`, which have their own."""
    negative_prompt: str
    system_prompt: str | None
    max_sequence_length: int | None
    width: int
    height: int
    num_frames: int
    fps: float
    num_inference_steps: int
    guidance_scale: float
    guidance_interval: tuple[float, float] | None
    schedule: Schedule
    flow_shift: float
    seed: int
    input: str | None
    condition_frame_indexes_vision: tuple[int, ...]
    """The latent frames that are given, not generated."""
    condition_video_keep: Literal["first", "last"]
    input_frames: int
    """The number of the input's frames from which those latent frames are encoded."""
    sound_samples: int
    """The length of the sound, or 0 for a silent clip."""
    guardrails: bool
    speedup: Speedups
    crf: int
    lossless: bool
    attention_tolerance: float | None = None
    """Set if and only if attention is sparse."""
    chunk_frames: int | None = None
    """The frames that each chunk generates, or None if the clip is made in one piece."""
    chunk_overlap: int = 0
    actions: ActionRecipe | None = None
    lora: AdapterRecipe | None = None
    transfer: TransferRecipe | None = None
    input_fps: float | None = None
    """The rate at which its videos are sampled. None takes their frames as they are stored."""
    input_size: tuple[int, int] | None = None
    """The width and height of the input, or else of the first control."""
    match_input: bool = False
    """Whether the clip is made from that whole picture, and stored at its size."""
    kv_cache_inference_size: int | None = None
    """The window in latent frames, or 0 for all of them. Set if and only if the model is causal."""
    attention_sink_size: int | None = None
    views: tuple[ViewRecipe, ...] = ()
    """The cameras that are made together. Sizes and lengths are then those of one camera, the
    given frames those of each that has an input, and `transfer` has only the guidance."""
    release: int = 2
    """The release whose clip it makes."""
    warnings: tuple[str, ...] = ()
    version: int = RECIPE_VERSION

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.width, self.height, self.num_frames

    @property
    def output_size(self) -> tuple[int, int]:
        """The width and height of the stored clip, or of each camera's."""
        if self.match_input and self.input_size:
            return self.input_size
        return self.width, self.height

    @property
    def video_size(self) -> tuple[int, int]:
        """The width and height of the artifact `video`, which shows any cameras side by side."""
        return Mosaic.of(self.cameras, self.output_size).size

    @property
    def cameras(self) -> int:
        return len(self.views) or 1

    @property
    def prompts(self) -> tuple[str, ...]:
        """The final text of each camera."""
        return tuple(view.prompt for view in self.views) or (self.prompt,)

    @property
    def controls_a_camera(self) -> int:
        return 1 if self.views else len(self.controls)

    @property
    def input_parts(self) -> int:
        """In how many parts a chunk's inputs reach the ranks.

        The whole clips of several cameras take gigabytes, so each goes alone.
        """
        return len(self.inputs) if self.views and not self.is_causal else 1

    @property
    def chunk_shape(self) -> tuple[int, int, int]:
        """The shape of one generation, which decides the job's memory and the time of a step."""
        return self.width, self.height, self.chunk_frames or self.num_frames

    @property
    def is_causal(self) -> bool:
        return self.kv_cache_inference_size is not None

    @property
    def is_stretched(self) -> bool:
        """Whether the model gets the input's whole picture, whatever its shape."""
        return self.match_input or (self.is_causal and not self.views)

    @property
    def chunks_per_state(self) -> int:
        """How many chunks one saved state holds at most."""
        return _CAUSAL_CHUNKS_A_STATE if self.is_causal else 1

    @property
    def num_chunks(self) -> int:
        if self.is_causal:
            return 1 + math.ceil((self.num_frames - self._causal_end(0)) / self._chunk_stride)
        return max(math.ceil((self.num_frames - self.chunk_overlap) / self._chunk_stride), 1)

    @property
    def steps(self) -> int:
        """The denoising steps of all chunks together."""
        return self.num_chunks * self.num_inference_steps

    def chunk(self, number: int) -> Chunk:
        if self.is_causal:
            start = self._causal_end(number - 1) if number else 0
            length = min(self._causal_end(number), self.num_frames) - start
            return Chunk(number, self.seed, start, 0, length)
        start = number * self._chunk_stride
        length = min(self.chunk_shape[2], self.num_frames - start)
        # Each chunk of a rollout is a job that a client could have sent, with the next seed.
        seed = self.seed + number if self.actions or number == 0 else None
        overlap = self.chunk_overlap if number > 0 else 0
        return Chunk(number, seed, start, overlap, length)

    @property
    def inputs(self) -> dict[str, Input]:
        """The uploads that the job reads, by the name under which the engine gets them."""
        inputs = {}
        if self.input and self.input_frames and not self.observation:
            inputs["input"] = self._first_frames(self.input)
        for control in self.controls:
            inputs[control.name] = self._following(control.input, self._fit_of(control))._replace(
                conversion=control.conversion, depth_range=control.depth_range
            )
        if self.input and self.keep_mask:
            inputs[KEPT] = self._following(self.input, "crop")
            inputs[KEEP_MASK] = self._following(self.keep_mask, "levels")._replace(
                conversion="mask"
            )
        for index, view in enumerate(self.views):
            inputs[view_input_name(index, "control")] = self._following(view.control, "control")
            if view.input:
                inputs[view_input_name(index, "input")] = self._first_frames(view.input)
        return inputs

    @property
    def references(self) -> tuple[str, ...]:
        """The input against which each camera's fidelity is measured: a scene, or a control."""
        if self.views:
            return tuple(view_input_name(index, "control") for index in range(self.cameras))
        if derived := [control for control in self.controls if control.preset]:
            return (derived[0].name,)  # The scene is measured before the control is derived.
        if self.keep_mask:
            return (KEPT,)
        return tuple(control.name for control in self.controls[:1])

    @property
    def reference_is_scene(self) -> bool:
        return bool(self.keep_mask) or any(control.preset for control in self.controls)

    @property
    def keep_mask(self) -> str | None:
        return self.transfer.keep_mask if self.transfer else None

    @property
    def controls(self) -> tuple[ControlRecipe, ...]:
        return self.transfer.controls if self.transfer else ()

    @property
    def observation(self) -> str | None:
        """The id of what a robot sent in an OpenPI call: its cameras' picture and its state."""
        return self.input if self.input and self.input.startswith("observation_") else None

    @property
    def decoded_streams(self) -> tuple[str, ...]:
        """The streams that artifacts are made from. The video is last, since it is the longest."""
        if self.actions and not self.is_causal:
            return ("actions",) if self.observation else ("actions", "video")
        return ("sound", "video") if self.sound_samples else ("video",)

    @property
    def speedups(self) -> set[str]:
        return approximations(self.speedup)

    @property
    def is_image(self) -> bool:
        return self.num_frames == 1

    @property
    def guided(self) -> bool:
        return self.guidance_scale > 1

    def guides_at(self, timestep: float) -> bool:
        low, high = self.guidance_interval or (timestep, timestep)
        return self.guided and low <= timestep <= high

    def control_weights(self, timestep: float) -> tuple[float, float]:
        """Return the weights of a transfer's two passes with the prompt: with controls, and
        without.

        They sum to the text guidance. As in vLLM-Omni, the first is the control guidance itself,
        unless that is off. Releases 1 and 2 multiplied the two, as diffusers does.
        """
        assert self.transfer
        text = self.guidance_scale if self.guides_at(timestep) else 1
        control = self.transfer.guidance_at(timestep)
        if control == 1 or self.release <= 2:
            return text * control, text * (1 - control)
        return control, text - control

    def preset_of(self, control: ControlRecipe) -> Preset:
        """Return today's name for the preset with which a control is derived."""
        assert control.preset
        if control.hint == "blur" and self.release <= 2:
            return _EARLIER_BLURS.get(control.preset, control.preset)
        return control.preset

    def _causal_end(self, number: int) -> int:
        """Return the frame after a causal chunk. The clip's first frame is a latent frame of its
        own, which is a whole chunk unless it is given."""
        return 1 + (number + self.input_frames) * self._chunk_stride

    def _fit_of(self, control: ControlRecipe) -> Fit:
        if not self.is_causal:
            return control.fit
        if control.preset:
            return "cubic_scene"
        # Blending a file's own numbers would invent classes, and depths between near and far.
        if control.hint in ("blur", "depth") and not control.conversion:
            return control.hint
        return "levels"

    def _first_frames(self, upload: str) -> Input:
        start = self._following(upload, "crop")._replace(
            frames=self.input_frames, keep=self.condition_video_keep, follows_clip=False
        )
        if self.actions is None:
            return start
        follows_clip = self.actions.mode == "inverse_dynamics"
        fit: Fit = "cubic_image" if self.is_causal else "shrink"
        return start._replace(size=self.actions.picture, fit=fit, follows_clip=follows_clip)

    def _following(self, upload: str, fit: Fit) -> Input:
        """Describe a video of which each chunk gets the frames at its place in the clip."""
        leading = self.input or next((control.input for control in self.controls), None)
        # Evening out the leading video's rate would move its frames away from their labels.
        is_frame_for_frame = self.match_input and upload == leading
        return Input(
            upload,
            size=(self.width, self.height),
            fit=fit,
            frames=self.chunk_shape[2],
            keep="first",
            follows_clip=True,
            fps=None if is_frame_for_frame else self.input_fps,
            whole=self.is_stretched,
        )

    @property
    def _chunk_stride(self) -> int:
        return self.chunk_shape[2] - self.chunk_overlap
