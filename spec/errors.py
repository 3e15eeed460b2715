"""Errors whose message is meant for the user: it names the cause and the way out."""


class ReelqError(Exception):
    code = "error"

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message


class InvalidRequest(ReelqError):
    """The request can never run as it stands, so it is not queued or retried."""

    code = "invalid_request"


class CannotServe(ReelqError):
    """This model cannot be served on this machine with these options."""

    code = "cannot_serve"


class GuardrailBlocked(ReelqError):
    """The guardrails rejected the prompt or the frames, so the job is not retried."""

    code = "guardrail_blocked"


class GuardrailError(ReelqError):
    """The guardrails reached no verdict."""

    code = "guardrail_error"
