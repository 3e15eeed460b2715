"""The size of a causal job's history: the finished frames that its passes attend to."""

from typing import NamedTuple, Self

from .architecture import Architecture
from .chunks import rounded_up
from .recipe import Recipe


class Window(NamedTuple):
    """The history of one camera. All counts of frames are of latent frames."""

    frames: int
    """The length of the whole clip."""
    kept: int
    """The most finished frames that a pass sees."""
    sinks: int
    """How many of those are the clip's first. The others are the newest."""
    frame_tokens: int
    """The tokens of a stored frame, with those of its control or its actions."""
    chunk_frames: int
    storing_passes: int
    """How many times each chunk passes the transformer only to be stored."""

    @classmethod
    def of(cls, model: Architecture, recipe: Recipe) -> Self:
        stride = model.vae.scale_factor_temporal
        frames = model.latent_shape(0, 0, rounded_up(model, recipe.num_frames))[0]
        kept = min(recipe.kv_cache_inference_size or frames, frames) - 1
        videos = 1 + recipe.controls_a_camera
        tokens = videos * model.video_tokens(recipe.width, recipe.height, 1)
        return cls(
            frames=frames,
            kept=kept,
            sinks=min(recipe.attention_sink_size or 0, kept),
            frame_tokens=tokens + (stride if recipe.actions else 0),
            chunk_frames=recipe.chunk_shape[2] // stride,
            storing_passes=videos,
        )

    @property
    def tokens(self) -> int:
        """The most tokens that a pass sees besides the text's, with its own."""
        return (self.kept + self.chunk_frames) * self.frame_tokens

    @property
    def mean_tokens(self) -> int:
        """The stored tokens that a pass sees, on average over the clip."""
        while_filling = self.kept * (self.kept - 1) // 2
        once_full = self.kept * (self.frames - self.kept)
        return (while_filling + once_full) * self.frame_tokens // self.frames
