"""`Client` for asyncio.

A wait is a coroutine, and holds no thread. Every other method is `Client`'s own, run in a thread,
since much of its work is reading, hashing and writing files.
"""

import asyncio
import functools
import inspect
import math
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from contextvars import copy_context
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, overload

from ..spec.actions import Actions
from ..spec.batch import Batch
from ..spec.job import VIDEO, Job
from .batches import POLL_SECONDS, Batches, has_ended
from .client import Client, job_path
from .inputs import File
from .session import CANCELLED
from .watch import Watch

P = ParamSpec("P")
T = TypeVar("T")
OnUpdate = Callable[[T], object]
"""A function or a coroutine function."""

_THREADS = 64


class _Threaded:
    """The base of the classes whose methods run those of `_sync` in a thread."""

    _sync: Any
    # asyncio's own few threads also look up host names, so retries must not fill them.
    _threads: ThreadPoolExecutor

    async def _run(self, call: Callable[[], T], join: bool = False) -> T:
        """Run a call in a thread. If the task is cancelled, the call stops at its next step.

        With `join`, a cancellation waits until it has stopped.
        """
        context, cancelled = copy_context(), threading.Event()
        context.run(CANCELLED.set, cancelled)
        running = self._threads.submit(context.run, call)
        try:
            return await asyncio.wrap_future(running)
        except asyncio.CancelledError:
            cancelled.set()
            while join and not running.done():
                with suppress(asyncio.CancelledError):  # anyio cancels a task again and again.
                    await asyncio.sleep(0.01)
            raise


def _awaitable(
    method: Callable[Concatenate[Any, P], T], *, join: bool = False
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """Make a coroutine method of a blocking one."""

    @functools.wraps(method)
    async def call(self: _Threaded, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._run(lambda: method(self._sync, *args, **kwargs), join)

    return call


def _async_iterable(
    method: Callable[Concatenate[Any, P], Iterator[T]],
) -> Callable[Concatenate[Any, P], AsyncIterator[T]]:
    """Make an asynchronous generator of a method that returns an iterator."""

    @functools.wraps(method)
    async def iterate(self: _Threaded, /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[T]:
        entries = method(self._sync, *args, **kwargs)
        while True:
            entry = await self._run(lambda: next(entries, None))
            if entry is None:
                return
            yield entry

    return iterate


async def _notify(on_update: OnUpdate[T] | None, state: T) -> None:
    if on_update:
        result = on_update(state)
        if inspect.isawaitable(result):
            await result


class AsyncClient(_Threaded):
    """`Client` for asyncio. Await its methods, and use `async for` on those that list."""

    _sync: Client

    def __init__(
        self, url: str | None = None, api_key: str | None = None, *, retry_seconds: float = 60
    ) -> None:
        self._sync = Client(url, api_key, retry_seconds=retry_seconds)
        self._session = self._sync._session
        self._http = self._session.new_async_http()
        self._threads = ThreadPoolExecutor(_THREADS, "reelq")
        self.batches = AsyncBatches(self._sync.batches, self._threads)

    submit = _awaitable(Client.submit)
    upload = _awaitable(Client.upload)
    get = _awaitable(Client.get)
    jobs = _async_iterable(Client.jobs)
    cancel = _awaitable(Client.cancel)
    delete = _awaitable(Client.delete)
    models = _awaitable(Client.models)
    create_token = _awaitable(Client.create_token)

    async def wait(
        self, job: Job | str, *, timeout: float = math.inf, on_update: OnUpdate[Job] | None = None
    ) -> Job:
        """Wait as `Client.wait` does. Cancelling the task leaves the job running."""
        watch = Watch(self._session, job_path(job), timeout, wants_progress=on_update is not None)
        async with aclosing(watch.async_jobs(self._http, self._run)) as states:
            async for state in states:
                await _notify(on_update, state)
        return state

    @overload
    async def download(self, job: Job | str, path: None = None, artifact: str = VIDEO) -> bytes: ...
    @overload
    async def download(
        self, job: Job | str, path: str | os.PathLike[str], artifact: str = VIDEO
    ) -> Path: ...
    @overload
    async def download(self, job: Job | str, path: File, artifact: str = VIDEO) -> File: ...
    async def download(self, job: Job | str, path: Any = None, artifact: str = VIDEO) -> Any:
        """Wait for the job and save its clip, as `Client.download` does."""
        ended = await self._when_finished(job)
        return await self._run(lambda: self._sync.download(ended, path, artifact))

    async def actions(self, job: Job | str) -> Actions:
        """Wait for the job and return its actions, as `Client.actions` does."""
        ended = await self._when_finished(job)
        return await self._run(lambda: self._sync.actions(ended))

    async def close(self) -> None:
        await self._http.aclose()
        self._threads.shutdown(wait=False)
        self._sync.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def _when_finished(self, job: Job | str) -> Job:
        if isinstance(job, Job) and job.finished:
            return job
        return await self.wait(job)


class AsyncBatches(_Threaded):
    """The methods of `client.batches`. An `on_progress` is called in another thread."""

    def __init__(self, batches: Batches, threads: ThreadPoolExecutor) -> None:
        self._sync, self._threads = batches, threads

    # After a cancellation, the caller may close the manifest, or export to the same folder again.
    submit = _awaitable(Batches.submit, join=True)
    compare = _awaitable(Batches.compare, join=True)
    estimate = _awaitable(Batches.estimate, join=True)
    export = _awaitable(Batches.export, join=True)

    get = _awaitable(Batches.get)
    flags = _awaitable(Batches.flags)
    list = _async_iterable(Batches.list)
    rows = _async_iterable(Batches.rows)
    pause = _awaitable(Batches.pause)
    resume = _awaitable(Batches.resume)
    cancel = _awaitable(Batches.cancel)
    retry = _awaitable(Batches.retry)
    reject = _awaitable(Batches.reject)
    accept = _awaitable(Batches.accept)
    reseed = _awaitable(Batches.reseed)
    score = _awaitable(Batches.score)
    judge = _awaitable(Batches.judge)
    side_by_side = _awaitable(Batches.side_by_side)
    cost = _awaitable(Batches.cost)
    warnings = _awaitable(Batches.warnings)
    delete = _awaitable(Batches.delete)

    async def wait(
        self, name: str, *, timeout: float = math.inf, on_update: OnUpdate[Batch] | None = None
    ) -> Batch:
        """Wait until the batch is completed or cancelled, as `Batches.wait` does."""
        start = time.monotonic()
        while True:
            batch = await self.get(name)
            await _notify(on_update, batch)
            if has_ended(batch, start, timeout):
                return batch
            await asyncio.sleep(POLL_SECONDS)
