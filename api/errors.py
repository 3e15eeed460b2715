"""The one place where an error becomes an HTTP answer."""

import errno
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from ..jobs.auth.keys import Unauthorized
from ..jobs.errors import (
    Broken,
    Conflict,
    DatabaseBroken,
    DatabaseUnavailable,
    Forbidden,
    NotFound,
    QueueFull,
    StoreBroken,
    StoreUnavailable,
    Unavailable,
)
from ..spec.errors import CannotServe, InvalidRequest, ReelqError
from ..spec.job import Failure
from ..spec.jsontext import brief
from .capacity import Overloaded
from .wire import Stalled, TooLarge, json_response


class NoClip(ReelqError):
    """A caller asked for the clip of a job that has ended without one."""

    code = "no_clip"


class AwaitedJobFailed(ReelqError):
    """The job that a caller has waited for ended without a clip."""

    def __init__(self, job_id: str, failure: Failure) -> None:
        super().__init__(f"{failure.message} (job {job_id})")
        self.code = failure.code
        self.status = _FAILED_JOB_STATUSES.get(failure.code, 500)


_FAILED_JOB_STATUSES = {
    "invalid_request": 400,
    "invalid_input": 400,
    "out_of_memory": 400,
    "guardrail_blocked": 400,
    "cancelled": 409,
}
_ANSWERS: dict[type[ReelqError], tuple[int, str]] = {
    Unauthorized: (401, "The key is missing, unknown, revoked or expired"),
    Forbidden: (403, "This caller may not do that"),
    NotFound: (404, "It does not exist, or it belongs to another tenant"),
    Conflict: (409, "The present state does not allow it"),
    Stalled: (408, "The body stopped coming"),
    TooLarge: (413, "The body is over its limit"),
    InvalidRequest: (422, "The message names the field, the value and the remedy"),
    NoClip: (422, "The job failed, or was cancelled"),
    QueueFull: (429, "The tenant's queue is full; see `Retry-After`"),
    Unavailable: (503, "The message names the fault. `Retry-After` is set if it should pass"),
    Broken: (503, "The operator has to mend the fault that the message names"),
    CannotServe: (503, "The server is not set up for this request"),
}


class ErrorBody(BaseModel):
    error: Failure


def documented(*errors: type[ReelqError]) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI `responses` of a route or router that may raise these errors."""
    answers = (_ANSWERS[error] for error in errors)
    return {status: {"model": ErrorBody, "description": text} for status, text in answers}


def error_response(scope: Scope, error: ReelqError) -> Response:
    """Return the HTTP answer for an error, with the headers that its kind needs."""
    response = _answer(scope, _status_for(scope, error), error.code, _message_for(scope, error))
    if isinstance(error, QueueFull):
        response.headers["Retry-After"] = str(error.retry_after)
    elif isinstance(error, Unavailable):
        response.headers["Retry-After"] = "1"
    elif isinstance(error, Unauthorized):
        response.headers["WWW-Authenticate"] = "Bearer"
    elif isinstance(error, Stalled):
        response.headers["Connection"] = "close"
    return response


def handle_errors(app: FastAPI) -> None:
    """Make the app answer every error in reelq's format."""

    @app.exception_handler(ReelqError)
    async def expected(request: Request, error: ReelqError) -> Response:
        return error_response(request.scope, error)

    @app.exception_handler(RequestValidationError)
    async def bad_parameter(request: Request, error: RequestValidationError) -> Response:
        problems = ". ".join(map(_explain, error.errors()[:8]))
        return error_response(request.scope, InvalidRequest(problems))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        status = HTTPStatus(error.status_code)
        asked = brief(f"{request.method} {request.scope['path']}")
        message = f"{asked}: {error.detail}; /docs lists the routes"
        response = _answer(request.scope, status, status.name.lower(), message)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(ClientDisconnect)
    async def disconnected(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=499)  # The client is gone. This only avoids a traceback.

    @app.exception_handler(OSError)
    async def disk_full(request: Request, error: OSError) -> Response:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise error
        full = Unavailable("The server's temporary folder, TMPDIR, is full; try again shortly")
        return error_response(request.scope, full)

    @app.exception_handler(Exception)
    async def unexpected(request: Request, error: Exception) -> Response:
        message = "The server hit a bug; its log has the details"
        return _answer(request.scope, 500, "internal_error", message)


def _status_for(scope: Scope, error: ReelqError) -> int:
    if isinstance(error, AwaitedJobFailed):
        return error.status
    if isinstance(error, InvalidRequest) and _is_v1(scope):
        return 400
    for kind in type(error).mro():
        if kind in _ANSWERS:
            status, _ = _ANSWERS[kind]
            return status
    return 500


def _message_for(scope: Scope, error: ReelqError) -> str:
    """Return the error's message, without internal addresses if the caller showed no valid key."""
    slot = scope.get("slot")
    if slot and slot.tenant and not scope["path"].startswith("/files/"):
        return error.message
    hint = "`reelq doctor` on the server gives the details"
    if type(error) in (DatabaseUnavailable, DatabaseBroken) and error.__cause__:
        return f"{error.message.partition(': ')[0]}; {hint}"  # The rest is the driver's text.
    if isinstance(error, StoreUnavailable | StoreBroken):
        has_keys = scope["app"].state.access.keyring.known_to_be_required
        return f"The storage does not work; {hint}" if has_keys else error.message
    return error.message


def _is_v1(scope: Scope) -> bool:
    return bool(scope["path"].startswith("/v1/")) and scope["path"] != "/v1/health"


def _answer(scope: Scope, status: int, code: str, message: str) -> Response:
    text = message.encode(errors="backslashreplace").decode()
    if not _is_v1(scope):
        return json_response(ErrorBody(error=Failure(code=code, message=text)), status)
    kind = "invalid_request_error" if status < 500 else "server_error"
    body = {"error": {"code": code, "message": text, "type": kind, "param": None}}
    # The OpenAI SDK retries these statuses with no idempotency key, which could make a second job.
    would_retry = scope.get("method") == "POST" and (status == 409 or status >= 500)
    if would_retry and code != Overloaded.code:
        return JSONResponse(body, status, {"x-should-retry": "false"})
    return JSONResponse(body, status)


def _explain(problem: dict[str, Any]) -> str:
    """Word one of pydantic's errors for the caller."""
    place, *path = problem["loc"]
    name = ".".join(str(part)[:60] for part in path) or place
    if problem["type"] == "missing":
        return f"{name}: this is required"
    if problem["type"] == "extra_forbidden":
        return f"{name}: this route has no such parameter; /docs lists those it has"
    rule = problem["msg"].partition(" ")[2]  # Drop the first word of "Input should be ...".
    return f"{name}: {brief(problem['input'])} is not allowed; it {rule}"
