"""Asks the language model for one structured prompt, and checks its answer."""

import json
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ...jobs.settings import Settings
from ...llm import Answer, ChatEndpoint, MalformedAnswer, last_object
from ...spec.errors import CannotServe, InvalidRequest
from ...spec.jsontext import brief
from ...spec.request import parse_request
from .forms import CAPTIONS, IMAGE_FORM, VIDEO_FORM, schema_of

# This is several times a whole prompt, which leaves room for a model's reasoning.
_MOST_TOKENS = 8192
_FEWEST_KEYS = 3
_REFUSAL = re.compile(
    r"\W*(sorry|as an ai|i(.m| am) (sorry|unable|not able)|i (can.?(no)?t|won.t|will not|apolog))",
    re.IGNORECASE,
)
_TEMPLATE = """\
You write prompts for a model that generates realistic video and images.
Expand the description at the end into a detailed prompt for {clip}.

- Keep every fact in the description, and contradict none. Invent plausible details for the rest.
- Describe only what can be seen or heard. Be concrete, and write in English.
- Motion must be physically possible, and must fit in the time. Use one shot unless told otherwise.
- If a picture is attached, it is the first frame. Take the subjects, place and camera from it,
  except where the description says otherwise.
- Leave a text or a list empty where it does not apply.

Answer with one JSON object and nothing else. Use these keys in this order, with your own values:

{form}

The description:

{prompt}
"""


class PromptWriter:
    """Has the language model in the settings write structured prompts."""

    def __init__(self, settings: Settings) -> None:
        assert settings.llm_url
        key = settings.llm_key.get_secret_value().strip() if settings.llm_key else ""
        self._endpoint = ChatEndpoint(
            settings.llm_url, settings.llm_model, key or None, settings.llm_timeout_seconds
        )
        path = settings.upsample_template
        self._template = _read_template(path) if path else _TEMPLATE

    def close(self) -> None:
        self._endpoint.close()

    def write(
        self, description: str, seconds: float | None, jpegs: Sequence[bytes]
    ) -> Answer[dict[str, Any]]:
        """Return a structured prompt, and the model that wrote it. `seconds` is None for an
        image."""
        form = IMAGE_FORM if seconds is None else VIDEO_FORM
        values = {
            "prompt": description,
            "clip": "a still image" if seconds is None else f"a video of {seconds:.1f} seconds",
            "form": json.dumps(form),
        }
        # All placeholders are filled in one pass, so that braces in a description stay as they are.
        text = re.sub(r"\{(prompt|clip|form)\}", lambda name: values[name[1]], self._template)
        asked_for = form if "{form}" in self._template else None
        schema = schema_of(asked_for) if asked_for else None
        return self._endpoint.ask(
            text, partial(_parse_prompt, asked_for), jpegs, _MOST_TOKENS, schema
        )


def _read_template(path: Path) -> str:
    try:
        template = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise CannotServe(f"REELQ_UPSAMPLE_TEMPLATE cannot be read: {error}") from None
    if "{prompt}" not in template:
        raise CannotServe(f"REELQ_UPSAMPLE_TEMPLATE: {path} needs {{prompt}} where the prompt goes")
    return template


def _parse_prompt(form: dict[str, Any] | None, answer: str) -> dict[str, Any]:
    """Return the prompt in an answer, or raise `MalformedAnswer`.

    Refusals also come as JSON, and small models may return the form unfilled.
    """
    prompt = last_object(answer, form)
    if any(isinstance(value, str) and _REFUSAL.match(value) for value in prompt.values()):
        raise MalformedAnswer(f"The answer is a refusal: {brief(prompt, 120)}")
    if form:
        filled = {key for key, hint in form.items() if prompt.get(key) and prompt[key] != hint}
        if len(filled) < _FEWEST_KEYS and filled.isdisjoint(CAPTIONS):
            raise MalformedAnswer(f"The answer does not describe the clip: {brief(prompt, 120)}")
    try:
        parse_request({"prompt": prompt})
    except InvalidRequest as error:
        raise MalformedAnswer(f"The answer is no usable {error}") from None
    return prompt
