import asyncio
import inspect
import threading
from functools import partial

import pytest

from reelq.client import AsyncClient, Client, JobFailed, Manifest
from support.receiver import reply
from support.samples import image
from support.service import HELD, PATIENCE, QUICK, until

embedded_only = pytest.mark.parametrize("deployment", ["embedded"])


@pytest.fixture
def url(live):
    return live.url


def methods(owner):
    found = inspect.getmembers(owner, inspect.ismethod)
    return {name: method for name, method in found if not name.startswith("_")}


def test_it_has_the_clients_methods_with_their_arguments():
    with Client() as sync:
        ours = AsyncClient()
        for pair in (sync, ours), (sync.batches, ours.batches):
            theirs, mine = (
                {
                    name: [*inspect.signature(method).parameters]
                    for name, method in methods(one).items()
                }
                for one in pair
            )
            assert mine == theirs
            for method in methods(pair[1]).values():
                assert inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method)


@embedded_only
def test_jobs_and_batches_go_from_submission_to_files(live, tmp_path):
    seen = []

    async def on_update(state):
        seen.append(state)

    async def use(client):
        job = await client.submit(**QUICK, input=image())
        assert await client.download(job) == live.download({"id": job.id})
        assert [await client.wait(job, on_update=on_update)] == seen
        assert (await anext(client.jobs())).id == job.id

        with Manifest([{"id": "a"}, {"id": "b"}], **QUICK) as manifest:
            await client.batches.submit("async", manifest)
        assert await client.batches.wait("async", on_update=on_update) == seen[-1]
        assert [row.id async for row in client.batches.rows("async")] == ["a", "b"]
        assert (await client.batches.export("async", tmp_path, include_flagged=True)).clips == 2
        await client.batches.delete("async")

    async def main():
        async with AsyncClient(live.url) as client:
            await use(client)

    asyncio.run(main())


@embedded_only
def test_more_jobs_are_waited_for_than_there_are_threads(live):
    async def main():
        async with AsyncClient(live.url) as client, asyncio.timeout(PATIENCE):
            job, arrived = await client.submit(**HELD), [asyncio.Event() for _ in range(110)]
            waits = [
                asyncio.create_task(client.wait(job, on_update=lambda _, mine=event: mine.set()))
                for event in arrived
            ]
            await asyncio.gather(*(event.wait() for event in arrived))
            waits.pop().cancel()
            assert not (await client.get(job)).finished
            await client.cancel(job)
            assert {ended.status for ended in await asyncio.gather(*waits)} == {"cancelled"}
            with pytest.raises(JobFailed):
                await client.download(job)

    asyncio.run(main())


def test_a_cancelled_call_stops_retrying(receiver):
    receiver.answer = lambda _: reply(503, Retry_After=1000)

    async def main():
        async with AsyncClient(receiver.url, retry_seconds=10_000) as client:
            call = asyncio.create_task(client.submit("a"))
            await asyncio.to_thread(receiver.wait_for, 1)
            call.cancel()
            with pytest.raises(asyncio.CancelledError):
                await call

    asyncio.run(main())
    until(lambda: not any(thread.name.startswith("reelq_") for thread in threading.enumerate()))
    assert len(receiver.received) == 1


@embedded_only
def test_a_cancelled_export_has_stopped_by_the_time_its_task_ends(client, live, tmp_path):
    with Manifest([{"id": "a"}, {"id": "b"}], **QUICK) as manifest:
        client.batches.submit("halted", manifest)
    client.batches.wait("halted")
    reported, may_go_on = [], threading.Event()

    def hold_up(done, total):
        reported.append(done)
        may_go_on.wait(PATIENCE)

    async def main():
        async with AsyncClient(live.url) as ours:
            export = partial(ours.batches.export, "halted", tmp_path, include_flagged=True)
            task = asyncio.create_task(export(on_progress=hold_up))
            await asyncio.to_thread(until, lambda: reported)
            for _ in range(2):
                task.cancel()
                await asyncio.sleep(0.02)
            ended_early = task.done()
            may_go_on.set()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert (ended_early, reported) == (False, [1])
            assert (await export()).clips == 2

    asyncio.run(main())
    client.batches.delete("halted")
