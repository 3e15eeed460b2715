"""A resolved request: every value that decides the clip, and nothing left to default."""

from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from .request import Schedule, Speedup

RECIPE_VERSION = 1
"""Raise this when a stored recipe would no longer load, or would make a different clip."""


class Input(NamedTuple):
    """The frames that a job reads from one upload."""

    upload: str
    frames: int
    keep: Literal["first", "last"]


class Recipe(BaseModel):
    model_config = ConfigDict(frozen=True)

    prompt: str
    """The final text, templates included."""
    negative_prompt: str
    system_prompt: str | None
    max_sequence_length: int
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
    speedup: Speedup
    crf: int
    lossless: bool
    warnings: tuple[str, ...] = ()
    version: int = RECIPE_VERSION

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.width, self.height, self.num_frames

    @property
    def inputs(self) -> dict[str, Input]:
        """What the job reads, by the name under which the engine gets it."""
        if self.input is None:
            return {}
        return {"input": Input(self.input, self.input_frames, self.condition_video_keep)}

    @property
    def decoded_streams(self) -> tuple[str, ...]:
        """The streams that artifacts are made from. The video is last, since it is the longest."""
        return ("sound", "video") if self.sound_samples else ("video",)

    @property
    def is_image(self) -> bool:
        return self.num_frames == 1

    @property
    def guided(self) -> bool:
        return self.guidance_scale > 1

    def guides_at(self, timestep: float) -> bool:
        low, high = self.guidance_interval or (timestep, timestep)
        return self.guided and low <= timestep <= high
