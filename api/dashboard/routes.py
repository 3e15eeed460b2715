"""Serves the files in `static`. They hold no data, so only the page itself checks the key."""

from pathlib import Path

from fastapi import APIRouter, Request
from fastapi.responses import FileResponse, Response

from ...jobs.auth.keys import Unauthorized
from ...jobs.errors import NotFound
from ..dependencies import identify
from ..errors import error_response

router = APIRouter(prefix="/dashboard", include_in_schema=False)

_ROOT = Path(__file__).with_name("static")
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_FILES = {path.relative_to(_ROOT).as_posix(): path for path in _ROOT.rglob("*")}
_HEADERS = {
    # Clips come from the store, wherever that is. Everything else comes from here.
    "Content-Security-Policy": (
        "default-src 'self'; img-src *; media-src *; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@router.get("")
async def page(request: Request) -> Response:
    """A browser cannot send a key when it opens a URL, so a 401 holds the page too.

    The page then asks its user for a key.
    """
    status, headers = 200, _HEADERS
    try:
        await identify(request)
    except Unauthorized as error:
        status = error_response(request.scope, error).status_code
        headers = _HEADERS | {"WWW-Authenticate": "Bearer"}
    return Response(_FILES["index.html"].read_bytes(), status, headers, "text/html")


@router.get("/static/{name:path}")
async def static_file(name: str) -> FileResponse:
    path = _FILES.get(name)
    if path is None or path.suffix not in _TYPES:
        raise NotFound("The dashboard has no such file")
    return FileResponse(path, headers=_HEADERS, media_type=_TYPES[path.suffix])
