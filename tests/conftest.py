"""Fixtures for every test folder.

Imports stay inside the functions: the engine's tests also run on GPU machines that have no
database drivers.
"""

import gc
import os
import signal

import pytest

pytest_plugins = ["support.service_fixtures"]


def pytest_configure():
    # A shell's `&` makes children ignore Ctrl-C, and the commands that we start would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Threads that spin while idle would starve the other process that runs tests.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def pytest_collection_finish():
    # Otherwise every full garbage collection walks all that the test modules have imported.
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.device_count():
            pytest.skip("needs a CUDA device")


# All tests of a process share these servers, so a test that kills or freezes one brings it back.


@pytest.fixture(scope="session")
def postgres():
    from support.servers import Postgres

    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def redis_server():
    from support.servers import Redis

    with Redis() as server:
        yield server


@pytest.fixture(scope="session")
def seaweed():
    from support.servers import Seaweed

    with Seaweed() as server:
        yield server


@pytest.fixture
def job_service(new_site, deployment):
    """The job layer of a new site with no processes, in each deployment."""
    from support.api import service_of

    with service_of(new_site(deployment)) as service:
        yield service


@pytest.fixture
def ruled_out():
    """The kernels that this process does without. Later tests have them all again."""
    from reelq.engine.kernels.choice import ruled_out

    yield ruled_out
    ruled_out.clear()


@pytest.fixture
def receiver():
    from support.receiver import Receiver

    with Receiver() as server:
        yield server


@pytest.fixture
def strict_store(seaweed, tmp_path, monkeypatch):
    """An https store under our IAM policy. The environment's AWS_* variables point at it."""
    from support.tls import StrictStore

    with StrictStore(seaweed, tmp_path) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server
