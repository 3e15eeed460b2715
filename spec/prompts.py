"""The final text of a prompt, by vLLM-Omni's rules. The sentences are those Cosmos 3 trained on."""

import json
import math
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from . import driving
from .controls import Hint
from .jsontext import check_json
from .recipe import Texts
from .request import JobRequest, Prompt
from .sizes import TIERS, nearest_ratio

_FRAMINGS = {
    "ego_view": "This video is captured from a first-person perspective looking at the scene.",
    "third_person_view": (
        "This video is captured from a third-person perspective looking towards the agent from "
        "the front."
    ),
    "wrist_view": "This video is captured from a wrist-mounted camera.",
    "concat_view": "This video contains concatenated views from multiple camera perspectives.",
}
_TRANSFER_SYSTEM = (
    "You are a helpful assistant that generates images or videos following the user's "
    "instructions and control signals (edge maps, blur, depth, or segmentation)."
)
_FOLLOW_CONTROLS = (
    "Follow the {0} control video precisely: shape, contour, silhouette, position, and motion of "
    "every visible structure must align with the {0} signal at every frame."
)
_TRANSFER_SWITCHES = {
    "use_duration_template": True,
    "use_resolution_template": True,
    "negative_metadata_mode": "same",
}


@dataclass(frozen=True)
class Canvas:
    """The size and length that a prompt states. For a long job they are those of one chunk."""

    width: int
    height: int
    num_frames: int
    fps: float
    states_exact_ratio: bool = False

    @property
    def aspect_ratio(self) -> str:
        if not self.states_exact_ratio:
            return nearest_ratio(self.width, self.height).replace(":", ",")
        common = math.gcd(self.width, self.height)
        return f"{self.width // common},{self.height // common}"

    @property
    def medium(self) -> str:
        return "image" if self.num_frames == 1 else "video"


def system_text(request: JobRequest, canvas: Canvas, on_by_default: bool) -> str | None:
    """Return the system prompt, or None if the request gets none."""
    wanted = request.use_system_prompt
    continues = request.continues_video and not request.action_mode
    if wanted is None:
        wanted = on_by_default or continues or bool(request.system_prompt)
    if not wanted:
        return None
    # The model was trained with the typo in "a give prompt".
    own = f"You are a helpful assistant who will generate {canvas.medium}s from a give prompt."
    return request.system_prompt or own


def positive_text(request: JobRequest, canvas: Canvas) -> str:
    """Return the prompt's final text."""
    structured = _as_object(request.prompt)
    if structured is None:
        return _append(plain_text(request.prompt), _templates(request, canvas, "is"))
    stated = _length_and_size(canvas)
    if not request.aspect_ratio and structured.get("aspect_ratio") is None:
        del stated["aspect_ratio"]
    timing = ("duration", "fps") if canvas.medium == "image" else ()
    return json.dumps(
        {key: value for key, value in (structured | stated).items() if key not in timing}
    )


def needs_upsampling(request: JobRequest) -> bool:
    """Return whether to ask the language model. A structured prompt is used as it is."""
    return request.upsample_prompt and not is_structured(request.prompt)


def is_structured(prompt: Prompt) -> bool:
    return _as_object(prompt) is not None


def with_upsampled(request: JobRequest, prompt: dict[str, Any]) -> JobRequest:
    return request.model_copy(update=upsampled_fields(prompt))


def upsampled_fields(prompt: dict[str, Any]) -> dict[str, Any]:
    """Return the request fields that put an upsampled prompt in place of the short one.

    The empty keys are filled in from the request later. They hold the order that training had.
    """
    stated = dict.fromkeys(("resolution", "aspect_ratio", "duration", "fps"), "")
    return {"prompt": prompt | stated, "upsample_prompt": False}


def action_text(request: JobRequest, canvas: Canvas, view_description: str) -> str:
    """Return the caption of one chunk of actions. A prompt that is JSON already is not wrapped."""
    structured = _as_object(request.prompt)
    if structured is None:
        description = plain_text(request.prompt)
        framing = f"{_FRAMINGS[request.action_view_point or 'ego_view']} {view_description}".strip()
        if request.format_prompt_as_json is False:
            return _plain_caption(description, framing, canvas)
        if description and not description.endswith((".", "!", "?")):
            description += "."
        minutes, seconds = divmod(round(canvas.num_frames / canvas.fps), 60)
        structured = {
            "cinematography": {"framing": framing},
            "actions": [{"time": f"0:00-{minutes}:{seconds:02d}", "description": description}],
        }
    return json.dumps(structured | _length_and_size(canvas))


