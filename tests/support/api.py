"""The API inside the test's own process, for tests that need no worker."""

import contextlib
import os
from unittest import mock

from fastapi.testclient import TestClient

from reelq.api.app import create_app
from reelq.jobs.service import JobService
from reelq.jobs.settings import Settings


@contextlib.contextmanager
def service_of(site):
    site.migrate()
    with mock.patch.dict(os.environ, site.env, clear=True):
        service = JobService(Settings())
    with contextlib.closing(service):
        service.prepare()
        yield service


def http_to(service, key=None, **options):
    """A client of a new app. The app's lifespan does not run, so it sends no webhook."""
    app = create_app(service, **options)
    return TestClient(app, base_url="http://127.0.0.1:8000", headers=bearer(key) if key else {})


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def refusal(answer, status, code=None):
    """The message of an answer that must be this error."""
    assert answer.status_code == status, answer.text
    assert answer.json().keys() == {"error"}
    assert answer.json()["error"].keys() == {"code", "message"}
    assert code in (None, answer.json()["error"]["code"])
    return answer.json()["error"]["message"]
