"""Every documented route, under generated requests. No worker runs."""

import contextlib

import httpx
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis.specs.openapi import checks

from reelq.api.app import create_app
from reelq.jobs.auth import keys
from reelq.jobs.auth.address_guard import GuardedTransport
from reelq.jobs.batches.service import BatchService
from reelq.jobs.webhooks import outbox
from reelq.spec.batch import NewBatch
from reelq.spec.job import Tenant
from reelq.spec.request import JobRequest
from support.api import bearer
from support.service import QUICK

NEED_A_WORKER = ("/health", "/v1/videos/sync", "/v1/images/generations")
CHECKS = [
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]


@pytest.fixture
def headers(job_service):
    return bearer(keys.create(job_service.db, "fuzz", admin=True)[1])


@pytest.fixture
def schema(job_service, headers, monkeypatch):
    def dial_nothing(transport, request):
        raise httpx.ConnectError("generated URLs are never dialled")

    monkeypatch.setattr(GuardedTransport, "handle_async_request", dial_nothing)
    job_service.waiters.dismiss()  # Or a generated ?wait would be waited out.
    app = create_app(job_service)
    app.router.lifespan_context = lambda app: contextlib.nullcontext()
    return schemathesis.openapi.from_asgi("/openapi.json", app)


def fuzz(operation, headers, real_ids, examples):
    """Return the statuses seen. Half the requests get real ids, as generated ones find nothing."""
    statuses = set()
    valid_or_not = st.one_of(*map(operation.as_strategy, schemathesis.GenerationMode))

    @seed(0)
    @settings(
        max_examples=examples * (3 if operation.body else 1),
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(valid_or_not, st.booleans())
    def send(case, use_real_ids):
        if use_real_ids:
            case.path_parameters |= {k: v for k, v in real_ids.items() if k in case.path_parameters}
        answer = case.call(headers=headers)
        statuses.add(answer.status_code)
        assert answer.status_code < 500 or case.path in NEED_A_WORKER, answer.text
        case.validate_response(answer, checks=CHECKS)

    send()
    return statuses


@pytest.mark.parametrize(
    ("deployment", "examples"),
    [
        ("embedded", 2),
        pytest.param("embedded", 20, marks=pytest.mark.slow),
        pytest.param("cluster", 20, marks=pytest.mark.slow),
    ],
)
def test_every_answer_is_documented_and_none_is_a_500(
    schema, headers, job_service, receiver, examples
):
    request = JobRequest(**QUICK, webhook_url=receiver.url)
    statuses = set()
    for operation in schema.get_all_operations():
        job = job_service.cancel(job_service.submit(request, Tenant("fuzz")).id, None)
        delivery = outbox.page(job_service.db, 1, None, job_id=job.id).data[0]
        BatchService(job_service).open("fuzz", NewBatch(name=job.id))
        real_ids = {"job_id": job.id, "delivery_id": delivery.id, "name": job.id}
        statuses |= fuzz(operation.ok(), headers, real_ids, examples)
    assert statuses >= ({200, 202, 204, 404, 409, 422} if examples > 2 else {200, 404, 422})
