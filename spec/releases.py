"""Keeps the look of the jobs and batches that releases 1 and 2 stored.

Those releases had other defaults. A request with `as_release` gets them spelt out here, and is
then resolved like any other. `recipe.py` has the differences that no field can express.
"""

from typing import Any

from .card import ModelCard
from .presets import EDGE_DEFAULTS
from .request import MAX_FPS, JobRequest
from .timing import count_frames, leading_video
from .upload import Sources


def as_release_2(
    request: JobRequest, card: ModelCard, sources: Sources
) -> tuple[JobRequest, ModelCard, Sources]:
    """Return the arguments with which `resolve` gives the clip of releases 1 and 2."""
    card = _card(card)
    defaults: dict[str, Any] = {"max_sequence_length": 4096}
    # With this field set, a `sound_duration` without sound is passed over, as it was then.
    settled: dict[str, Any] = {"generate_sound": request.generate_sound}
    if request.action_mode:
        defaults |= {"size": "480p", "fps": 24}
    elif request.controls:
        fps, settled["num_frames"] = _transfer_timing(request, sources)
        defaults["fps"] = fps or card.defaults.fps
        # The videos were paired by frame number, whatever their rates.
        sources = {name: source._replace(fps=None) for name, source in sources.items()}
    else:
        if request.num_video_frames_per_chunk:
            defaults["num_conditional_frames"] = 1
        sources = {}  # A plain clip took neither its rate nor its shape from its input.
    if request.system_prompt and not request.controls:
        continues = request.continues_video and not request.action_mode
        defaults["use_system_prompt"] = card.use_system_prompt or continues
    left_out = {name: value for name, value in defaults.items() if getattr(request, name) is None}
    return request.model_copy(update=left_out | settled), card, sources


def _card(card: ModelCard) -> ModelCard:
    """Return the card without what those releases did not read from a checkpoint."""
    changes: dict[str, Any] = {"policy": None}
    if not card.architecture.is_distilled:
        changes |= {"task": None, "use_system_prompt": False}
    if card.defaults == EDGE_DEFAULTS["defaults"]:
        changes["defaults"] = card.defaults.model_copy(update={"num_frames": 189})
    return card.model_copy(update=changes)


def _transfer_timing(request: JobRequest, sources: Sources) -> tuple[float | None, int | None]:
    """Return the default rate, and the length, which was that of the shortest control."""
    controls = request.controls or {}
    followed = [f"control_{hint}" if controls[hint].input else "input" for hint in controls]
    lengths = [count_frames(name, sources[name]) for name in followed if name in sources]
    video = leading_video(sources)
    fps = min(max(video.fps, 1), MAX_FPS) if video and video.fps else None
    most = request.num_frames
    if list(controls) == ["wsm"]:
        fps, most = 10, most or 101
    return fps, min([*lengths, most] if most else lengths, default=None)
