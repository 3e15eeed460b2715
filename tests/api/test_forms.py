"""Forms are read as their senders mean them, in any chunks, and refused past their limits."""

import base64
import json
from urllib.parse import quote, urlencode

import httpx
import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from reelq.api import forms
from reelq.media.inputs import Probe
from support.api import http_to

URLENCODED = {"Content-Type": "application/x-www-form-urlencoded"}
LARGE = np.random.default_rng(0).bytes(200_000)
DATA_URL = f"data:image/png;base64,{base64.b64encode(LARGE).decode()}"


@pytest.fixture
def database():
    return "sqlite"


@pytest.fixture
def http(queue, monkeypatch):
    monkeypatch.setattr("reelq.api.uploads.probe", lambda file: Probe("image", 64, 48))
    return http_to(queue.service)


def as_text_parts(fields):
    return [(name, (None, value)) for name, value in fields]


def post_both_ways(http, fields, path="/v1/videos"):
    fields = [("prompt", "A cart"), *fields]
    yield http.post(path, files=as_text_parts(fields))
    yield http.post(path, content=urlencode(fields), headers=URLENCODED)


def message_of(answer, status):
    assert answer.status_code == status, answer.text
    return answer.json()["error"]["message"]


@seed(0)
@settings(max_examples=60, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.text("ab[]é _", min_size=1), st.text("a%+&= é\r\n-x")), min_size=1),
    st.integers(1, 40),
)
def test_fields_survive_any_chunking(fields, size):
    headers = {"Content-Type": "multipart/form-data; boundary=xyz"}
    multipart = httpx.Request("POST", "/", files=as_text_parts(fields), headers=headers).read()
    for parts, body in (
        (forms.MultipartReader((), b"xyz"), multipart),
        (forms.UrlencodedReader(()), urlencode(fields).encode()),
    ):
        for start in range(0, len(body), size):
            parts.write(body[start : start + size])
        assert parts.finish().multi_items() == fields


def test_a_long_data_url_becomes_the_same_upload_as_its_file(http, queue):
    upload = http.post("/uploads", files={"file": LARGE}).json()["id"]
    for field in [
        ("image_reference", DATA_URL),
        ("image_reference", f"data:,{quote(LARGE, safe='')}"),
        ("image_reference", json.dumps([{"image_url": {"url": DATA_URL}}])),
        ("image_reference", json.dumps({"image_url": DATA_URL}).replace("/", "\\/")),
        ("input_reference[image_url]", DATA_URL),
    ]:
        for answer in post_both_ways(http, [field]):
            assert queue.get(answer.raise_for_status().json()["id"]).request["input"] == upload


def test_a_long_reference_that_is_not_one_data_url_is_refused(http):
    for text in (json.dumps([[]] * 30_000), "x" * 70_000, json.dumps([DATA_URL] * 2)):
        for answer in post_both_ways(http, [("image_reference", text)]):
            assert "image_reference: This text has" in message_of(answer, 400)


def test_a_form_past_a_limit_is_refused(http, monkeypatch):
    monkeypatch.setattr(forms, "MAX_TEXT_BYTES", 150_000)
    monkeypatch.setattr(forms, "MAX_LONG_TEXT_BYTES", 400_000)
    for fields, path, status, words in [
        ([("a", "x" * 60_000)] * 3, "/v1/videos", 413, "150,000 bytes"),
        ([("image_reference", "x" * 160_000)], "/uploads", 413, "150,000 bytes"),
        ([("image_reference", "x" * 400_001)], "/v1/videos", 413, "400,000 bytes"),
        ([("image_reference[]", "x" * 70_000)] * 2, "/v1/videos", 400, "second file"),
        ([("a", "b")] * 1000, "/v1/videos", 400, "1000 fields"),
    ]:
        for answer in post_both_ways(http, fields, path):
            assert words in message_of(answer, status)
    assert "8 files" in message_of(http.post("/uploads", files=[("file", b"x")] * 9), 422)


def test_text_that_is_not_utf8_is_latin1_in_a_multipart_form_and_refused_otherwise(http):
    answer = http.post("/v1/videos", files=as_text_parts([("prompt", b"caf\xe9")]))
    assert answer.json()["prompt"] == "café"
    answer = http.post("/v1/videos", content="prompt=caf%E9", headers=URLENCODED)
    assert "UTF-8" in message_of(answer, 400)
