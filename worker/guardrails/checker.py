"""Runs NVIDIA's `cosmos-guardrail` inside rank 0. It fails closed: an error releases nothing.

Run as a program, it downloads the models and tries them, and exits with the cause if it cannot.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache, partial

import numpy as np
import torch
from numpy.typing import NDArray

from ...spec.errors import GuardrailBlocked, GuardrailError
from . import blocklist
from .detector import FrameByFrame, remember_priors
from .word_index import index_words


class Guardrails:
    """NVIDIA's checks on prompts and frames, with their models loaded on one device."""

    # The detector has its own stream, so the GPU decodes the next frames while it needs the CPU.
    _stream: torch.cuda.Stream | None = None

    def __init__(self, device: torch.device) -> None:
        from cosmos_guardrail import CosmosSafetyChecker

        with _loading_onto_cpu():
            self._checker = CosmosSafetyChecker()
        self._checker.to(device)
        remember_priors(sys.modules[CosmosSafetyChecker.__module__])
        if device.type == "cuda":
            self._stream = torch.cuda.Stream(device, priority=-1)
        for blurring in self._checker.video_guardrail.postprocessors:
            # The package waits for the device after each batch, so larger batches wait less.
            blurring.batch_size = 64
            blurring.net = FrameByFrame(blurring.net, device)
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
        """Raise `GuardrailBlocked` if any of the texts is not allowed."""
        for text in texts:
            with _failing_closed("prompt"):
                allowed, reason = self._judge(text)
            if not allowed:
                raise GuardrailBlocked(
                    f"Input was blocked by Cosmos3 guardrails. {blocklist.explain(reason)}. "
                    "Reword the prompt"
                )

    def check_frames(self, frames: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Return the frames with faces blurred, or raise `GuardrailBlocked`.

        Each frame is judged alone, so the size of a chunk does not matter.
        """
        with _failing_closed("frames"), self._stream or nullcontext():
            blurred: NDArray[np.uint8] | None = self._checker.check_video_safety(frames.copy())
        if blurred is None:
            raise GuardrailBlocked("Output was blocked by Cosmos3 guardrails. Try another seed")
        return blurred


@contextmanager
def _loading_onto_cpu() -> Iterator[None]:
    """Make `torch.load` use the CPU. The package would use GPU 0, which may be another
    replica's."""
    load = torch.load
    torch.load = partial(load, map_location="cpu")
    try:
        yield
    finally:
        torch.load = load


@contextmanager
def _failing_closed(subject: str) -> Iterator[None]:
    """Turn any error of a check into a `GuardrailError`, so that nothing is released."""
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
