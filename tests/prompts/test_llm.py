"""The call to an OpenAI-compatible endpoint, and how it sorts what can go wrong."""

from contextlib import closing

import pytest

from reelq.llm import ChatEndpoint, EndpointAway, MalformedAnswer, QuestionRefused, object_in
from support.llm import completion
from support.receiver import reply


@pytest.fixture
def endpoint(receiver):
    with closing(ChatEndpoint(f"{receiver.url}/v1/", "big", "sk-secret")) as made:
        yield made


def test_question_carries_model_key_and_pictures(receiver, endpoint):
    receiver.answer = lambda _: completion("Yes")
    assert endpoint.ask("Well?", [b"jpeg"], temperature=0) == ("Yes", "big")
    (asked,) = receiver.received
    assert asked.path == "/v1/chat/completions"
    assert asked.headers["authorization"] == "Bearer sk-secret"
    picture = {"type": "image_url", "image_url": {"url": "data:image/jpeg;base64,anBlZw=="}}
    content = [picture, {"type": "text", "text": "Well?"}]
    messages = [{"role": "user", "content": content}]
    assert asked.json == {"model": "big", "messages": messages, "temperature": 0}


@pytest.mark.parametrize(
    ("answer", "error", "words"),
    [
        (b"", EndpointAway, "does not answer"),
        (reply(503), EndpointAway, "503"),
        (reply(401, b"sk-secret is wrong"), EndpointAway, "REELQ_LLM_KEY"),
        (reply(400, b"No pictures for sk-secret"), QuestionRefused, "No pictures"),
        (reply(200, b"<html>"), MalformedAnswer, "not a chat completion"),
        (completion("{", "length"), MalformedAnswer, "cut off"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fault_is_sorted_by_kind_and_quotes_no_secret(receiver, endpoint, answer, error, words):
    receiver.answer = lambda _: answer
    with pytest.raises(error, match=words) as raised:
        endpoint.ask("Well?")
    assert "sk-secret" not in raised.value.message and receiver.url not in raised.value.message


def test_busy_endpoint_says_how_long_to_wait(receiver, endpoint):
    receiver.answer = lambda _: reply(429, retry_after=7)
    with pytest.raises(EndpointAway) as raised:
        endpoint.ask("Well?")
    assert (raised.value.status, raised.value.retry_after) == (429, 7)


@pytest.mark.parametrize(
    "text", ['{"a": 1}', 'Here:\n```json\n{"a": 1}\n```\nEnjoy {it}', '<think>{?}</think>{"a": 1}']
)
def test_object_is_found_among_other_words(text):
    assert object_in(text) == {"a": 1}


@pytest.mark.parametrize("text", ["", "[1]", '{"a": {"b": 1}', '{"a": NaN}', '{"a": "\\u0000"}'])
def test_broken_or_unstorable_object_is_malformed(text):
    with pytest.raises(MalformedAnswer):
        object_in(text)
