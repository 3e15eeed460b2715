"""Whether a replica should claim jobs. A broken one would otherwise fail the whole queue."""

import shutil
import threading
from pathlib import Path

from ..jobs.settings import Settings

_FAILED_JOBS_IN_A_ROW = 3
_LONGEST_REST_SECONDS = 60


class Health:
    def __init__(self, settings: Settings, scratch: Path) -> None:
        self._settings, self._scratch = settings, scratch
        self._struck_by: set[str] = set()
        self._doubt: str | None = None
        self._self_tests = 0
        self._lock = threading.Lock()

    def trouble(self) -> str | None:
        """Why the replica must pass a self-test before it claims again."""
        if shortage := self.disk_shortage():
            self.doubt(shortage)
        return self._doubt

    def disk_shortage(self) -> str | None:
        # Cleaners of /tmp delete folders that have not changed for days.
        self._scratch.mkdir(mode=0o700, exist_ok=True)
        least = self._settings.min_free_disk_mb
        if shutil.disk_usage(self._scratch).free >= least * 10**6:
            return None
        return (
            f"The disk of {self._scratch.parent} has less than {least} MB free; make room, or "
            "point TMPDIR at another"
        )

    def doubt(self, cause: str) -> None:
        self._doubt = cause

    def strike(self, job_id: str) -> None:
        with self._lock:
            self._struck_by.add(job_id)
            if len(self._struck_by) >= _FAILED_JOBS_IN_A_ROW:
                self.doubt(f"{len(self._struck_by)} different jobs in a row have failed on it")

    def succeeded(self) -> None:
        with self._lock:
            self._struck_by.clear()
            self._self_tests = 0

    def rest_seconds(self) -> float:
        """The wait before the next self-test. It doubles until a real job succeeds."""
        with self._lock:
            self._self_tests += 1
            first = max(self._settings.retry_seconds, 0.1)
            return min(first * 2.0 ** min(self._self_tests - 1, 10), _LONGEST_REST_SECONDS)

    def passed_self_test(self) -> None:
        with self._lock:
            self._struck_by.clear()
            self._doubt = None
