"""The final text of a prompt, by vLLM-Omni's rules. The sentences are those Cosmos 3 trained on."""

import json
import math
from dataclasses import dataclass
from typing import Any

from .jsontext import check_json
from .request import JobRequest, Prompt
from .sizes import nearest_ratio


@dataclass(frozen=True)
class Canvas:
    width: int
    height: int
    num_frames: int
    fps: float

    @property
    def medium(self) -> str:
        return "image" if self.num_frames == 1 else "video"


def system_text(request: JobRequest, canvas: Canvas, on_by_default: bool) -> str | None:
    wanted = request.use_system_prompt
    if not ((on_by_default or request.continues_video) if wanted is None else wanted):
        return None
    # The model was trained with the typo in "a give prompt".
    own = f"You are a helpful assistant who will generate {canvas.medium}s from a give prompt."
    return request.system_prompt or own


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
    timing = ("duration", "fps") if canvas.medium == "image" else ()
    return json.dumps(
        {key: each for key, each in (structured | stated).items() if key not in timing}
    )


def negative_text(request: JobRequest, canvas: Canvas) -> str:
    verb = {"inverse": "is not", "same": "is", "none": None}[request.negative_metadata_mode]
    sentences = _templates(request, canvas, verb) if verb else []
    return _append(_as_text(request.negative_prompt), sentences)


def _templates(request: JobRequest, canvas: Canvas, verb: str) -> list[str]:
    sentences = []
    if request.use_duration_template and canvas.medium == "video":
        seconds = canvas.num_frames / canvas.fps
        sentences.append(
            f"The video {verb} {seconds:.1f} seconds long and {verb} of {canvas.fps:.0f} FPS."
        )
    if request.use_resolution_template:
        size = f"{canvas.height}x{canvas.width}"
        sentences.append(f"This {canvas.medium} {verb} of {size} resolution.")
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
