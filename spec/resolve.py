"""From a request and a model card to a recipe. Pure, so the API and every retry agree."""

from .card import ModelCard
from .errors import InvalidRequest
from .jsontext import brief
from .presets import DEFAULT_MODEL, PUBLISHED_MODELS
from .prompts import SYSTEM_PROMPT, Canvas, negative_text, positive_text
from .recipe import Recipe
from .request import JobRequest
from .sizes import frame_size

# 720p for 561 frames. Attention costs the square of this.
MAX_VIDEO_TOKENS = 130_000


def resolve(request: JobRequest, card: ModelCard) -> Recipe:
    """Apply the model's defaults, rounding and templates. A missing seed counts as 0."""
    defaults = card.defaults.model_dump()
    given = request.model_dump(include=set(defaults), exclude_none=True)
    values = card.defaults.model_copy(update=given)
    canvas = _canvas(request, card, values.size, values.num_frames, values.fps)

    warnings = []
    if canvas.num_frames != values.num_frames:
        warnings.append(
            f"num_frames was rounded up from {values.num_frames} to {canvas.num_frames}: the "
            f"model makes {card.architecture.vae.scale_factor_temporal}k+1 frames"
        )
    if request.flow_shift is not None and request.schedule == "checkpoint":
        warnings.append("flow_shift has no effect with schedule 'checkpoint'")
    if request.system_prompt and not request.use_system_prompt:
        warnings.append("system_prompt has no effect unless use_system_prompt is true")
    if request.guardrails and not card.guardrails:
        warnings.append("guardrails were asked for, but this pool has none: nothing was checked")

    return Recipe(
        prompt=positive_text(request, canvas),
        negative_prompt=negative_text(request, canvas),
        system_prompt=(request.system_prompt or SYSTEM_PROMPT)
        if request.use_system_prompt
        else None,
        max_sequence_length=request.max_sequence_length,
        width=canvas.width,
        height=canvas.height,
        num_frames=canvas.num_frames,
        fps=canvas.fps,
        num_inference_steps=values.num_inference_steps,
        guidance_scale=values.guidance_scale,
        guidance_interval=request.guidance_interval,
        schedule=request.schedule,
        flow_shift=values.flow_shift,
        seed=request.seed or 0,
        crf=request.crf,
        lossless=request.lossless,
        warnings=tuple(warnings),
    )


def check_without_card(request: JobRequest) -> None:
    """Refuse what no Cosmos 3 model could run, whatever its defaults turn out to be."""
    smallest = {"size": request.size or "256p", "num_frames": request.num_frames or 5}
    resolve(request.model_copy(update=smallest), PUBLISHED_MODELS[DEFAULT_MODEL])


def _canvas(request: JobRequest, card: ModelCard, size: str, frames: int, fps: float) -> Canvas:
    try:
        width, height = frame_size(size, request.aspect_ratio)
    except ValueError as error:
        raise InvalidRequest(f"size: the model's default, {brief(size)}, {error}") from None
    if frames == 1:
        raise InvalidRequest("num_frames: 1 would be an image, not supported yet; use 5 or more")
    frames += -(frames - 1) % card.architecture.vae.scale_factor_temporal
    tokens = card.architecture.video_tokens(width, height, frames)
    if tokens > MAX_VIDEO_TOKENS:
        raise InvalidRequest(
            f"size {width}x{height} with num_frames {frames} is {tokens:,} video tokens, over "
            f"the limit of {MAX_VIDEO_TOKENS:,}; ask for a smaller size or fewer frames"
        )
    return Canvas(width, height, frames, fps)
