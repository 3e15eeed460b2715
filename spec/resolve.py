"""From a request and a model card to a recipe. Pure, so the API and every retry agree."""

from collections.abc import Iterator
from typing import Any

from . import rollout
from .admission import admit
from .architecture import DistilledConfig
from .card import Adapter, Defaults, ModelCard
from .errors import InvalidRequest
from .jsontext import brief
from .presets import DEFAULT_MODEL, PUBLISHED_MODELS
from .prompts import Canvas, negative_text, positive_text, system_text, unknown_words
from .recipe import AdapterRecipe, Recipe
from .request import JobRequest, Speedup
from .sizes import frame_size
from .trained_for import check_range, check_task
from .upload import Source

# This is 720p for 561 frames. The cost of attention grows with its square.
MAX_VIDEO_TOKENS = 130_000
MAX_SOUND_SECONDS = 120


def resolve(request: JobRequest, card: ModelCard, source: Source | None = None) -> Recipe:
    """Apply the model's defaults, rounding and templates. A missing seed counts as 0.

    A request with an `action_mode` takes its size and length from `source`, which describes its
    input. Without one, its recipe is only an estimate.
    """
    has_own = "negative_prompt" in request.model_fields_set or request.action_mode
    if card.negative_prompt and not has_own:
        request = request.model_copy(update={"negative_prompt": card.negative_prompt})
    values = _values(request, card)
    if request.action_mode:
        clip, warnings = rollout.resolve_rollout(request, card, values, source)
    else:
        rollout.refuse_stray_fields(request)
        clip, warnings = _resolve_clip(request, card, values)
    recipe = Recipe(
        **clip,
        max_sequence_length=request.max_sequence_length,
        fps=values.fps,
        num_inference_steps=values.num_inference_steps,
        guidance_scale=values.guidance_scale,
        guidance_interval=values.guidance_interval,
        schedule=request.schedule,
        flow_shift=values.flow_shift,
        seed=request.seed or 0,
        input=request.input,
        condition_video_keep=request.condition_video_keep,
        guardrails=_guardrails(request, card),
        speedup=_speedup(request, card),
        lora=_adapter(request, card),
        crf=request.crf,
        lossless=request.lossless,
    )
    warnings += _warnings(request, card, recipe)
    if not recipe.actions:
        warnings += check_range(card, *recipe.chunk_shape)
    if card.capacity:
        warnings += admit(card.architecture, card.capacity, recipe)
    return recipe.model_copy(update={"warnings": tuple(warnings)})


def check_without_card(request: JobRequest, source: Source | None = None) -> None:
    """Refuse what no Cosmos 3 model could run, whatever its defaults turn out to be."""
    if not request.action_mode:  # The defaults for actions are the same for every model.
        # This is the shortest clip that leaves a frame to generate after those of the input.
        frames = 4 * max(request.condition_frame_indexes_vision or (1,)) + 5 if request.input else 5
        least = {"size": request.size or "256p", "num_frames": request.num_frames or frames}
        request = request.model_copy(update=least)
    resolve(request, card_to_guess_with(request), source)


def card_to_guess_with(request: JobRequest) -> ModelCard:
    """Stands in for the card of a pool that has had no worker yet, and may get any adapter."""
    card = PUBLISHED_MODELS[DEFAULT_MODEL]
    if request.lora is None:
        return card
    adapter = Adapter(name=request.lora.name, sha256="", parameters=0)
    return card.model_copy(update={"adapters": (adapter,)})


def _resolve_clip(
    request: JobRequest, card: ModelCard, values: Defaults
) -> tuple[dict[str, Any], list[str]]:
    """The fields of the recipe that describe a clip without actions, and any warnings."""
    canvas = _canvas(request, card, values)
    warnings = check_task(request, card, canvas.num_frames)
    given = _given_frames(request, card, canvas)
    stride = card.architecture.vae.scale_factor_temporal
    fields = {
        "prompt": positive_text(request, canvas),
        "negative_prompt": negative_text(request, canvas),
        "system_prompt": system_text(request, canvas, card.use_system_prompt),
        "width": canvas.width,
        "height": canvas.height,
        "num_frames": canvas.num_frames,
        "condition_frame_indexes_vision": given,
        "input_frames": given[-1] * stride + 1 if given else 0,
        "sound_samples": _sound_samples(request, card, canvas),
    }
    return fields, warnings


def _values(request: JobRequest, card: ModelCard) -> Defaults:
    defaults = card.image_defaults if request.num_frames == 1 else card.defaults
    asked = request.model_dump(include=set(Defaults.model_fields), exclude_none=True)
    if request.action_mode:
        return rollout.DEFAULTS.model_copy(update=asked)
    if isinstance(scheduler := card.architecture.scheduler, DistilledConfig):
        asked |= {"num_inference_steps": len(scheduler.t_list), "guidance_scale": 1.0}
    if request.aspect_ratio not in (None, "1:1") and not request.size:
        asked["size"] = card.defaults.size  # The default size of an image is square.
    return defaults.model_copy(update=asked)


