"""Turns a request and a model card into a recipe. It is pure, so the API and every retry agree."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from . import cameras, causal, rollout, transfer
from .actions import DOMAINS, UNIFIED_WIDTH, Domain
from .admission import admit
from .architecture import DistilledConfig
from .card import Adapter, Defaults, ModelCard, Policy
from .chunks import Chunking, chunking, require_one_piece, rounded_up
from .errors import InvalidRequest
from .jsontext import brief
from .presets import (
    DEFAULT_MODEL,
    DROID_POLICY,
    PUBLISHED_MODELS,
    SIM_AUTO,
    SIM_BIMANUAL,
    SIM_TRANSFER,
    TRANSFER_AUTO,
)
from .prompts import (
    Canvas,
    needs_upsampling,
    negative_text,
    positive_text,
    system_text,
    unknown_words,
)
from .recipe import AdapterRecipe, Recipe, ResolvedClip, Texts
from .releases import as_release_2
from .request import CAUSAL_FIELDS, JobRequest
from .sizes import GRID, MAX_SIDE
from .sparse import DEFAULT_TOLERANCE
from .speedups import chosen_speedups, has_tolerance
from .timing import frame_rate, leading_video, with_rates
from .trained_for import check_range, check_task
from .upload import Source, Sources

MAX_SOUND_SECONDS = 120


def resolve(request: JobRequest, card: ModelCard, sources: Sources | None = None) -> Recipe:
    """Apply the model's defaults, rounding and templates. A missing seed counts as 0.

    A request with inputs takes its shape, rate and length from `sources`, which describe them.
    Without those, its recipe is only an estimate.
    """
    cameras.check_model(request, card)
    keeps_own_negative = "negative_prompt" in request.model_fields_set or request.action_mode
    is_causal = card.architecture.causal is not None
    if card.negative_prompt and not (keeps_own_negative or is_causal):
        request = request.model_copy(update={"negative_prompt": card.negative_prompt})
    sources = sources or {}
    if request.release <= 2:
        request, card, sources = as_release_2(request, card, sources)
    else:
        sources = with_rates(request, sources)
    if is_causal:
        request = causal.with_checkpoints_defaults(request, card)
    else:
        causal.refuse_stray_fields(request, card)
    if request.action_mode:
        request = rollout.with_checkpoints_defaults(request, card)
    else:
        rollout.refuse_stray_fields(request)
    if request.views:
        request = cameras.with_checkpoints_defaults(request, card)
    elif request.controls:
        request = transfer.with_checkpoints_defaults(request, card)
    else:
        transfer.refuse_stray_fields(request)
    values, video = _values_in_force(request, card, sources), leading_video(sources)
    if request.match_input:
        _require_matchable(request, video)
    task_warnings = check_task(request, card, rounded_up(card.architecture, values.num_frames))
    if is_causal:
        clip = causal.resolve_clip(request, card, values, sources)
    elif request.views:
        clip = cameras.resolve_clip(request, card, values, sources)
    elif request.action_mode:
        clip = rollout.resolve_rollout(request, card, values, sources.get("input"))
    elif request.controls:
        clip = transfer.resolve_transfer(request, card, values, sources)
    else:
        clip = _resolve_clip(request, card, values, sources.get("input"))
        clip = clip._replace(warnings=tuple(task_warnings))
    asked_speedup = request.speedup if "speedup" in request.model_fields_set else None
    speedup = chosen_speedups(asked_speedup, card.speedup, is_causal)
    tolerance = request.attention_tolerance or DEFAULT_TOLERANCE
    recipe = Recipe(
        prompt=clip.texts.prompt,
        negative_prompt=clip.texts.negative_prompt,
        system_prompt=clip.texts.system_prompt,
        width=clip.width,
        height=clip.height,
        num_frames=clip.num_frames,
        chunk_frames=clip.chunk_frames,
        chunk_overlap=clip.chunk_overlap,
        input_frames=clip.input_frames,
        condition_frame_indexes_vision=clip.given_latent_frames,
        sound_samples=clip.sound_samples,
        actions=clip.actions,
        transfer=clip.transfer,
        views=clip.views,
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
        speedup=speedup,
        attention_tolerance=tolerance if has_tolerance(speedup) else None,
        lora=_adapter(request, card),
        crf=request.crf,
        lossless=request.lossless,
        input_fps=_sampling_rate(request, sources),
        input_size=(video.width, video.height) if video else None,
        match_input=request.match_input,
        kv_cache_inference_size=request.kv_cache_inference_size,
        attention_sink_size=request.attention_sink_size,
        release=request.release,
    )
    warnings = [*clip.warnings, *_warnings(request, card, recipe)]
    if not recipe.actions:
        warnings += check_range(card, *recipe.chunk_shape)
    if card.capacity:
        warnings += admit(card.architecture, card.capacity, recipe)
    return recipe.model_copy(update={"warnings": tuple(warnings)})


def check_without_card(request: JobRequest, sources: Sources | None = None) -> None:
    """Refuse what no Cosmos 3 model could run, whatever its defaults turn out to be."""
    if request.views:
        request = request.model_copy(update={"size": request.size or "256p"})
        with suppress(InvalidRequest):  # Sim-Auto takes longer clips than Transfer-Auto does.
            resolve(request, _with_needs(SIM_AUTO, request), sources)
            return
    elif request.controls:
        request = request.model_copy(update={"size": request.size or "256p"})
    elif request.action_mode:  # The checkpoint may have statistics of its own.
        request = request.model_copy(update={"action_stats": request.action_stats or "none"})
    else:
        # This is the shortest clip that leaves a frame to generate after those of the input.
        frames = 5
        if request.input:
            frames += 4 * max(request.condition_frame_indexes_vision or (1,))
        smallest = {"size": request.size or "256p", "num_frames": request.num_frames or frames}
        request = request.model_copy(update=smallest)
    resolve(request, card_to_guess_with(request), sources)


def card_to_guess_with(request: JobRequest) -> ModelCard:
    """Return a stand-in for the card of a pool that has had no worker yet.

    That pool may get guardrails, and whichever adapter, domain or policy the request needs.
    """
    asks_for_window = any(getattr(request, field) is not None for field in CAUSAL_FIELDS)
    if request.views:
        return _with_needs(SIM_AUTO if asks_for_window else TRANSFER_AUTO, request)
    has_unified_actions = rollout.width_shown(request) == UNIFIED_WIDTH
    if has_unified_actions and request.domain_name in (None, *DOMAINS):
        return _with_needs(SIM_BIMANUAL, request)
    if asks_for_window:
        return _with_needs(SIM_BIMANUAL if request.action_mode else SIM_TRANSFER, request)
    needed: dict[str, Any] = {}
    name = request.domain_name
    if request.action_mode == "policy" and name is None:
        name = "its_own"
    if name and name not in DOMAINS:
        needed["domains"] = {name: Domain(0, rollout.width_shown(request) or 1)}
    if name and (request.state or request.domain_name is None):
        width = len(request.state) if request.state else None
        needed["policy"] = Policy(domain_name=name, raw_action_dim=width, takes_state=bool(width))
    if request.is_observation:
        needed["policy"] = DROID_POLICY
    return _with_needs(DEFAULT_MODEL, request).model_copy(update=needed)


def _with_needs(model: str, request: JobRequest) -> ModelCard:
    """Return a published model's card, with guardrails and any adapter that the request names."""
    needed: dict[str, Any] = {"guardrails": True}
    if request.lora:
        needed["adapters"] = (Adapter(name=request.lora.name, sha256="", parameters=0),)
    return PUBLISHED_MODELS[model].model_copy(update=needed)