def transfer_texts(request: JobRequest, canvas: Canvas, hints: list[Hint]) -> Texts:
    """Return the prompts of a job with controls, in which the templates are on by default."""
    unset = _TRANSFER_SWITCHES.keys() - request.model_fields_set
    switches = {name: _TRANSFER_SWITCHES[name] for name in unset}
    request = request.model_copy(
        update=switches | {"aspect_ratio": nearest_ratio(canvas.width, canvas.height)}
    )
    prompt, system = positive_text(request, canvas), request.system_prompt or _TRANSFER_SYSTEM
    if request.emphasize_control_in_prompt is not False:
        prompt += " " + _FOLLOW_CONTROLS.format(", ".join(hints))
    return Texts(
        prompt=prompt,
        negative_prompt=negative_text(request, canvas),
        system_prompt=None if request.use_system_prompt is False else system,
    )


def causal_transfer_texts(request: JobRequest, canvas: Canvas, hints: list[Hint]) -> Texts:
    """Return Sim-Transfer's prompts, which state a rounded rate and by default name no control."""
    emphasizes = bool(request.emphasize_control_in_prompt)
    request = request.model_copy(update={"emphasize_control_in_prompt": emphasizes})
    size = canvas.width, canvas.height
    is_published = any(size in sizes.values() for sizes in TIERS.values())
    stated = replace(canvas, fps=round(canvas.fps), states_exact_ratio=not is_published)
    return transfer_texts(request, stated, hints)._replace(negative_prompt="")


def camera_text(request: JobRequest, canvas: Canvas, camera: str) -> str:
    """Return the final prompt of one of a job's views."""
    captions = request.captions
    caption = _append(plain_text(captions[camera]), _camera_templates(request, canvas))
    emphasis = f" {driving.FOLLOW_CONTROLS}" if request.emphasize_control_in_prompt else ""
    return driving.introduction(camera, list(captions)) + caption + emphasis


def camera_texts(request: JobRequest, canvas: Canvas) -> Texts:
    """Return the prompts that a job's views share."""
    negative, sentences = plain_text(request.negative_prompt), _camera_templates(request, canvas)
    # An empty one stays empty, and one that is taken from a recipe has its sentences already.
    is_final = not negative or negative.endswith(" ".join(sentences))
    system = request.system_prompt or driving.SYSTEM_PROMPT
    return Texts(
        prompt="",
        negative_prompt=negative if is_final else _append(negative, sentences),
        system_prompt=None if request.use_system_prompt is False else system,
    )


def _camera_templates(request: JobRequest, canvas: Canvas) -> list[str]:
    """State the size, and the length in whole seconds. Both are on unless they are turned off."""
    unset = {"use_duration_template", "use_resolution_template"} - request.model_fields_set
    request = request.model_copy(update=dict.fromkeys(unset, True))
    return _templates(request, canvas, "is", math.floor(canvas.num_frames / canvas.fps))


def negative_text(request: JobRequest, canvas: Canvas) -> str:
    """Return the negative prompt's final text."""
    verb = {"inverse": "is not", "same": "is", "none": None}[request.negative_metadata_mode]
    sentences = _templates(request, canvas, verb) if verb else []
    return _append(plain_text(request.negative_prompt), sentences)


def unknown_words(text: str, model: str, vocabulary: Collection[str]) -> list[str]:
    """Return a warning if the model is a miniature that knows none of the words."""
    if not vocabulary or not set(vocabulary).isdisjoint(re.findall(r"\w+", text.lower())):
        return []
    return [
        f"{model} is a miniature model, and knows no word of this prompt. "
        f"It knows: {', '.join(vocabulary)}"
    ]


def _plain_caption(description: str, framing: str, canvas: Canvas) -> str:
    """Caption actions without JSON as NVIDIA's framework does, with the duration rounded down."""
    if not description:
        return ""
    seconds = math.floor(canvas.num_frames / canvas.fps)
    return (
        f"{description.removesuffix('.')}. {framing} The video is {seconds:.1f} seconds long and "
        f"is of {canvas.fps:.0f} FPS. This video is of {canvas.height}x{canvas.width} resolution."
    )


def _length_and_size(canvas: Canvas) -> dict[str, Any]:
    """Return the keys of a structured prompt that state the clip's length and size."""
    return {
        "duration": f"{math.floor(canvas.num_frames / canvas.fps)}s",
        "fps": float(canvas.fps),
        "resolution": {"H": canvas.height, "W": canvas.width},
        "aspect_ratio": canvas.aspect_ratio,
    }


def _templates(
    request: JobRequest, canvas: Canvas, verb: str, seconds: float | None = None
) -> list[str]:
    sentences = []
    if request.use_duration_template and canvas.medium == "video":
        if seconds is None:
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


def plain_text(prompt: Prompt) -> str:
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
