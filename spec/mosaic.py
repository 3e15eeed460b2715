"""Where each camera lies in the video that shows a job's cameras side by side."""

import math
from typing import NamedTuple, Self

_MOST_COLUMNS = 4
# The video is only for looking at, and a job waits while it is encoded.
_MOST_PIXELS, _LONGEST_SIDE = 2560 * 1440, 2560


class Mosaic(NamedTuple):
    """A grid that is filled row by row, in the order of the request's views."""

    columns: int
    rows: int
    tile: tuple[int, int]
    """The width and height of one camera."""

    @classmethod
    def of(cls, cameras: int, size: tuple[int, int]) -> Self:
        """Arrange clips of this size, and shrink them by a whole factor if they need that."""
        rows = math.ceil(cameras / _MOST_COLUMNS)
        whole = cls(math.ceil(cameras / rows), rows, size)
        excess = max(whole.size) / _LONGEST_SIDE, math.sqrt(math.prod(whole.size) / _MOST_PIXELS)
        factor = math.ceil(max(excess))
        if cameras == 1 or factor == 1:
            return whole
        width, height = (max(side // factor // 2, 1) * 2 for side in size)
        return whole._replace(tile=(width, height))

    @property
    def size(self) -> tuple[int, int]:
        return self.columns * self.tile[0], self.rows * self.tile[1]

    def corner(self, index: int) -> tuple[int, int]:
        """Return the x and y of the top left corner of a camera."""
        row, column = divmod(index, self.columns)
        return column * self.tile[0], row * self.tile[1]