def fixed_values(card: ModelCard) -> dict[str, float]:
    """Return the fields that a distilled model decides, whatever a request says."""
    scheduler = card.architecture.scheduler
    if isinstance(scheduler, DistilledConfig):
        return {"num_inference_steps": len(scheduler.t_list), "guidance_scale": 1.0}
    return {}


def _resolve_clip(
    request: JobRequest, card: ModelCard, values: Defaults, source: Source | None
) -> ResolvedClip:
    """Resolve a clip that has neither controls nor actions."""
    num_frames = rounded_up(card.architecture, values.num_frames)
    chunk = _chunk(request, card, num_frames)
    size = values.frame_size(request.aspect_ratio, source)
    canvas = Canvas(*size, chunk.frames if chunk else num_frames, values.fps)
    shape = canvas.width, canvas.height, canvas.num_frames
    require_one_piece(card.architecture, shape, chunked=chunk is not None)
    given = _given_frames(request, card, canvas)
    stride = card.architecture.vae.scale_factor_temporal
    input_frames = given[-1] * stride + 1 if given else 0
    if source and source.num_frames and source.num_frames < input_frames:
        raise InvalidRequest(
            f"input: it has {source.num_frames} frame(s), and condition_frame_indexes_vision "
            f"{brief(given)} takes {input_frames}; give a longer video, or fewer indexes"
        )
    return ResolvedClip(
        texts=Texts(
            prompt=positive_text(request, canvas),
            negative_prompt=negative_text(request, canvas),
            system_prompt=system_text(request, canvas, card.use_system_prompt),
        ),
        width=canvas.width,
        height=canvas.height,
        num_frames=num_frames,
        chunk_frames=chunk.frames if chunk else None,
        chunk_overlap=chunk.overlap if chunk else 0,
        input_frames=input_frames,
        given_latent_frames=given,
        sound_samples=_sound_samples(request, card, canvas),
    )


