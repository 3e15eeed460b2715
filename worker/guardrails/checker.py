"""NVIDIA's `cosmos-guardrail`, inside rank 0. Whatever goes wrong, nothing gets past it.

Run as a program, it downloads the models and tries them, and exits with the cause if it cannot.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray

from ...spec.errors import GuardrailBlocked, GuardrailError


class Guardrails:
    def __init__(self, device: torch.device) -> None:
        from cosmos_guardrail import CosmosSafetyChecker

        # It loads the face detector with no device named, which may be another replica's GPU.
        with mock.patch("torch.load", partial(torch.load, map_location="cpu")):
            self._checker = CosmosSafetyChecker()
        self._checker.to(device)
        for model in self._checker.text_guardrail.models:
            # Qwen3Guard's `is_safe` answers "safe" when this, its real work, raises.
            model.is_safe = getattr(model, "extract_label_and_categories", model.is_safe)
        self._allows: Callable[[str], bool] = lru_cache(64)(self._checker.check_text_safety)

    def check_texts(self, texts: Sequence[str]) -> None:
        with _failing_closed("prompt"):
            allowed = all(map(self._allows, texts))
        if not allowed:
            raise GuardrailBlocked("Input was blocked by Cosmos3 guardrails. Reword the prompt")

    def check_frames(self, frames: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """The frames with their faces blurred. It judges each alone, so any chunks will do."""
        with _failing_closed("frames"):
            blurred: NDArray[np.uint8] | None = self._checker.check_video_safety(frames.copy())
        if blurred is None:
            raise GuardrailBlocked("Output was blocked by Cosmos3 guardrails. Try another seed")
        return blurred


@contextmanager
def _failing_closed(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"[:300]
        raise GuardrailError(
            f"The guardrails could not check the {subject}, so nothing is released ({cause})"
        ) from error


def main() -> None:
    try:
        Guardrails(torch.device("cpu")).check_texts(["A robot stacks boxes."])
    except Exception as error:
        print(f"{type(error).__name__}: {error}")
        sys.exit(1)


if __name__ == "__main__":
    main()
