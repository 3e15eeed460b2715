"""Puts the API together."""

from functools import partial

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi_offline import FastAPIOffline

from .. import __version__
from ..jobs.auth.keys import Unauthorized
from ..jobs.errors import Forbidden, Unavailable
from ..jobs.service import JobService
from ..jobs.webhooks.sender import Sender
from ..spec.errors import InvalidRequest
from . import (
    admin,
    batches,
    dashboard,
    events,
    jobs,
    keys,
    metrics,
    models,
    previews,
    public,
    uploads,
    v1,
    webhooks,
)
from .access import Access, OwnSiteOnly
from .admission import Admission
from .capacity import ApiCapacity
from .errors import documented, handle_errors
from .openpi import routes as openpi
from .read_only import HideWebhookUrls

_DESCRIPTION = """\
Generates video with NVIDIA Cosmos 3. Submit with `POST /jobs`, wait with
`GET /jobs/{job_id}?wait=30`, its event stream or a webhook, then fetch the job's `output.url`.

Every error is `{"error": {"code", "message"}}`. Times are RFC 3339, in UTC.
"""


def create_app(
    service: JobService,
    *,
    host: str = "127.0.0.1",
    no_auth: bool = False,
    capacity: ApiCapacity | None = None,
) -> FastAPI:
    """Build the API of a prepared service, for a server on `host`.

    The app sends webhooks while it runs.
    """
    access = Access(service, host, no_auth)
    capacity = capacity or ApiCapacity()
    sender = Sender(service.db, partial(service.get, tenant=None), access.guard, capacity.webhooks)
    app = FastAPIOffline(  # It serves the scripts of /docs, so that they work offline.
        title="reelq",
        version=__version__,
        description=_DESCRIPTION,
        docs_url=None,
        redoc_url=None,
        static_url="/docs/static",
        lifespan=lambda app: sender.running(),
        generate_unique_id_function=lambda route: route.name,
    )
    if prefix := service.links.public_path(""):
        app.servers = [{"url": prefix}]
    app.add_route("/docs", _reference_page, include_in_schema=False)
    app.state.service = service
    app.state.access = access
    app.state.capacity = capacity
    app.state.stream_pacer = events.StreamPacer()
    app.add_middleware(HideWebhookUrls)
    app.add_middleware(OwnSiteOnly, access)
    app.add_middleware(Admission, capacity)
    if access.origins:
        # Added last, it runs first. So a page can also read the other middleware's refusals.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
            allow_private_network=True,
        )
    handle_errors(app)

    common_errors = documented(Unauthorized, Forbidden, InvalidRequest, Unavailable)
    for router in (
        jobs.router,
        events.router,
        previews.router,
        models.router,
        uploads.router,
        batches.router,
        webhooks.router,
        keys.router,
        admin.router,
        metrics.router,
    ):
        app.include_router(router, responses=common_errors)
    # Under /v1 a bad request gets a 400, as it does from vLLM-Omni.
    app.include_router(v1.router, responses=common_errors | {400: common_errors[422]})
    app.include_router(openpi.router)
    app.include_router(public.router)
    app.include_router(dashboard.router)
    app.webhooks.include_router(webhooks.events)
    return app


async def _reference_page(http: Request) -> Response:
    """Serve Swagger UI with relative addresses, which also hold under a proxy's prefix."""
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="reelq",
        swagger_js_url="docs/static/swagger-ui-bundle.js",
        swagger_css_url="docs/static/swagger-ui.css",
        swagger_favicon_url="docs/static/favicon.png",
    )
