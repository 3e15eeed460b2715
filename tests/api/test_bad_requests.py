import json
from contextlib import closing

import pytest

from reelq.spec.request import MAX_BODY_BYTES
from support.api import http_to, refusal
from support.queues import Queue
from support.service import QUICK
from support.service_fixtures import cluster_is_slow


def body(**fields):
    return json.dumps(QUICK | fields)


BAD_BODIES = {
    "nothing": (b"", "JSON is broken"),
    "cut short": (body()[:-4], "JSON is broken", "column"),
    "not an object": ("[1]", "JSON object", "[1]"),
    "not UTF-8": (b'{"prompt": "caf\xe9"}', "UTF-8"),
    "nested past the parser": ("[" * 200_000, "deeper than 32"),
    "nested past the limit": (body(metadata={"a": json.loads("[" * 40 + "]" * 40)}), "metadata"),
    "no prompt": ("{}", "prompt", "required"),
    "blank prompt": (body(prompt=" \n"), "prompt", "empty"),
    "long prompt": (body(prompt="a" * 100_001), "prompt", "100,001", "100,000"),
    "NUL": (body(prompt="a\0b"), "prompt", "NUL", "remove"),
    "NUL in a key": (body(metadata={"a\0": 1}), "metadata", "NUL"),
    "lone surrogate": (body(negative_prompt="\ud800"), "negative_prompt", "surrogate"),
    "NaN": (body(guidance_scale=float("nan")), "guidance_scale", "NaN", "finite"),
    "infinity by overflow": ('{"prompt": "a", "fps": 1e999}', "fps", "finite"),
    "zero": (body(num_inference_steps=0), "num_inference_steps", "0", "greater than or equal to 1"),
    "huge": (body(num_frames=10**30), "num_frames", "10000", "20001"),
    "endless": ('{"prompt": "a", "seed": ' + "9" * 5000 + "}", "digits"),
    "boolean for a number": (body(seed=True), "seed", "true"),
    "off the grid": (body(size="100x100"), "size", "100x100", "96x96"),
    "too many tokens": (body(size="4096x4096", num_frames=2001), "video tokens", "fewer frames"),
    "another server's field": (body(true_cfg_scale=4), "true_cfg_scale", "guidance_scale"),
    "misspelt field": (body(num_frame=9), "num_frame", "num_frames"),
    "unknown model": (body(model="other"), "model", '"other"', "random:tiny"),
    "unknown pool": (body(pool="other"), "pool", '"other"', "default"),
    "not a URL": (body(webhook_url="hook"), "webhook_url", '"hook"', "https://"),
}


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    """One API for all the bad requests. They are refused before they reach the database."""
    queue = Queue(tmp_path_factory.mktemp("queue"))
    with closing(queue.service):
        queue.join()
        yield http_to(queue.service)


def newest(http):
    return [job["id"] for job in http.get("/jobs", params={"limit": 1}).json()["data"]]


@pytest.mark.parametrize("case", BAD_BODIES)
def test_a_bad_body_gets_a_422_that_explains_it_and_queues_nothing(http, case):
    content, *words = BAD_BODIES[case]
    before = newest(http)
    message = refusal(http.post("/jobs", content=content), 422, "invalid_request")
    assert [word for word in words if word not in message] == [], message
    assert len(message) < 500
    assert newest(http) == before


@pytest.mark.parametrize("deployment", ["embedded"])
def test_the_body_limit_is_exact_whether_or_not_the_length_is_declared(live):
    fits = body().ljust(MAX_BODY_BYTES).encode()
    for send in (bytes, lambda data: iter([data[:1000], data[1000:]])):
        live.succeeded(live.http.post("/jobs", content=send(fits)).json())
        too_large = live.http.post("/jobs", content=send(fits + b" "))
        assert "4,194,304" in refusal(too_large, 413, "request_too_large")
    assert "30,000,000" in refusal(live.http.post("/jobs", content=bytes(30_000_000)), 413)


@cluster_is_slow
def test_a_prompt_as_long_as_nvidias_is_taken(live):
    prompt = {f"shot {n}": "The arm lifts a red box. " * 6 for n in range(100)}
    assert len(json.dumps(prompt)) > 15_000
    assert live.succeeded(live.submit(prompt=prompt))["request"]["prompt"] == prompt


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/jobs?status=done", ["status", '"done"', "succeeded"]),
        ("/jobs?state=failed", ["state", "no such parameter"]),
        ("/jobs?limit=0", ["limit", '"0"', "1"]),
        ("/jobs?cursor=abc", ["cursor", '"abc"', "next_cursor"]),
        ("/jobs?pool=%00", ["pool"]),
        ("/jobs/any?wait=nan", ["wait", '"nan"']),
        ("/jobs/any?wait=-1", ["wait", '"-1"']),
        ("/webhooks/deliveries?cursor=%00", ["cursor"]),
    ],
)
def test_a_bad_parameter_gets_a_422_that_explains_it(http, path, words):
    message = refusal(http.get(path), 422, "invalid_request")
    assert [word for word in words if word not in message] == [], message


def test_other_mistakes_have_the_same_shape(http):
    assert "/docs" in refusal(http.get("/job"), 404, "not_found")
    refusal(http.put("/jobs"), 405, "method_not_allowed")
    refusal(http.get("/jobs/%00%ff"), 404, "not_found")
    long_key = http.post("/jobs", json=QUICK, headers={"Idempotency-Key": "k" * 256})
    assert "Idempotency-Key" in refusal(long_key, 422)
