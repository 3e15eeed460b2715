"""Asks a language model behind an OpenAI-compatible endpoint, for the upsampler and the judge."""

import asyncio
import base64
import itertools
import json
import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import httpx

from .spec.errors import InvalidRequest, ReelqError
from .spec.jsontext import brief, check_json

T = TypeVar("T")

TIMEOUT_SECONDS = 300
TRIES = 3
_CONNECT_SECONDS = 10
_MOST_BYTES = 4 << 20
_MOST_SEARCHED_CHARACTERS = 200_000
_TOP_LOGPROBS = 5  # Some endpoints give no more.
_PROBE = {"messages": [{"role": "user", "content": "Reply with the word OK."}]}

_CUT_OFF = "The answer was cut off at the model's limit on tokens"
_REFUSALS = (400, 413, 415, 422)
_CRASHES = (500, 502, 504)
_HINTS = {
    401: "check REELQ_LLM_KEY",
    402: "check the account's balance",
    403: "check REELQ_LLM_KEY",
    404: "check REELQ_LLM_MODEL, and that REELQ_LLM_URL ends in /v1",
}
# A 400 may also mean a bad key or an empty balance, unless its words blame the question.
_QUESTION_WORDS = r"too (long|large)|context|image|picture|multimodal|content.?(policy|filter)"
_BUSY_WORDS = r"rate.?limit|too many requests|overloaded"
_SCHEMA_WORDS = r"response_format|schema|grammar"

# Models mark their reasoning as <think>, <thought>, [THINK], <seed:think> and the like.
_REASONING = r"(?:\w+:)?(?:think|thought|reason|analysis|reflection|scratchpad)\w*"
_REASONING_STARTS = re.compile(rf"\s*[<\[◁]\|?(?:begin_of_)?{_REASONING}\|?[>\]▷]", re.I)
_REASONING_ENDS = re.compile(
    rf"[<\[◁]\|?(?:/|end_of_){_REASONING}\|?[>\]▷]|<\|channel\|>final<\|message\|>", re.I
)
_OBJECT_STARTS = re.compile(r'\{\s*"')


