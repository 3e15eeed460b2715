"""The Python client, whose exports are reelq's public Python interface.

It speaks HTTP only, and imports neither torch nor a database driver.
"""

from ..spec.batch import Batch
from ..spec.errors import ReelqError
from ..spec.job import Job
from . import installation
from .async_client import AsyncClient
from .client import Client
from .errors import ApiError, JobFailed, Unreachable
from .manifest import BadRows, Manifest

__all__ = [
    "ApiError",
    "AsyncClient",
    "BadRows",
    "Batch",
    "Client",
    "Job",
    "JobFailed",
    "Manifest",
    "ReelqError",
    "Unreachable",
]

installation.warn_if_hiding_another_version()
