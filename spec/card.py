"""What the service knows of a model without loading it."""

from pydantic import BaseModel, ConfigDict

from .architecture import Architecture


class Defaults(BaseModel):
    """The values of request fields that are left out."""

    model_config = ConfigDict(frozen=True)

    size: str = "720p"
    num_frames: int = 189
    fps: float = 24
    num_inference_steps: int = 35
    guidance_scale: float = 6
    flow_shift: float = 10


class ModelCard(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str
    """A hub id, a folder or `random:SHAPE`."""
    revision: str | None = None
    """The hub commit that is served."""
    architecture: Architecture
    defaults: Defaults = Defaults()
    guardrails: bool = False
    """Whether prompts and frames are checked."""
