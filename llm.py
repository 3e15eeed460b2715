"""Asks a language model behind an OpenAI-compatible endpoint. Upsampling and judging both do."""

import base64
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import httpx

from .spec.errors import InvalidRequest, ReelqError
from .spec.jsontext import brief, check_json

TIMEOUT_SECONDS = 300
_CONNECT_SECONDS = 10
_MOST_BYTES = 4 << 20
# These statuses blame the question. Any other error would meet every question alike.
_REFUSALS = (400, 413, 415, 422)
_HINTS = {
    401: "check REELQ_LLM_KEY",
    403: "check REELQ_LLM_KEY",
    404: "check REELQ_LLM_MODEL, and that REELQ_LLM_URL ends in /v1",
}


class EndpointAway(ReelqError):
    """The endpoint is down, busy or wrongly set up, so the same question may work later."""

    code = "llm_unavailable"

    def __init__(self, message: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after


class QuestionRefused(ReelqError):
    """The endpoint will never take this question, as when a text model is shown a picture."""

    code = "llm_refused"


class MalformedAnswer(ReelqError):
    """The model did not answer in the form that was asked for. Asking again may help."""

    code = "llm_malformed"


class Answer(NamedTuple):
    text: str
    model: str


class ChatEndpoint:
    """Safe to share between threads. No error message holds the URL or the key."""

    def __init__(
        self, url: str, model: str | None, key: str | None, timeout: float = TIMEOUT_SECONDS
    ) -> None:
        """`url` is the base that an OpenAI client takes, such as `http://host:8000/v1`."""
        base = httpx.URL(url)
        path = base.path.rstrip("/").removesuffix("/chat/completions")
        self._url = base.copy_with(path=f"{path}/chat/completions")
        self._model, self._key = model, key
        self._http = httpx.Client(
            headers={"authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(timeout, connect=_CONNECT_SECONDS),
        )

    def close(self) -> None:
        self._http.close()

    def ask(self, text: str, jpegs: Sequence[bytes] = (), **options: Any) -> Answer:
        """Ask once. `options` are further fields of the request, such as `temperature`."""
        content = [*map(_picture, jpegs), {"type": "text", "text": text}] if jpegs else text
        question = {"messages": [{"role": "user", "content": content}], **options}
        body = self._post(question | ({"model": self._model} if self._model else {}))
        try:
            completion = json.loads(body)
            choice = completion["choices"][0]
            said = choice["message"]["content"]
        except (ValueError, LookupError, TypeError, RecursionError):
            raise MalformedAnswer("The endpoint's answer is not a chat completion") from None
        if choice.get("finish_reason") == "length":
            raise MalformedAnswer("The answer was cut off at the model's limit on tokens")
        if not isinstance(said, str):
            raise MalformedAnswer("The answer holds no text")
        return Answer(said, self._model or self._quotable(str(completion.get("model", ""))))

    def _post(self, question: dict[str, Any]) -> bytes:
        body = b""
        try:
            with self._http.stream("POST", self._url, json=question) as response:
                for piece in response.iter_bytes():
                    if len(body := body + piece) > _MOST_BYTES:
                        raise MalformedAnswer(f"The answer is over {_MOST_BYTES:,} bytes")
        except httpx.ReadTimeout:
            raise EndpointAway(
                f"The language model's endpoint does not answer in {self._http.timeout.read:g} s"
            ) from None
        except httpx.RequestError as error:
            raise EndpointAway(
                f"The language model's endpoint does not answer ({type(error).__name__})"
            ) from None
        status = response.status_code
        if status in _REFUSALS:
            reason = self._quotable(body.decode(errors="replace"))
            raise QuestionRefused(f"The language model's endpoint answered {status}: {reason}")
        if not response.is_success:
            hint = f"; {_HINTS[status]}" if status in _HINTS else ""
            wait = response.headers.get("retry-after", "")
            raise EndpointAway(
                f"The language model's endpoint answered {status}{hint}",
                status,
                float(wait) if re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", wait) else 0,
            )
        return body

    def _quotable(self, text: str) -> str:
        text = text.replace(self._key, "***") if self._key else text
        return "".join(filter(str.isprintable, " ".join(text.split())[:300]))


def object_in(answer: str) -> dict[str, Any]:
    """The JSON object in an answer. Models often add reasoning, a code fence or a sentence."""
    text = answer.rpartition("</think>")[2]
    with suppress(ValueError, RecursionError, InvalidRequest):
        found: dict[str, Any] = json.JSONDecoder().raw_decode(text, text.index("{"))[0]
        check_json(found)
        return found
    raise MalformedAnswer(f"The answer holds no valid JSON object: {brief(text.strip(), 120)}")


def _picture(jpeg: bytes) -> dict[str, Any]:
    url = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