class EndpointUnavailable(ReelqError):
    """The endpoint is down, busy or wrongly set up, so the same question may work later."""

    code = "llm_unavailable"

    def __init__(self, message: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after


class QuestionRefused(ReelqError):
    """The endpoint works, but not for this question, as when a text model is shown a picture."""

    code = "llm_refused"


class MalformedAnswer(ReelqError):
    """The model did not answer in the form that was asked for."""

    code = "llm_malformed"


class _Crashed(EndpointUnavailable):
    """The call broke or timed out, which the endpoint or the question may have caused."""


class Answer(NamedTuple, Generic[T]):
    value: T
    model: str


class AnswerToken(NamedTuple):
    """One token of an answer."""

    text: str
    probabilities: dict[str, float]
    """Those of the likeliest tokens at its place, itself among them."""


class Reply(NamedTuple):
    """What a model has said after its reasoning."""

    text: str
    tokens: list[AnswerToken]
    """Empty if the endpoint gives no probabilities."""
    is_cut_off: bool


class _Wishes(NamedTuple):
    """What a question asks for beyond its messages. An endpoint may take only some of it."""

    max_tokens: int | None = None
    schema: dict[str, Any] | None = None
    greedy: bool = False


class _Dialect(NamedTuple):
    """The options that an endpoint takes."""

    temperature: bool
    logprobs: bool
    schema: bool
    limit: str | None
    """The name of its limit on tokens."""

    def options(self, wishes: _Wishes) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if self.limit and wishes.max_tokens:
            options[self.limit] = wishes.max_tokens
        if self.schema and wishes.schema:
            named = {"name": "answer", "strict": True, "schema": wishes.schema}
            options["response_format"] = {"type": "json_schema", "json_schema": named}
        if self.temperature and wishes.greedy:
            options["temperature"] = 0
        if self.logprobs and wishes.greedy:
            options |= {"logprobs": True, "top_logprobs": _TOP_LOGPROBS}
        return options


# The best come first. A schema matters more than a limit, since it keeps a small model to the form.
_DIALECTS = [
    _Dialect(temperature, logprobs, schema, limit)
    for temperature, logprobs, schema in itertools.product((True, False), repeat=3)
    for limit in ("max_tokens", "max_completion_tokens", None)
]


class ChatEndpoint:
    """One endpoint's client. Threads may share it. No error message holds the URL or the key."""

    def __init__(
        self, url: str, model: str | None, key: str | None, timeout: float = TIMEOUT_SECONDS
    ) -> None:
        """`url` is the base that an OpenAI client takes, such as `http://host:8000/v1`."""
        base = httpx.URL(url)
        path = base.path.rstrip("/").removesuffix("/chat/completions")
        self._url = base.copy_with(path=f"{path}/chat/completions")
        self._model, self._key, self._timeout = model, key, timeout
        self._tls = httpx.create_ssl_context()
        self._dialect: _Dialect | None = None
        """The dialect in which the endpoint last answered."""
        self._closed = False

    def close(self) -> None:
        """Make no more calls, not even for a question that is under way."""
        self._closed = True

    def ask(
        self,
        text: str,
        read: Callable[[str], T],
        jpegs: Sequence[bytes] = (),
        max_tokens: int | None = None,
        schema: dict[str, Any] | None = None,
    ) -> Answer[T]:
        """Ask until `read` takes the answer, which it gets without the model's reasoning.

        `read` raises `MalformedAnswer` to have it asked again. Of the errors that this raises,
        only `EndpointUnavailable` concerns other questions too.
        """

        def read_whole(reply: Reply) -> T:
            if reply.is_cut_off:
                raise MalformedAnswer(_CUT_OFF)
            return read(reply.text)

        return self._ask(text, read_whole, jpegs, _Wishes(max_tokens, schema))

    def ask_greedily(
        self, text: str, read: Callable[[Reply], T], jpegs: Sequence[bytes]
    ) -> Answer[T]:
        """Ask as `ask` does, but at temperature 0, and for the probabilities of the tokens."""
        return self._ask(text, read, jpegs, _Wishes(greedy=True))

    def _ask(
        self, text: str, read: Callable[[Reply], T], jpegs: Sequence[bytes], wishes: _Wishes
    ) -> Answer[T]:
        content = [*map(_picture, jpegs), {"type": "text", "text": text}] if jpegs else text
        question = {"messages": [{"role": "user", "content": content}]}
        for _ in range(TRIES):
            try:
                completion = self._complete_in_dialect(question, wishes)
                model = self._model or self._redacted(str(completion.get("model", "")))
                return Answer(read(_reply_of(completion["choices"][0])), model)
            except MalformedAnswer as error:
                failure: ReelqError = MalformedAnswer(
                    f"{TRIES} answers in a row were malformed. {error}"
                )
            except _Crashed as error:
                self._require_up(error)
                failure = QuestionRefused(f"{error}. It answers other questions")
        raise failure

    def _require_up(self, error: ReelqError) -> None:
        """Raise the error as an outage if the endpoint fails the simplest question too."""
        try:
            self._complete(_PROBE)
        except EndpointUnavailable as outage:
            raise EndpointUnavailable(error.message, outage.status, outage.retry_after) from None
        except ReelqError:
            raise EndpointUnavailable(error.message, status=400) from None

    def _complete_in_dialect(self, question: dict[str, Any], wishes: _Wishes) -> dict[str, Any]:
        """Try the dialects until the endpoint takes one, and start with that one next time."""
        known = self._dialect
        dialects = _DIALECTS[_DIALECTS.index(known) :] if known else _DIALECTS
        while True:
            dialect = dialects[0]
            options = dialect.options(wishes)
            try:
                completion = self._complete(question | options)
            except (QuestionRefused, _Crashed) as error:
                untried = [other for other in dialects if other.options(wishes) != options]
                if dialect.limit in options and str(dialect.limit) in error.message:
                    dialects = [other for other in untried if other.limit != dialect.limit]
                elif dialect.schema and re.search(_SCHEMA_WORDS, error.message, re.I):
                    dialects = [other for other in untried if not other.schema]
                elif "logprobs" in options and re.search(r"log.?prob", error.message, re.I):
                    dialects = [other for other in untried if not other.logprobs]
                elif "temperature" in options and "temperature" in error.message.lower():
                    dialects = [other for other in untried if not other.temperature]
                elif isinstance(error, _Crashed) or re.search(_QUESTION_WORDS, error.message, re.I):
                    raise
                else:
                    self._require_up(error)
                    dialects = [] if known else untried
                if not dialects:
                    raise
            else:
                self._dialect = dialect
                return completion

    def _complete(self, question: dict[str, Any]) -> dict[str, Any]:
        """Make one call, and return a chat completion that has a choice."""
        if self._closed:
            raise EndpointUnavailable("The language model's client has been closed")
        named = {"model": self._model} if self._model else {}
        try:
            response, body = asyncio.run(self._post(question | named))
        except TimeoutError:
            raise _Crashed(
                f"The language model's endpoint does not answer in {self._timeout:g} s"
            ) from None
        except httpx.RequestError as error:
            raise EndpointUnavailable(
                f"The language model's endpoint does not answer ({type(error).__name__})"
            ) from None
        try:
            document = json.loads(body)
        except (ValueError, RecursionError):
            document = None
        status = response.status_code
        if response.is_success:
            # A gateway sends its 200 early, and reports a later error in the body.
            match document:
                case {"error": dict(fault)} | {"choices": [{"error": dict(fault)}, *_]} if fault:
                    code = str(fault.get("code"))
                    status = int(code) if re.fullmatch(r"[45][0-9]{2}", code) else 500
                case {"choices": [{"message": dict()}, *_]}:
                    return dict(document)
                case _:
                    status = 500
        raise self._error(response, status, body.decode(errors="replace"))

    async def _post(self, question: dict[str, Any]) -> tuple[httpx.Response, bytes]:
        """Post within one deadline. httpx's own timeouts start again with each byte."""
        headers = {"authorization": f"Bearer {self._key}"} if self._key else {}
        timeout, body = httpx.Timeout(None, connect=_CONNECT_SECONDS), bytearray()
        async with (
            asyncio.timeout(self._timeout),
            httpx.AsyncClient(headers=headers, timeout=timeout, verify=self._tls) as http,
            http.stream("POST", self._url, json=question) as response,
        ):
            async for piece in response.aiter_bytes():
                body += piece
                if len(body) > _MOST_BYTES:
                    raise MalformedAnswer(f"The answer is over {_MOST_BYTES:,} bytes")
        return response, bytes(body)

    def _error(self, response: httpx.Response, status: int, body: str) -> ReelqError:
        """Sort a failed call by its status, which may be the one inside a 200."""
        said = self._redacted(body)
        if response.is_success and re.search(_BUSY_WORDS, said, re.I):
            status = 429
        message = f"The language model's endpoint answered {response.status_code}"
        if said and status not in (401, 403):  # These may quote a part of the key.
            message += f": {said}"
        if status in _HINTS:
            message += f"; {_HINTS[status]}"
        if status in _REFUSALS:
            return QuestionRefused(message)
        wait = response.headers.get("retry-after", "")
        retry_after = float(wait) if re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", wait) else 0
        kind = _Crashed if status in _CRASHES else EndpointUnavailable
        return kind(message, status, retry_after)

    def _redacted(self, text: str) -> str:
        """Shorten the endpoint's words for a message, without its address or the key."""
        text = text.replace(self._url.netloc.decode(), "***")
        if self._key:
            text = text.replace(self._key, "***")
        return "".join(filter(str.isprintable, " ".join(text.split())[:300]))


def last_object(text: str, keys: Collection[str] | None = None) -> dict[str, Any]:
    """Find the last JSON object that has one of `keys`, among sentences and code fences.

    Earlier objects are drafts, so none of them stands in for a last one that is broken.
    """
    text, position = text[-_MOST_SEARCHED_CHARACTERS:], 0
    found: dict[str, Any] | None = None
    try:
        while start := _OBJECT_STARTS.search(text, position):
            try:
                candidate, position = json.JSONDecoder().raw_decode(text, start.start())
            except json.JSONDecodeError as error:
                found, position = None, max(error.pos, start.end())
            else:
                if keys is None or not candidate.keys().isdisjoint(keys):
                    found = candidate
        check_json(found)
    except (ValueError, RecursionError, InvalidRequest):
        found = None
    if found is None:
        raise MalformedAnswer(
            f"The answer holds no whole JSON object of the form asked for: {brief(text, 120)}"
        )
    return found


def _reply_of(choice: dict[str, Any]) -> Reply:
    """Return what a completion's choice says, without the reasoning before it."""
    message = choice["message"]
    is_cut_off = choice.get("finish_reason") == "length"
    if message.get("refusal") or choice.get("finish_reason") == "content_filter":
        reason = message.get("refusal") or "content_filter"
        raise QuestionRefused(f"The language model refused: {brief(reason, 200)}")
    # A server that sees no end of the reasoning puts the whole answer there.
    for field in "content", "reasoning_content", "reasoning":
        if text := _text_of(message.get(field)).strip():
            break
    final = _REASONING_ENDS.split(text)[-1].strip()
    is_reasoning = not final or _REASONING_STARTS.match(final)
    if is_cut_off and (is_reasoning or field != "content"):
        raise MalformedAnswer(_CUT_OFF)
    if is_reasoning:
        raise MalformedAnswer("The answer holds no text beyond the model's reasoning")
    return Reply(final, _final_tokens(choice.get("logprobs")), is_cut_off)


def _final_tokens(logprobs: Any) -> list[AnswerToken]:
    """Return the tokens that follow the reasoning, or none unless they have OpenAI's form."""
    tokens = []
    try:
        for entry in logprobs["content"]:
            likeliest = [*(entry.get("top_logprobs") or []), entry]
            odds = {str(one["token"]): math.exp(min(one["logprob"], 0)) for one in likeliest}
            tokens.append(AnswerToken(str(entry["token"]), odds))
    except (AttributeError, KeyError, TypeError, OverflowError):
        return []
    texts = [token.text for token in tokens]
    reasoning = max((end.end() for end in _REASONING_ENDS.finditer("".join(texts))), default=0)
    ends = itertools.accumulate(map(len, texts))
    return [token for token, end in zip(tokens, ends, strict=True) if end > reasoning]


def _text_of(content: object) -> str:
    """Join a message's content, which is text or a list of parts of any type."""
    match content:
        case str(text) | {"type": "text" | "output_text", "text": str(text)}:
            return text
        case [*parts]:
            return "".join(map(_text_of, parts))
    return ""


def _picture(jpeg: bytes) -> dict[str, Any]:
    url = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