def _canvas(request: JobRequest, card: ModelCard, values: Defaults) -> Canvas:
    try:
        width, height = frame_size(values.size, request.aspect_ratio)
    except ValueError as error:
        raise InvalidRequest(f"size: the model's default, {brief(values.size)}, {error}") from None
    stride = card.architecture.vae.scale_factor_temporal
    frames = values.num_frames + -(values.num_frames - 1) % stride
    tokens = card.architecture.video_tokens(width, height, frames)
    if tokens > MAX_VIDEO_TOKENS:
        raise InvalidRequest(
            f"size {width}x{height} with num_frames {frames} is {tokens:,} video tokens, over "
            f"the limit of {MAX_VIDEO_TOKENS:,}; ask for a smaller size or fewer frames"
        )
    return Canvas(width, height, frames, values.fps)


def _given_frames(request: JobRequest, card: ModelCard, canvas: Canvas) -> tuple[int, ...]:
    if request.input is None:
        return ()
    if canvas.num_frames == 1:
        raise InvalidRequest("input: an image (num_frames 1) takes none; ask for 5 frames or more")
    if not request.continues_video:
        return (0,)
    given = sorted(set(request.condition_frame_indexes_vision or (0, 1)))
    latent_frames = card.architecture.latent_shape(0, 0, canvas.num_frames)[0]
    if given[-1] >= latent_frames or len(given) == latent_frames:
        raise InvalidRequest(
            f"condition_frame_indexes_vision: {brief(given)} must leave some of the latent frames "
            f"0 to {latent_frames - 1} to generate, and name no others; raise num_frames from "
            f"{canvas.num_frames}, or give fewer indexes"
        )
    return tuple(given)


def _sound_samples(request: JobRequest, card: ModelCard, canvas: Canvas) -> int:
    if not request.generate_sound:
        return 0
    if (sound := card.architecture.sound) is None:
        raise InvalidRequest(f"generate_sound: {card.name} makes no sound; leave it out")
    if canvas.num_frames == 1:
        raise InvalidRequest("generate_sound: an image (num_frames 1) has no sound; leave it out")
    seconds = max(request.sound_duration or canvas.num_frames / canvas.fps, 1 / canvas.fps)
    if seconds > MAX_SOUND_SECONDS:
        raise InvalidRequest(
            f"generate_sound: the clip lasts {seconds:.0f} s, over the limit of "
            f"{MAX_SOUND_SECONDS} s of sound; set sound_duration, or raise fps"
        )
    return round(seconds * sound.sampling_rate)


def _speedup(request: JobRequest, card: ModelCard) -> Speedup:
    if request.speedup == "cache" and card.architecture.fp8:
        raise InvalidRequest(
            f"speedup: {card.name} is quantized to FP8, whose rounding errors a cache amplifies "
            "into flicker; leave it out"
        )
    return request.speedup if "speedup" in request.model_fields_set else card.speedup


def _adapter(request: JobRequest, card: ModelCard) -> AdapterRecipe | None:
    if (asked := request.lora) is None:
        return None
    digests = {adapter.name: adapter.sha256 for adapter in card.adapters}
    if asked.name not in digests:
        others = f"use one of {', '.join(digests)}, or " if digests else ""
        raise InvalidRequest(
            f"lora: the pool has no adapter {brief(asked.name)}; {others}start its workers with "
            f"--lora {asked.name}=PATH"
        )
    return AdapterRecipe(name=asked.name, scale=asked.scale, sha256=digests[asked.name])


def _guardrails(request: JobRequest, card: ModelCard) -> bool:
    if request.guardrails is False and card.guardrails_required:
        raise InvalidRequest("guardrails: this pool's operator requires them; leave the field out")
    return card.guardrails and request.guardrails is not False


def _warnings(request: JobRequest, card: ModelCard, recipe: Recipe) -> Iterator[str]:
    if request.num_frames not in (None, recipe.num_frames) and not recipe.actions:
        yield (
            f"num_frames was rounded up from {request.num_frames} to {recipe.num_frames}: the "
            f"model makes {card.architecture.vae.scale_factor_temporal}k+1 frames"
        )
    if isinstance(card.architecture.scheduler, DistilledConfig):
        for field in ("num_inference_steps", "guidance_scale"):
            if getattr(request, field) not in (None, fixed := getattr(recipe, field)):
                yield f"{field} is {fixed:g}: a distilled model fixes it"
        if request.flow_shift is not None:
            yield "flow_shift has no effect: a distilled model fixes its noise levels"
    elif request.flow_shift is not None and request.schedule == "checkpoint":
        yield "flow_shift has no effect with schedule 'checkpoint'"
    if request.system_prompt and recipe.system_prompt is None:
        yield "system_prompt has no effect unless use_system_prompt is true"
    if request.condition_frame_indexes_vision and not (request.continues_video or recipe.actions):
        yield "condition_frame_indexes_vision has no effect unless input is a video"
    if request.sound_duration and not request.generate_sound:
        yield "sound_duration has no effect unless generate_sound is true"
    if request.guardrails and not card.guardrails:
        yield "guardrails were asked for, but this pool has none: nothing was checked"
    yield from unknown_words(recipe.prompt, card.name, card.vocabulary)
