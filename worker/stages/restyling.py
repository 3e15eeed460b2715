"""Puts a clip's frames back onto its input, and scores them, on their way to the encoder."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...media.fidelity import FidelityMeter
from ...media.matching import resized, with_kept_pixels
from ...media.threads import map_frames
from ...spec.fidelity import Fidelity
from ...spec.recipe import KEEP_MASK, KEPT, Recipe
from .uploads import UploadReader

Frame = NDArray[Any]
KeptPixels = tuple[Frame, Frame]
"""A frame of the input, and one of the mask that says what to keep of it."""


class Restyling:
    """The last touches of a transfer's clip or a camera's, or of any with `match_input`."""

    def __init__(self, recipe: Recipe, references: deque[Frame], uploads: UploadReader) -> None:
        self._recipe, self._references, self._uploads = recipe, references, uploads
        self._meter = FidelityMeter(is_scene=recipe.reference_is_scene)

    @property
    def fidelity(self) -> Fidelity | None:
        return self._meter.result() if self._recipe.references else None

    def finished(self, pieces: Iterable[NDArray[Any]]) -> Iterator[NDArray[Any]]:
        """Yield the frames to store for each piece of the decoded video."""
        width, height = self._recipe.output_size
        with ExitStack() as stack:
            kept = self._kept_pixels(stack)
            for piece in pieces:
                frames = piece
                if self._recipe.match_input or self._recipe.keep_mask:
                    pairs = [(frame, next(kept)) for frame in piece]
                    frames = np.stack(
                        list(map_frames(self._match, pairs, lambda _: width * height))
                    )
                yield frames
                # The encoder's own threads work on these frames meanwhile.
                if self._recipe.references:
                    self._meter.add([self._references.popleft() for _ in frames], frames)

    def _kept_pixels(self, stack: ExitStack) -> Iterator[KeptPixels | None]:
        """Read the input and the mask again, since the clip may be stored at another size."""
        recipe = self._recipe
        if not recipe.keep_mask:
            return repeat(None)
        streams = []
        for name in KEPT, KEEP_MASK:
            source = recipe.inputs[name]._replace(size=recipe.output_size)
            frames = self._uploads.frames(name, source, recipe.num_frames)
            streams.append(stack.enter_context(closing(frames)))
        return zip(streams[0], streams[1], strict=True)

    def _match(self, pair: tuple[Frame, KeptPixels | None]) -> Frame:
        generated, kept = pair
        size = self._recipe.output_size
        frame = resized(np.ascontiguousarray(generated[..., :3]), size)
        if kept is None:
            return frame
        screened = resized(generated[..., 3] * 255, size) if self._recipe.guardrails else None
        return with_kept_pixels(frame, *kept, screened)