def _require_matchable(request: JobRequest, video: Source | None) -> None:
    if request.action_mode or not (request.input or request.controls or request.views):
        raise InvalidRequest(
            "match_input: this needs an input or a control, and no action_mode; leave it out"
        )
    if video is None:
        return
    if not GRID <= min(video.width, video.height) <= max(video.width, video.height) <= MAX_SIDE:
        raise InvalidRequest(
            f"match_input: the input is {video.width}x{video.height}, and each side of a clip is "
            f"from {GRID} to {MAX_SIDE} pixels; scale it, or set match_input to false"
        )
    if request.fps and video.fps and not math.isclose(request.fps, video.fps, rel_tol=0.01):
        raise InvalidRequest(
            f"fps: match_input keeps the input's rate of {video.fps:.4g}, not {request.fps:g}; "
            "leave fps out, or set match_input to false"
        )


def _sampling_rate(request: JobRequest, sources: Sources) -> float | None:
    """Return the rate at which the videos are paired, or None to pair them frame by frame."""
    leading = leading_video(sources)
    if leading is None or request.release <= 2 or request.views:
        return None
    lengths = {source.num_frames for source in sources.values() if source.fps}
    return None if request.match_input and len(lengths) == 1 else leading.fps


def _chunk(request: JobRequest, card: ModelCard, num_frames: int) -> Chunking | None:
    if not request.num_video_frames_per_chunk:
        return None
    chunk = chunking(request, card.architecture, num_frames)
    if chunk.frames >= num_frames:
        return None
    if request.generate_sound:
        raise InvalidRequest(
            "generate_sound: a chain of chunks has no sound; leave out this or "
            "num_video_frames_per_chunk"
        )
    return chunk


def _values_in_force(request: JobRequest, card: ModelCard, sources: Sources) -> Defaults:
    """Return the request's own sampling values, with the defaults of its mode for the rest."""
    defaults = card.image_defaults if request.num_frames == 1 else card.defaults
    asked = request.model_dump(include=set(Defaults.model_fields), exclude_none=True)
    if card.architecture.causal or request.views:
        defaults = card.defaults
        asked |= fixed_values(card)
    elif request.action_mode:
        defaults = rollout.DEFAULTS
    elif request.controls:
        defaults = transfer.defaults(request, card)
    else:
        asked |= fixed_values(card)
        if request.aspect_ratio not in (None, "1:1") and not request.size:
            asked["size"] = card.defaults.size  # The default size of an image is square.
    return defaults.model_copy(update=asked | {"fps": frame_rate(request, sources, defaults.fps)})


