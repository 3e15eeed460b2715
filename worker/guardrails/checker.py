"""Runs NVIDIA's `cosmos-guardrail` inside rank 0. It fails closed: an error releases nothing.

Run as a program, it downloads the models and tries them, and exits with the cause if it cannot.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...spec.errors import GuardrailBlocked, GuardrailError
from . import blocklist
from .word_index import index_words


class Guardrails:
    def __init__(self, device: torch.device) -> None:
        from cosmos_guardrail import CosmosSafetyChecker

        with _loading_onto_cpu():
            self._checker = CosmosSafetyChecker()
        self._checker.to(device)
        _remember_priors(sys.modules[CosmosSafetyChecker.__module__])
        for model in self._checker.text_guardrail.models:
            # Qwen3Guard's `is_safe` answers "safe" if the method that does its work raises.
            model.is_safe = getattr(model, "extract_label_and_categories", model.is_safe)
            if hasattr(model, "censor_prompt"):
                model.censor_prompt = partial(blocklist.censor_prompt, model)
                index_words(model)
        judge = self._checker.text_guardrail.run_safety_check
        self._judge: Callable[[str], tuple[bool, str]] = lru_cache(64)(judge)
        # Run every model once, so that a broken one stops the start and does not waste a job.
        self.check_texts(["A robot stacks boxes."])
        self.check_frames(np.zeros((1, 64, 64, 3), np.uint8))

    def check_texts(self, texts: Sequence[str]) -> None:
        for text in texts:
            with _failing_closed("prompt"):
                allowed, reason = self._judge(text)
            if not allowed:
                raise GuardrailBlocked(
                    f"Input was blocked by Cosmos3 guardrails. {blocklist.explain(reason)}. "
                    "Reword the prompt"
                )

    def check_frames(self, frames: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Blurs the faces. Each frame is judged alone, so the size of a chunk does not matter."""
        with _failing_closed("frames"):
            blurred: NDArray[np.uint8] | None = self._checker.check_video_safety(frames.copy())
        if blurred is None:
            raise GuardrailBlocked("Output was blocked by Cosmos3 guardrails. Try another seed")
        return blurred


def _remember_priors(package: Any) -> None:
    """The face detector would build its prior boxes in Python again for each chunk of frames."""
    prior_box, known = package.PriorBox, dict[tuple[int, int], torch.Tensor]()

    def remembered(config: object, image_size: tuple[int, int]) -> SimpleNamespace:
        if image_size not in known:
            known.clear()
            known[image_size] = prior_box(config, image_size=image_size).forward()
        return SimpleNamespace(forward=lambda: known[image_size])

    package.PriorBox = remembered


@contextmanager
def _loading_onto_cpu() -> Iterator[None]:
    """The package would load its face detector onto GPU 0, which may be another replica's."""
    load = torch.load
    torch.load = partial(load, map_location="cpu")
    try:
        yield
    finally:
        torch.load = load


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
        Guardrails(torch.device("cpu"))
    except Exception as error:
        print(f"{type(error).__name__}: {error}")
        sys.exit(1)


if __name__ == "__main__":
    main()
