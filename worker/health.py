"""Tracks whether a replica should claim jobs. A broken one would otherwise fail the whole queue."""

import shutil
import threading
from pathlib import Path

from ..jobs.settings import Settings

_FAILED_JOBS_IN_A_ROW = 3
_LONGEST_BACKOFF_SECONDS = 60


class ReplicaHealth:
    """The faults that count against a replica. Any thread may use it."""

    def __init__(self, settings: Settings, scratch: Path) -> None:
        self.trouble: str | None = None
        """Why the replica must pass a self-test before it claims again."""
        self._settings, self._scratch = settings, scratch
        self._failed_jobs: set[str] = set()
        self._self_tests = 0
        self._lock = threading.Lock()

    def check_disk(self) -> bool:
        """Return whether the disk has room for a job. If not, the replica becomes unhealthy."""
        if shortage := self.disk_shortage():
            self.mark_unhealthy(shortage)
        return shortage is None

    def disk_shortage(self) -> str | None:
        """Return a message with the remedy if the disk for temporary files is too full."""
        # Cleaners of /tmp delete folders that have not changed for days.
        self._scratch.mkdir(mode=0o700, exist_ok=True)
        least = self._settings.min_free_disk_mb
        if shutil.disk_usage(self._scratch).free >= least * 10**6:
            return None
        return (
            f"The disk of {self._scratch.parent} has less than {least} MB free; make room, or "
            "point TMPDIR at another"
        )

    def mark_unhealthy(self, cause: str) -> None:
        self.trouble = cause

    def mark_healthy(self) -> None:
        """Let the replica claim again, after it has passed a self-test."""
        with self._lock:
            self._failed_jobs.clear()
            self.trouble = None

    def strike(self, job_id: str) -> None:
        """Count a job's failure against the replica. A few in a row make it unhealthy."""
        with self._lock:
            self._failed_jobs.add(job_id)
            count = len(self._failed_jobs)
            if count >= _FAILED_JOBS_IN_A_ROW:
                self.mark_unhealthy(f"{count} different jobs in a row have failed on it")

    def record_success(self) -> None:
        """Clear the strikes and the backoff, after a real job has succeeded."""
        with self._lock:
            self._failed_jobs.clear()
            self._self_tests = 0

    def next_backoff_seconds(self) -> float:
        """Return the wait before the next self-test. It doubles until a real job succeeds."""
        with self._lock:
            doublings = min(self._self_tests, 10)
            self._self_tests += 1
        first = max(self._settings.retry_seconds, 0.1)
        return min(first * 2.0**doublings, _LONGEST_BACKOFF_SECONDS)
