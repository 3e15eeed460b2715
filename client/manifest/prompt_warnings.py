"""Foresees the warnings that depend on a row's own prompt, for a dry run."""

from collections.abc import Collection, Iterator
from typing import Any

from ...spec.prompts import plain_text, unknown_words
from ...spec.request import JobRequest

_USUAL_LIMIT = JobRequest.model_fields["max_sequence_length"].default


def warnings_for(request: dict[str, Any], model: str, vocabulary: Collection[str]) -> Iterator[str]:
    """Only a worker can count tokens. But a word is at least one, so some cuts are certain."""
    limit = request.get("max_sequence_length", _USUAL_LIMIT)
    text = plain_text(request["prompt"])
    if (words := len(text.split())) > limit:
        yield (
            f"prompt has {words} words, and will be cut to {limit} tokens; raise "
            "max_sequence_length to keep it whole"
        )
    if "action_mode" not in request:  # Such a prompt is wrapped in further words.
        yield from unknown_words(text, model, vocabulary)
