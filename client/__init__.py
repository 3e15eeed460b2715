"""The Python client. It speaks HTTP only, and imports neither torch nor a database driver."""

from ..spec.errors import ReelqError
from ..spec.job import Job
from .client import Client
from .errors import ApiError, JobFailed, Unreachable

__all__ = ["ApiError", "Client", "Job", "JobFailed", "ReelqError", "Unreachable"]
