"""Decides which models get guardrails, and checks that they load before a model is downloaded."""

import functools
import logging
import os
import subprocess
import threading

from ...processes import python_command, python_path
from ...spec.card import ModelCard
from ...spec.errors import CannotServe
from ...spec.options import EngineOptions
from ...spec.presets import PUBLISHED_MODELS, RANDOM_MODELS

log = logging.getLogger(__name__)

GUARDRAILS_REMEDY = (
    "Install reelq with its extra `[guardrails]`, request access to "
    "https://huggingface.co/nvidia/Cosmos-1.0-Guardrail and set HF_TOKEN; or pass "
    "--no-guardrails, where the model's licence allows"
)

_one_replica_at_a_time = threading.Lock()


def with_policy(card: ModelCard, options: EngineOptions) -> ModelCard:
    """Return the card with guardrails turned on or off, as the model and the options demand."""
    required = options.require_guardrails
    on = required or (options.guardrails and _is_nvidias(card))
    return card.model_copy(update={"guardrails": on, "guardrails_required": required})


def _is_nvidias(card: ModelCard) -> bool:
    """Recognise NVIDIA's hub models by their name, and a copy or fine-tune by its shape."""
    if (card.base or card.name).lower().startswith("nvidia/"):
        return True
    if card.name in RANDOM_MODELS:
        return False
    return _shape(card) in map(_shape, PUBLISHED_MODELS.values())


def _shape(card: ModelCard) -> tuple[int, int]:
    config = card.architecture.transformer
    return config.hidden_size, config.num_hidden_layers


def require_guardrails_load() -> None:
    """Raise `CannotServe` with the remedy if the guardrails do not load."""
    with _one_replica_at_a_time:
        cause = why_guardrails_fail()
    if cause:
        raise CannotServe(f"The guardrails are on, and do not load. {GUARDRAILS_REMEDY}. ({cause})")


@functools.cache
def why_guardrails_fail() -> str | None:
    """Try the guardrails, and return the cause if they do not load.

    A child process does that, so that the worker need not load torch and gigabytes of models.
    """
    log.info("Trying the guardrails, whose models are downloaded on first use")
    child = subprocess.run(
        python_command(f"{__package__}.checker"),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        env=os.environ | python_path(),
    )
    if child.returncode == 0:
        return None
    output = " ".join(child.stdout.decode(errors="replace").split())
    return output[:400] or f"The attempt ended with status {child.returncode}"
