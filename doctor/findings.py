"""What a check finds. A check returns a sentence if all is well, and otherwise raises."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from ..spec.errors import ReelqError

Status = Literal["ok", "warning", "fault", "skipped"]


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    detail: str
    remedy: str | None = None


class Fault(Exception):
    """reelq will not work until this is put right."""

    status: Status = "fault"

    def __init__(self, detail: str, remedy: str | None = None) -> None:
        super().__init__(detail)
        self.remedy = remedy


class Concern(Fault):
    """reelq works, but not for every use."""

    status = "warning"


class Skipped(Fault):
    """The check does not apply, or needs one that has failed."""

    status = "skipped"


def run_check(name: str, check: Callable[[], str], remedy: str) -> Finding:
    """Run a check, and turn any error into its finding so that the other checks still run.

    `remedy` is used unless the error brings its own.
    """
    try:
        return Finding(name, "ok", check())
    except Skipped as skip:
        return Finding(name, "skipped", str(skip))
    except Fault as fault:
        return Finding(name, fault.status, str(fault), fault.remedy or remedy)
    except ReelqError as error:
        return Finding(name, "fault", error.message, remedy)
    except Exception as error:
        return Finding(name, "fault", f"{type(error).__name__}: {error}"[:500], remedy)
