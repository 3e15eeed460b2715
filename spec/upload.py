"""An image or video that is stored for jobs to start from."""

from pydantic import BaseModel, ConfigDict


class Upload(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    id: str
    """Give it as a request's `input`. It starts with `image_` or `video_`."""
    bytes: int
    width: int
    """As a player shows it, after any rotation."""
    height: int
