"""What the client raises. Each is a ReelqError, with a `code` and a `message`."""

from ..spec.errors import ReelqError
from ..spec.job import Job


class ApiError(ReelqError):
    """The server refused the call."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class Unreachable(ReelqError):
    """No complete answer came, in spite of retries."""

    code = "unreachable"


class JobFailed(ReelqError):
    """The job ended without a clip."""

    def __init__(self, job: Job) -> None:
        cause = f"failed: {job.error.message}" if job.error else "was cancelled"
        super().__init__(f"Job {job.id} {cause}")
        self.job = job
        self.code = job.error.code if job.error else "cancelled"
