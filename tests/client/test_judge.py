"""`reelq batch judge`, against an endpoint that the test controls."""

import base64
import io
import json
import re
import subprocess
import sys
import threading
from collections import Counter

import pytest
from PIL import Image

from reelq.client import judge
from reelq.client.verdicts import read_rating
from reelq.llm import AnswerToken, MalformedAnswer, Reply
from support import batches
from support.llm import completion, with_odds
from support.receiver import reply
from support.samples import counting, video
from support.service import until

on_sqlite = pytest.mark.parametrize("database", ["sqlite"])


@pytest.fixture
def ask(reelq, bench, receiver, monkeypatch):
    """Runs the command on a batch of six clips that can be decoded."""
    clip = video(counting(9))
    monkeypatch.setattr(batches, "clip_of", lambda request: clip)
    monkeypatch.setattr(judge, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setenv("REELQ_LLM_URL", f"{receiver.url}/v1")
    monkeypatch.setenv("REELQ_LLM_KEY", "secret")
    bench.add(batches.rows(6, metadata={"color": "red"}))
    bench.run(*["ok"] * 6)
    receiver.answer = scoring
    return lambda *flags, question="Is it {color}?", status=0: reelq(
        "batch", "judge", "b", "--question", question, *flags, status=status
    )


def row_of(received):
    return int(re.search(rb"take (\d)", received.body)[1])


def scoring(received):
    return completion({"answer": "Perhaps", "score": row_of(received) / 10})


def scores(bench):
    return [row.verdict and row.verdict.score for row in bench.rows()]


@on_sqlite
def test_verdicts_are_stored_and_only_a_threshold_rejects(ask, bench, receiver):
    assert "6 clip(s) judged" in ask("--frames", 3).out
    *pictures, text = receiver.received[0].json["messages"][0]["content"]
    files = [
        base64.b64decode(picture["image_url"]["url"].partition(",")[2]) for picture in pictures
    ]
    assert len(set(files)) == 3 and Image.open(io.BytesIO(files[0])).format == "JPEG"
    assert "Is it red?" in text["text"]
    assert receiver.received[0].headers["authorization"] == "Bearer secret"
    assert bench.rows()[2].verdict.model_dump() == dict(
        score=0.2,
        answer="Perhaps",
        model="stand-in",
        question="Is it {color}?",
        label="model-labelled",
    )
    assert bench.do("get").rejected == 0

    bench.review("accept", "0")
    assert "0 clip(s) judged, 6 judged before, 2 rejected" in ask("--reject-below", 0.3).out
    assert [row.id for row in bench.rows(status=["rejected"])] == ["1", "2"]
    assert len(receiver.received) == 6
    assert "4 of them had another score" in ask(question="Is it sharp?").err
    assert "no column to fill {colour}" in ask(question="Is it {colour}?", status=1).err
    assert "not a score from 0 to 1" in ask("--reject-below", 50, status=1).err


@on_sqlite
def test_it_survives_a_busy_endpoint_and_malformed_answers(ask, bench, receiver):
    asked, at_once, both_are_in = Counter(), threading.Semaphore(2), threading.Barrier(2)
    trouble = [
        reply(429, Retry_After=0),
        reply(503),
        completion("Nice!"),
        completion("{", "length"),
    ]

    def answer(received):
        if not at_once.acquire(blocking=False):
            return reply(401)
        asked[row := row_of(received)] += 1
        if row < 2 and asked[row] == 1:
            both_are_in.wait(30)
        at_once.release()
        if row == 4:
            return completion({"score": 7})
        return trouble[asked[row] - 1] if asked[row] <= len(trouble) else scoring(received)

    receiver.answer = answer
    said = ask("--concurrency", 2, "--reject-below", 0.05, status=1)
    assert "1 clip(s) got no verdict" in said.err and "score is 7" in said.err
    assert scores(bench) == [0, 0.1, 0.2, 0.3, None, 0.5] and bench.do("get").rejected == 1
    receiver.answer = scoring
    assert json.loads(ask("--json").out)["judged"] == 1


@on_sqlite
def test_a_wrong_setting_stops_it_at_once(ask, receiver, monkeypatch):
    receiver.answer = lambda received: reply(401)
    assert "check REELQ_LLM_KEY" in ask("--concurrency", 1, status=1).err
    assert len(receiver.received) == 1
    monkeypatch.delenv("REELQ_LLM_URL")
    assert "--llm-url" in ask(status=1).err


@pytest.mark.slow
@on_sqlite
def test_killed_halfway_it_resumes_with_no_gap_or_repeat(ask, bench, receiver):
    receiver.answer = lambda got: scoring(got) if row_of(got) < 3 else receiver.hang(got)
    command = ["-m", "reelq", "batch", "judge", "b", "--question", "Is it {color}?"]
    with subprocess.Popen([sys.executable, *command, "--concurrency", "1"]) as process:
        try:
            until(lambda: len(receiver.received) == 4, "the fourth question")
        finally:
            process.kill()
    receiver.answer = scoring
    ask()
    assert sorted(map(row_of, receiver.received[4:])) == [3, 4, 5]
    assert scores(bench) == [n / 10 for n in range(6)]


@on_sqlite
def test_the_score_is_the_probability_of_yes_under_its_own_name(ask, bench, receiver):
    bench.score(0.9)
    receiver.answer = lambda got: with_odds("No.", ("No", {"No": 0.6, " yes": 0.1, "Yes": 0.1}))
    assert (
        "6 clip(s) judged, 0 judged before, 6 rejected"
        in ask("--score", "red", "--hide-prompt", "--reject-below", 0.3).out
    )
    asked = receiver.received[0].json
    assert (asked["temperature"], asked["logprobs"]) == (0, True)
    *pictures, text = asked["messages"][0]["content"]
    assert len(pictures) == 5 and "A robot" not in text["text"]
    found = {name: verdict.score for name, verdict in bench.rows()[0].scores.items()}
    assert found == {"default": 0.9, "red": pytest.approx(0.25)}
    assert "use another name" in ask("--score", "fidelity", status=1).err
    assert len(receiver.received) == 6


@on_sqlite
def test_an_endpoint_that_refuses_the_options_is_scored_by_its_first_word(ask, bench, receiver):
    def answer(received):
        for option in "temperature", "logprobs":
            if option in received.json:
                return reply(400, f"Unsupported parameter: {option}".encode())
        return completion("Yes, and no doubt" if row_of(received) % 2 else "no", "length")

    receiver.answer = answer
    ask("--concurrency", 1)
    assert scores(bench) == [0, 1] * 3
    assert len(receiver.received) == 2 + 6


@on_sqlite
def test_probabilities_are_those_of_the_answer_and_not_of_the_reasoning(ask, bench, receiver):
    tokens = [("No", {"No": 1}), ("</think>", {}), ("\n**", {}), ("Yes", {"Yes": 0.8, "No": 0.2})]
    receiver.answer = lambda got: with_odds("No</think>\n**Yes", *tokens)
    ask()
    assert scores(bench) == [pytest.approx(0.8)] * 6


@on_sqlite
def test_the_source_is_shown_beside_the_clip_at_the_same_moment(ask, bench, client, receiver):
    assert "leave --source out" in ask("--source", status=1).err
    source = client.upload(video([250 - 5 * frame for frame in counting(9)]))
    bench.add(batches.rows(1, input=source, controls={"edge": {}}, size="64x48", num_frames=9))
    bench.run("ok")
    bench.review("prune", *"12345")
    ask("--source", "--frames", 3, question="Is it the same scene?")
    *pictures, text = receiver.received[0].json["messages"][0]["content"]
    assert "the source video is on the left" in text["text"]
    for number, picture in zip([0, 4, 8], pictures, strict=True):
        both = Image.open(
            io.BytesIO(base64.b64decode(picture["image_url"]["url"].partition(",")[2]))
        )
        assert both.size == (128, 48)
        greys = [both.getpixel((x, 24))[0] for x in (32, 96)]
        assert greys == pytest.approx([250 - 20 * number, 4 * number], abs=4)


def test_answers_are_read_as_models_give_them():
    def score(text, *tokens):
        return read_rating(Reply(text, list(tokens), is_cut_off=False)).score

    readable = {
        'Is {"score": 0} right?```json\n{"score": "0.5"}\n```': 0.5,
        "<answer>\nYes.\n</answer>": 1,
        "**No**, it is blue": 0,
        "Answer: YES": 1,
        '{"answer": "Yes, mostly", "score": 0.7}': 0.7,
    }
    assert {text: score(text) for text in readable} == readable
    assert score("No", AnswerToken("▁No", {"▁No": 0.75})) == 0.25
    assert score("No", AnswerToken("Yes", {"Yes": 0.9, "No": 0.1})) == 0
    for text in (
        '{"score": 1} {"answer": "no"}',
        "Nothing moves",
        '{"score": NaN}',
        '{"score": -1}',
        '{"answer": "yes"}',
    ):
        with pytest.raises(MalformedAnswer):
            score(text)
