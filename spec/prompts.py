"""The final text of a prompt, by vLLM-Omni's rules. The sentences are those Cosmos 3 trained on."""

import json
import math
from dataclasses import dataclass
from typing import Any

from .jsontext import check_json
from .request import JobRequest, Prompt
from .sizes import nearest_ratio

# "a give prompt" is how the model learnt it.
SYSTEM_PROMPT = "You are a helpful assistant who will generate videos from a give prompt."


@dataclass(frozen=True)
class Canvas:
    width: int
    height: int
    num_frames: int
    fps: float


def positive_text(request: JobRequest, canvas: Canvas) -> str:
    if (structured := _as_object(request.prompt)) is None:
        return _append(_as_text(request.prompt), _templates(request, canvas, "is"))
    stated = {
        "duration": f"{math.floor(canvas.num_frames / canvas.fps)}s",
        "fps": float(canvas.fps),
        "resolution": {"H": canvas.height, "W": canvas.width},
    }
    if request.aspect_ratio or structured.get("aspect_ratio") is not None:
        stated["aspect_ratio"] = nearest_ratio(canvas.width, canvas.height).replace(":", ",")
    return json.dumps(structured | stated)


def negative_text(request: JobRequest, canvas: Canvas) -> str:
    verb = {"inverse": "is not", "same": "is", "none": None}[request.negative_metadata_mode]
    sentences = _templates(request, canvas, verb) if verb else []
    return _append(_as_text(request.negative_prompt), sentences)


def _templates(request: JobRequest, canvas: Canvas, verb: str) -> list[str]:
    sentences = []
    if request.use_duration_template:
        seconds = canvas.num_frames / canvas.fps
        sentences.append(
            f"The video {verb} {seconds:.1f} seconds long and {verb} of {canvas.fps:.0f} FPS."
        )
    if request.use_resolution_template:
        sentences.append(f"This video {verb} of {canvas.height}x{canvas.width} resolution.")
    return sentences


def _append(text: str, sentences: list[str]) -> str:
    if not sentences:
        return text
    head = text.rstrip(".").strip()
    return " ".join([f"{head}.", *sentences] if head else sentences)


def _as_text(prompt: Prompt) -> str:
    return prompt.strip() if isinstance(prompt, str) else json.dumps(prompt)


def _as_object(prompt: Prompt) -> dict[str, Any] | None:
    if isinstance(prompt, dict):
        return prompt
    if not prompt.lstrip().startswith("{"):
        return None
    try:
        parsed: dict[str, Any] = json.loads(prompt)
    except (ValueError, RecursionError):
        return None
    check_json(parsed, ("prompt",))
    return parsed
