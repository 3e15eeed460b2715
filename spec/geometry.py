"""How the pixels and frames of a job's input map to those of its clip."""

from typing import Self

from .base import View
from .recipe import Recipe


class Geometry(View):
    """The point (x, y) of the input is at (x * scale + offset) in the clip, for each axis.

    Coordinates count from the top left corner of the picture as a player shows it.
    """

    input_size: tuple[int, int]
    """The width and height of the input, or else of the first control."""
    scale: tuple[float, float]
    offset: tuple[float, float]
    input_fps: float | None
    """Frame n of the clip shows the input at n / `input_fps` seconds. If null, it shows frame n."""

    @classmethod
    def of(cls, recipe: Recipe) -> Self | None:
        """Return the mapping, or None for a job that has no picture to start from."""
        if recipe.input_size is None or recipe.observation:
            return None
        width, height = recipe.input_size
        scale, offset, fps = (1.0, 1.0), (0.0, 0.0), recipe.input_fps
        if recipe.match_input:
            fps = None
        elif recipe.actions:
            scale = recipe.actions.picture[0] / width, recipe.actions.picture[1] / height
        elif recipe.is_stretched:
            scale = recipe.width / width, recipe.height / height
        else:
            cover = max(recipe.width / width, recipe.height / height)
            scale = cover, cover
            offset = (recipe.width - cover * width) / 2, (recipe.height - cover * height) / 2
        return cls(input_size=recipe.input_size, scale=scale, offset=offset, input_fps=fps)
