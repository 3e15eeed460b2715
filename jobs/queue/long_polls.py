"""Long polling. One task asks the database on behalf of all clients that wait for a job."""

import asyncio
from collections import defaultdict
from contextlib import suppress

import sqlalchemy as sa

from ..db.database import Database
from ..db.tables import jobs
from ..errors import DatabaseBroken, DatabaseUnavailable

_POLL_SECONDS = 0.04
# A robot stands still while it waits, so its jobs are polled more often.
_URGENT_POLL_SECONDS = 0.01
_IDS_A_QUERY = 1000
_UNFINISHED = sa.select(jobs.c.id).where(
    jobs.c.id.in_(sa.bindparam("ids", expanding=True)), jobs.c.finished_at.is_(None)
)


class Waiters:
    """The waiting clients of one API process. Use it from a single event loop."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self.waiting: dict[str, set[asyncio.Event]] = defaultdict(set)
        self._urgent_waits = 0
        self._watcher: asyncio.Task[None] | None = None
        self.dismissed = False

    async def until_ended(self, job_id: str, seconds: float, urgent: bool = False) -> None:
        """Return when the job has ended or is deleted, or after `seconds`."""
        ended = asyncio.Event()
        self.waiting[job_id].add(ended)
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())
        if urgent:
            self._urgent_waits += 1
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), seconds)
        finally:
            if urgent:
                self._urgent_waits -= 1
            self.waiting[job_id].discard(ended)
            if not self.waiting[job_id]:
                del self.waiting[job_id]

    def dismiss(self) -> None:
        """End all present and future waits, so that the API can stop. Any thread may call this."""
        self.dismissed = True

    async def _watch(self) -> None:
        """Poll the awaited jobs and wake their clients, until no client waits."""
        while self.waiting:
            ids = list(self.waiting)
            with suppress(DatabaseUnavailable):
                over = set(ids)
                if not self.dismissed:
                    over -= await asyncio.to_thread(self._unfinished, ids)
                for job_id in over:
                    for ended in self.waiting.get(job_id, ()):
                        ended.set()
            pause = _URGENT_POLL_SECONDS if self._urgent_waits else _POLL_SECONDS
            # Many waiting jobs make a poll costly, so they are polled less often.
            await asyncio.sleep(pause + _POLL_SECONDS * len(ids) / _IDS_A_QUERY)

    def _unfinished(self, ids: list[str]) -> set[str]:
        found: set[str] = set()
        # If the database is broken, every wait ends, and its caller then meets the error itself.
        with suppress(DatabaseBroken), self._db.connect() as connection:
            for start in range(0, len(ids), _IDS_A_QUERY):
                chunk = ids[start : start + _IDS_A_QUERY]
                found.update(connection.scalars(_UNFINISHED, {"ids": chunk}))
        return found
