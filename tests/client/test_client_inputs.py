"""The keywords of `submit`, and the forms that inputs and downloads may take."""

import base64
import inspect
import io
import json
import os
from typing import Literal, get_args, get_origin

import pytest

from reelq.client import ApiError, Client, ReelqError
from reelq.client.inputs import ControlFields, LoraFields, ViewFields
from reelq.spec.controls import Control
from reelq.spec.request import JobRequest, Lora
from reelq.spec.views import CameraView
from support.receiver import reply
from support.samples import counting, image, video
from support.service import QUICK

embedded_only = pytest.mark.parametrize("deployment", ["embedded"])


@pytest.fixture
def url(live):
    return live.url


def plain_types(annotation):
    """The choices and the classes in an annotation, at any depth."""
    if get_origin(annotation) is Literal:
        return set(get_args(annotation))
    inner = [plain_types(argument) for argument in get_args(annotation)]
    return set().union(*inner) if inner else {annotation}


def test_the_typed_keywords_are_the_requests_fields():
    keywords = inspect.signature(Client.submit).parameters
    assert keywords.keys() - {"self", "idempotency_key", "fields"} == JobRequest.model_fields.keys()
    for name, field in JobRequest.model_fields.items():
        theirs, ours = plain_types(field.annotation), plain_types(keywords[name].annotation)
        choices = {kind for kind in theirs if isinstance(kind, str)}
        assert {kind for kind in ours if isinstance(kind, str)} == choices, name
        assert theirs & {bool, int, float, str} <= ours, name
    assert ControlFields.__annotations__.keys() == Control.model_fields.keys()
    assert ViewFields.__annotations__.keys() == CameraView.model_fields.keys()
    assert LoraFields.__annotations__.keys() == Lora.model_fields.keys()


def test_false_and_unknown_keywords_are_sent_and_none_is_not(receiver):
    with Client(receiver.url) as client, pytest.raises(ApiError):
        client.submit("a", seed=0, lossless=False, size=None, of_a_newer_server=1)
    sent = {"prompt": "a", "seed": 0, "lossless": False, "of_a_newer_server": 1}
    assert receiver.received[0].json == sent


def through_a_pipe(content):
    reading, writing = os.pipe()
    os.write(writing, content)
    os.close(writing)
    return os.fdopen(reading, "rb")


@embedded_only
def test_every_form_of_an_image_is_the_same_upload(client, tmp_path):
    (path := tmp_path / "a.png").write_bytes(content := image())
    (just_written := io.BytesIO()).write(content)
    data_url = f"data:image/png;base64,{base64.b64encode(content).decode()}"
    with path.open("rb") as file, through_a_pipe(content) as pipe:
        forms = path, str(path), content, bytearray(content), just_written, file, pipe, data_url
        assert len({client.upload(form) for form in forms}) == 1
        assert not file.closed


def test_a_pipe_is_sent_whole_on_a_retry(receiver):
    upload = json.dumps({"id": "image_1", "bytes": 1, "width": 1, "height": 1}).encode()
    answers = iter([reply(503), reply(200, upload)])
    receiver.answer = lambda _: next(answers)
    with Client(receiver.url) as client, through_a_pipe(image()) as pipe:
        assert client.upload(pipe) == "image_1"
    assert [image() in sent.body for sent in receiver.received] == [True, True]


@embedded_only
def test_submit_uploads_its_inputs_and_a_clip_comes_as_bytes_or_into_a_file(live, client, tmp_path):
    (start := tmp_path / "start.png").write_bytes(image())
    (depth := tmp_path / "depth.mp4").write_bytes(video(counting(5)))
    controls = {"depth": {"input": depth, "weight": 2}, "seg": {"input": depth.read_bytes()}}
    started = client.submit(**QUICK, input=str(start))
    steered = client.wait(client.submit(**QUICK, controls=controls))
    assert started.request["input"] == client.upload(start)
    uploads = {control["input"] for control in steered.request["controls"].values()}
    assert uploads == {client.upload(depth)}
    assert controls["depth"] == {"input": depth, "weight": 2}

    file = io.BytesIO()
    assert client.download(started, file) is file
    assert client.download(started) == file.getvalue() == live.download({"id": started.id})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input": "missing.png"}, 'input: "missing.png" is no file'),
        ({"controls": {"seg": {"input": "missing.mp4"}}}, "controls.seg.input: "),
        ({"controls": {"seg": "seg.mp4"}}, "controls.seg: should be a dict"),
        ({"input": io.StringIO("text")}, 'opened with "rb"'),
        ({"input": 7}, "bytes, or a file"),
        ({"input": "data:image/png;base64"}, "is not like data:"),
    ],
)
def test_an_input_that_cannot_be_sent_is_refused_with_its_cause(receiver, fields, words):
    with Client(receiver.url) as client, pytest.raises(ReelqError, match=words):
        client.submit("a", **fields)
    assert receiver.received == []
