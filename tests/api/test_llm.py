"""The call to an OpenAI-compatible endpoint, and how it sorts what can go wrong."""

import json
import socket
import threading
import time
from contextlib import suppress

import pytest

from reelq.llm import (
    ChatEndpoint,
    EndpointUnavailable,
    MalformedAnswer,
    QuestionRefused,
    last_object,
)
from support.llm import choice, completion
from support.receiver import reply

DRAFT, FINAL = '{"score": 0.9}', '{"score": 0.1}'
SCHEMA = {"type": "object"}


@pytest.fixture
def endpoint(receiver):
    return ChatEndpoint(f"{receiver.url}/v1/", "big", "sk-secret")


def score_of(text):
    return last_object(text, ["score"])["score"]


def in_a_200(**error):
    return reply(body=json.dumps({"error": error}).encode())


def test_question_carries_model_key_and_pictures(receiver, endpoint):
    receiver.answer = lambda _: completion("Yes")
    assert endpoint.ask("Well?", str, [b"jpeg"]) == ("Yes", "big")
    (asked,) = receiver.received
    assert asked.path == "/v1/chat/completions"
    assert asked.headers["authorization"] == "Bearer sk-secret"
    picture = {"type": "image_url", "image_url": {"url": "data:image/jpeg;base64,anBlZw=="}}
    content = [picture, {"type": "text", "text": "Well?"}]
    assert asked.json == {"model": "big", "messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    "message",
    [
        {"content": f"<thought>First {DRAFT}, but no.</thought>\n{FINAL}"},
        {"content": f"[THINK]{DRAFT}[/THINK]```json\n{FINAL}\n```"},
        {"content": f'I first thought {DRAFT}. Now: {FINAL}. Enjoy {{it}}, or {{"other": 1}}'},
        {"content": f"<|channel|>analysis<|message|>{DRAFT}<|channel|>final<|message|>{FINAL}"},
        {"content": [{"type": "text", "text": FINAL}, {"type": "thinking", "thinking": DRAFT}]},
        {"content": FINAL, "reasoning_content": DRAFT},
        {"content": None, "reasoning_content": f"Perhaps {DRAFT}. No: {FINAL}"},
    ],
)
def test_last_whole_answer_of_the_form_is_taken(receiver, endpoint, message):
    receiver.answer = lambda _: choice(message)
    assert endpoint.ask("Well?", score_of).value == 0.1


@pytest.mark.parametrize(
    "text",
    [
        f"<think>{DRAFT}</think>I cannot say",
        f"<thinking>{DRAFT}",
        f'{DRAFT} and finally {{"score": 0.',
        '{"a": {"score": 1}',
        '{"score": NaN}',
        '{"score": "\\u0000"}',
        '{"score": ' * 5000,
    ],
    ids=lambda text: text[:30],
)
def test_draft_never_stands_in_for_a_missing_answer(receiver, endpoint, text):
    receiver.answer = lambda _: completion(text)
    with pytest.raises(MalformedAnswer, match="3 answers in a row"):
        endpoint.ask("Well?", score_of)


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (b"", "does not answer"),
        (reply(503, b"Loading"), "503: Loading"),
        (reply(500, b"Engine dead"), "500: Engine dead"),
        (reply(401, b"sk-secret is wrong"), "REELQ_LLM_KEY"),
        (reply(400, b"API key sk-secret not valid"), "not valid"),
        (reply(400, b"Your credit balance is too low"), "balance is too low"),
        (reply(200, b"<html>"), "200: <html>"),
        (in_a_200(code=429, message="Not now"), "Not now"),
        (in_a_200(code="insufficient_quota"), "insufficient_quota"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fault_that_every_question_meets_is_an_outage(receiver, endpoint, answer, words):
    receiver.answer = lambda _: answer
    with pytest.raises(EndpointUnavailable, match=words) as raised:
        endpoint.ask("Well?", str, max_tokens=9, schema=SCHEMA)
    assert "sk-secret" not in raised.value.message and receiver.url not in raised.value.message
    assert len(receiver.received) <= 2


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (reply(400, b"No pictures here"), "400: No pictures here"),
        (reply(400, b"Cannot balance a beam"), "400: Cannot balance"),
        (reply(500, b"The tokenizer broke"), "500: The tokenizer broke"),
        (in_a_200(message="Provider returned error"), "Provider returned error"),
        (choice({"content": None, "refusal": "Not this"}), "Not this"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fault_of_one_question_is_final_and_quoted(receiver, endpoint, answer, words):
    receiver.answer = lambda asked: answer if b"Well?" in asked.body else completion("OK")
    with pytest.raises(QuestionRefused, match=words):
        endpoint.ask("Well?", str)


def test_busy_endpoint_says_how_long_to_wait(receiver, endpoint):
    receiver.answer = lambda _: reply(429, retry_after=7)
    with pytest.raises(EndpointUnavailable) as raised:
        endpoint.ask("Well?", str)
    assert (raised.value.status, raised.value.retry_after) == (429, 7)


@pytest.mark.parametrize(
    ("refused", "said", "kept"),
    [
        ("max_tokens", b"Unsupported: 'max_tokens'", {"max_completion_tokens", "response_format"}),
        ("max_tokens", b"Bad request", {"max_completion_tokens", "response_format"}),
        ("response_format", b"json_schema is not supported", {"max_tokens"}),
        ("response_format", b"", {"max_tokens"}),
    ],
)
def test_dialect_is_learnt_once_and_keeps_what_it_can(receiver, endpoint, refused, said, kept):
    receiver.answer = lambda asked: reply(400, said) if refused in asked.json else completion("OK")
    endpoint.ask("Well?", str, max_tokens=9, schema=SCHEMA)
    receiver.received.clear()
    endpoint.ask("And now?", str, max_tokens=9, schema=SCHEMA)
    (asked,) = receiver.received
    assert asked.json.keys() == {"model", "messages", *kept}


def test_answer_that_trickles_is_given_up_on():
    def trickle(listener):
        with suppress(OSError), listener.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 1000\r\n\r\n")
            for _ in range(1000):
                connection.sendall(b" ")
                time.sleep(0.05)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=trickle, args=(listener,), daemon=True).start()
        url, started = f"http://127.0.0.1:{listener.getsockname()[1]}", time.monotonic()
        with pytest.raises(EndpointUnavailable, match=r"does not answer in 0\.5 s"):
            ChatEndpoint(url, "big", None, timeout=0.5).ask("Well?", str)
    assert time.monotonic() - started < 20
