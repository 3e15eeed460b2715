"""The job layer's errors: what it refuses, and what it cannot reach."""

from ..spec.errors import ReelqError


class NotFound(ReelqError):
    code = "not_found"


class Forbidden(ReelqError):
    code = "forbidden"


class BudgetExhausted(Forbidden):
    code = "budget_exhausted"


class Conflict(ReelqError):
    code = "conflict"


class IdempotencyConflict(Conflict):
    code = "idempotency_conflict"


class QueueFull(ReelqError):
    code = "queue_full"

    def __init__(self, message: str, retry_after: int) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Unavailable(ReelqError):
    """A transient fault, after which the same call may work."""

    code = "unavailable"


class DatabaseUnavailable(Unavailable):
    """The database does not answer, or takes no writes for now."""

    code = "database_unavailable"


class DatabaseFull(DatabaseUnavailable):
    """The database's disk has no room for a write."""


class StoreUnavailable(Unavailable):
    """The store does not answer, or fails for now."""

    code = "storage_unavailable"


class Broken(ReelqError):
    """A fault that waiting does not cure, so the operator has to act."""

    code = "unavailable"


class DatabaseBroken(Broken):
    """The database answers with a permanent error, such as a missing table or permission."""

    code = "database_unavailable"


class StoreBroken(Broken):
    """The store answers with a permanent error, such as a 403 or a missing bucket."""

    code = "storage_unavailable"
