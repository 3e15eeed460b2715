"""Compares a request with what its checkpoint was trained for.

A checkpoint runs any request, but outside its training it makes a poor clip without any error.
"""

from .card import ModelCard
from .errors import InvalidRequest
from .request import JobRequest
from .sizes import TIERS

# NVIDIA publishes this range for Cosmos3-Edge.
_EDGE_FEWEST_FRAMES, _EDGE_MOST_FRAMES, _EDGE_USUAL_FRAMES = 50, 150, 121
_EDGE_MOST_PIXELS = max(width * height for width, height in TIERS["480p"].values())


def check_task(request: JobRequest, card: ModelCard, num_frames: int | None) -> list[str]:
    """Refuse what a single-task checkpoint cannot do, or warn if its task is not known."""
    if card.task and (request.action_mode or request.controls):
        field = "action_mode" if request.action_mode else "controls"
        raise InvalidRequest(f"{field}: {card.name} was trained only for {card.task}")
    makes_image = num_frames == 1
    animates_image = request.input is not None and not request.continues_video
    if card.task == "text2image" and not makes_image:
        raise InvalidRequest(f"num_frames: {card.name} makes only images; set num_frames to 1")
    if card.task == "image2video" and not animates_image:
        raise InvalidRequest(f"input: {card.name} only animates an image; give one as input")
    # An export is its user's own student, which may have learnt any task.
    doubtful = card.architecture.is_distilled and not card.base
    if doubtful and not (makes_image or animates_image):
        return [
            f"{card.name} is distilled, and NVIDIA's distilled models only make images or animate "
            "one, so this clip may be poor"
        ]
    return []


def check_range(card: ModelCard, width: int, height: int, num_frames: int) -> list[str]:
    """Warn of a length or size that NVIDIA does not give for Cosmos3-Edge."""
    if card.architecture.transformer.gated:  # Only Edge has an MLP without a gate.
        return []
    warnings = []
    if num_frames > 1 and not _EDGE_FEWEST_FRAMES <= num_frames <= _EDGE_MOST_FRAMES:
        warnings.append(
            f"num_frames is {num_frames}, and Cosmos3-Edge is made for {_EDGE_FEWEST_FRAMES} to "
            f"{_EDGE_MOST_FRAMES}, so quality may suffer; NVIDIA uses {_EDGE_USUAL_FRAMES}"
        )
    if width * height > _EDGE_MOST_PIXELS:
        warnings.append(
            f"size is {width}x{height}, and Cosmos3-Edge is made for up to 480p, so quality may "
            "suffer"
        )
    return warnings
