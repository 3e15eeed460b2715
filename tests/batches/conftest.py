"""An API in the test's process, whose jobs the test ends as it likes."""

import pytest


@pytest.fixture
def bench(queue):
    from support.batches import Bench

    return Bench(queue)


@pytest.fixture
def url(queue):
    from support.batches import serving

    with serving(queue) as url:
        yield url


@pytest.fixture
def client(url):
    from reelq.client import Client

    with Client(url) as client:
        yield client


@pytest.fixture
def reelq(url, monkeypatch, capsys, tmp_path):
    from support.commands import runner

    return runner(url, monkeypatch, capsys, tmp_path)
