"""A resolved request: every value that decides the clip, and nothing left to default."""

from pydantic import BaseModel, ConfigDict

from .request import Schedule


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
    crf: int
    lossless: bool
    warnings: tuple[str, ...] = ()

    @property
    def guided(self) -> bool:
        return self.guidance_scale > 1

    def guides_at(self, timestep: float) -> bool:
        low, high = self.guidance_interval or (timestep, timestep)
        return self.guided and low <= timestep <= high
