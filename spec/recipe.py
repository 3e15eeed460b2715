"""A resolved request: every value that decides the clip, and nothing left to default."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from .request import Schedule, Speedup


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
    """How many frames of the input it takes to encode those."""
    sound_samples: int
    """0 for a silent clip."""
    guardrails: bool
    speedup: Speedup
    crf: int
    lossless: bool
    warnings: tuple[str, ...] = ()

    @property
    def is_image(self) -> bool:
        return self.num_frames == 1

    @property
    def guided(self) -> bool:
        return self.guidance_scale > 1

    def guides_at(self, timestep: float) -> bool:
        low, high = self.guidance_interval or (timestep, timestep)
        return self.guided and low <= timestep <= high
