"""Measures an API that holds many event streams, each of a queued job of its own."""

import asyncio
import time
from statistics import median

import httpx
import sqlalchemy as sa

from ...api.capacity import raise_descriptor_limit
from ...jobs.queue import transitions
from ...jobs.settings import Settings
from ...spec.job import Job, Tenant
from ...spec.request import JobRequest
from .figures import Figure
from .sandbox import Sandbox, peak_megabytes, sandbox

_STREAMS = 1000
_ROUNDS = 30
# This is as long as the structured prompts that Cosmos 3 expects.
_REQUEST = JobRequest(prompt="A robot arm stacks three wooden blocks. " * 200)


def measure(settings: Settings) -> list[Figure]:
    raise_descriptor_limit()
    with sandbox(settings) as box:
        url = box.serve("reelq", "api")
        ids = [box.service.submit(_REQUEST, Tenant()).id for _ in range(_STREAMS)]
        events, delays = asyncio.run(_follow_all(box, url, ids))
        [api] = box.processes
        memory, sent = peak_megabytes(api), f"{events:,} events"
        longest = f"the longest {max(delays) * 1000:.0f} ms"
    return [
        Figure(f"peak memory with {_STREAMS:,} streams", memory, "MB", sent, at_most=300),
        Figure("from a job's end to its event", median(delays) * 1000, "ms", longest, at_most=500),
    ]


async def _follow_all(box: Sandbox, url: str, ids: list[str]) -> tuple[int, list[float]]:
    """Open a stream for each job, and return the number of events and the ends' delays.

    The first job is cancelled each second, which moves all the others up, and at last the rest.
    """
    opened = {job_id: asyncio.Event() for job_id in ids}
    limits = httpx.Limits(max_connections=None)
    async with httpx.AsyncClient(base_url=url, limits=limits, timeout=60, trust_env=False) as http:

        async def follow(job_id: str) -> int:
            events = 0
            try:
                async with http.stream("GET", f"/jobs/{job_id}/events") as answer:
                    async for line in answer.raise_for_status().aiter_lines():
                        if line.startswith("data: "):
                            events += 1
                            job = Job.model_validate_json(line.removeprefix("data: "))
                            opened[job_id].set()
            finally:
                opened[job_id].set()
            assert job.finished
            return events

        streams, delays = [], []
        for job_id in ids:
            streams.append(asyncio.create_task(follow(job_id)))
            await opened[job_id].wait()
        for job_id, stream in zip(ids[:_ROUNDS], streams, strict=False):
            await asyncio.sleep(1)
            transitions.cancel(box.db, job_id)
            ended = time.perf_counter()
            await stream
            delays.append(time.perf_counter() - ended)
        with box.db.transaction() as connection:
            transitions.cancel_queued(connection, sa.true())
        return sum(await asyncio.gather(*streams)), delays