def _given_frames(request: JobRequest, card: ModelCard, canvas: Canvas) -> tuple[int, ...]:
    """Return the latent frames that the input fills."""
    if request.input is None:
        return ()
    if canvas.num_frames == 1:
        raise InvalidRequest("input: an image (num_frames 1) takes none; ask for 5 frames or more")
    if not request.continues_video:
        return (0,)
    given = sorted(set(request.condition_frame_indexes_vision or (0, 1)))
    latent_frames = card.architecture.latent_shape(0, 0, canvas.num_frames)[0]
    if given[-1] >= latent_frames or len(given) == latent_frames:
        chained = canvas.num_frames < (request.num_frames or 0)
        length = "num_video_frames_per_chunk" if chained else "num_frames"
        raise InvalidRequest(
            f"condition_frame_indexes_vision: {brief(given)} must leave some of the latent frames "
            f"0 to {latent_frames - 1} to generate, and name no others; raise {length} from "
            f"{canvas.num_frames}, or give fewer indexes"
        )
    return tuple(given)


def _sound_samples(request: JobRequest, card: ModelCard, canvas: Canvas) -> int:
    if request.sound_duration and "generate_sound" not in request.model_fields_set:
        raise InvalidRequest("sound_duration: this needs generate_sound; set it, or leave this out")
    if not request.generate_sound:
        return 0
    sound = card.architecture.sound
    if sound is None:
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


def _adapter(request: JobRequest, card: ModelCard) -> AdapterRecipe | None:
    asked = request.lora
    if asked is None:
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
    if request.guardrails and not card.guardrails and request.release > 2:
        raise InvalidRequest(
            "guardrails: this pool has none, so nothing could be checked; leave the field out, or "
            "start its workers with --require-guardrails"
        )
    return card.guardrails and request.guardrails is not False


def _warnings(request: JobRequest, card: ModelCard, recipe: Recipe) -> Iterator[str]:
    is_plain_clip = not (recipe.actions or recipe.transfer)
    if is_plain_clip and request.num_frames not in (None, recipe.num_frames):
        yield (
            f"num_frames was rounded up from {request.num_frames} to {recipe.num_frames}: the "
            f"model makes {card.architecture.vae.scale_factor_temporal}k+1 frames"
        )
    if card.architecture.is_distilled:
        for field in ("num_inference_steps", "guidance_scale"):
            fixed = getattr(recipe, field)
            if getattr(request, field) not in (None, fixed):
                yield f"{field} is {fixed:g}: a distilled model fixes it"
        if request.flow_shift is not None:
            yield "flow_shift has no effect: a distilled model fixes its noise levels"
    elif request.flow_shift is not None and request.schedule == "checkpoint":
        yield "flow_shift has no effect with schedule 'checkpoint'"
    if request.upsample_prompt and not needs_upsampling(request):
        yield "upsample_prompt has no effect: the prompt is structured already"
    if request.system_prompt and recipe.system_prompt is None:
        yield "system_prompt has no effect, since use_system_prompt is false"
    has_own_warning = recipe.actions or recipe.views
    if request.condition_frame_indexes_vision and not (request.continues_video or has_own_warning):
        yield "condition_frame_indexes_vision has no effect unless input is a video"
    chains = request.num_video_frames_per_chunk or recipe.chunk_frames
    if request.num_conditional_frames is not None and not chains:
        yield "num_conditional_frames has no effect unless num_video_frames_per_chunk is set"
    if (recipe.lossless or recipe.crf == 0) and not recipe.is_image:
        yield (
            f"{'lossless' if recipe.lossless else 'crf 0'} gives H.264 in the High 4:4:4 profile, "
            "which FFmpeg reads but many players and browsers cannot show; use crf 1 for those"
        )
    width, height = recipe.output_size
    if (width % 2 or height % 2) and not recipe.lossless:
        yield (
            f"{width}x{height} has an odd side, so the clip is H.264 in the High 4:4:4 profile, "
            "which FFmpeg reads but many players and browsers cannot show"
        )
    if request.attention_tolerance and not recipe.attention_tolerance:
        yield "attention_tolerance has no effect unless speedup is or includes sparse"
    if request.sound_duration and not request.generate_sound:
        yield "sound_duration has no effect, since generate_sound is false"
    if request.guardrails and not card.guardrails:
        yield "guardrails were asked for, but this pool has none: nothing was checked"
    yield from unknown_words(" ".join(recipe.prompts), card.name, card.vocabulary)
