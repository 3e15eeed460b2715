"""Makes one run: warms up each replica, sends the measured requests, and checks their clips."""

import asyncio
import hashlib
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from ...media.gate import InvalidClip, check_clip
from ...spec.errors import InvalidRequest, ReelqError
from ...spec.job import DEFAULT_POOL, flag_of
from .environment import describe, origin_of
from .record import RequestRecord, Run, Verdict, Workload
from .request import Request
from .server import Exchange, Server

_DETAIL_BYTES = 500


@dataclass(frozen=True)
class Target:
    """The server, or the servers, that a run measures."""

    urls: list[str]
    api_key: str | None = None
    replicas: int | None = None
    """The total behind all URLs. If None, reelq is asked, or else each URL counts as one."""
    label: str | None = None
    rerun: bool = False


@dataclass(frozen=True)
class Benchmark:
    request: Request
    requests: int
    timeout: float
    say: Callable[[str], None]

    def run(self, target: Target, concurrency: int) -> Run:
        """Measure the target with this many requests in flight for each replica."""
        with tempfile.TemporaryDirectory(prefix="reelq-bench-") as folder:
            return asyncio.run(self._run(target, concurrency, Path(folder)))

    async def _run(self, target: Target, concurrency: int, folder: Path) -> Run:
        workload = self.request.workload
        servers = [Server(url, target.api_key, self.timeout) for url in target.urls]
        async with AsyncExitStack() as stack:
            for server in servers:
                await stack.enter_async_context(server.http)
            replicas = await _count_replicas(target, servers, workload)
            replicas_per_server = replicas // len(servers)
            started_at, clock_start = datetime.now(UTC), time.perf_counter()
            warm_ups = await self._send(servers, replicas, replicas_per_server, folder / "warm-up")
            for exchange in warm_ups:
                _require_accepted(exchange)
            in_flight = replicas_per_server * concurrency
            measured = await self._send(servers, self.requests, in_flight, folder / "request")
            origin = await origin_of(warm_ups + measured, servers[0])
        layout = f"{replicas} x {origin.layout or 'replica'}"
        return Run(
            label=target.label or layout,
            replicas=replicas,
            layout=origin.layout,
            gpus_per_replica=origin.gpus,
            concurrency=concurrency,
            rerun=target.rerun,
            started_at=started_at,
            environment=describe(origin, on_this_node=all(server.is_local for server in servers)),
            # Clips are checked last, so that decoding them cannot slow the measured requests.
            warm_ups=[_judge(exchange, workload, clock_start) for exchange in warm_ups],
            attempts=[_judge(exchange, workload, clock_start) for exchange in measured],
        )

    async def _send(
        self, servers: list[Server], count: int, in_flight: int, folder: Path
    ) -> list[Exchange]:
        """Send `count` requests, with `in_flight` at a time on each server.

        Each server gets a fixed share. Otherwise one that fails quickly would get them all.
        """
        seeds, done = self.request.workload.seeds, list[Exchange]()
        folder.mkdir()

        async def one_at_a_time(server: Server, share: Iterator[int]) -> None:
            for number in share:
                form = self.request.form(seeds[number % len(seeds)])
                exchange = await server.generate(form, folder / f"{number}.mp4")
                done.append(exchange)
                answer = exchange.fault or f"HTTP {exchange.status}"
                took = exchange.finished - exchange.sent
                self.say(f"{folder.name} {len(done)} of {count}: {answer}, {took:.2f} s")

        shares = [iter(range(first, count, len(servers))) for first in range(len(servers))]
        # A server's tasks all draw from the same iterator.
        pairs = list(zip(servers, shares, strict=True)) * in_flight
        await asyncio.gather(*(one_at_a_time(*pair) for pair in pairs))
        return sorted(done, key=lambda exchange: exchange.sent)


async def _count_replicas(target: Target, servers: list[Server], workload: Workload) -> int:
    replicas = target.replicas
    if replicas is None and len(servers) == 1:
        replicas = await servers[0].ready_replicas(workload.fields.get("pool", DEFAULT_POOL))
    if replicas and replicas % len(servers):
        raise InvalidRequest(f"--replicas {replicas} do not divide among {len(servers)} URLs")
    return replicas or len(servers)


def _require_accepted(warm_up: Exchange) -> None:
    """Stop at a wrong URL, key or request, which must not be counted as the server's failure."""
    if warm_up.status is None:
        raise ReelqError(f"No answer from {warm_up.url} ({warm_up.fault}); check that it is ready")
    if 400 <= warm_up.status < 500:
        raise ReelqError(f"{warm_up.url} refuses the request: {_refusal(warm_up)}")


def _judge(exchange: Exchange, workload: Workload, clock_start: float) -> RequestRecord:
    verdict, detail = _verdict(exchange, workload)
    with exchange.path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return RequestRecord(
        url=exchange.url,
        seed=exchange.seed,
        sent=round(exchange.sent - clock_start, 6),
        finished=round(exchange.finished - clock_start, 6),
        status=exchange.status,
        bytes=exchange.path.stat().st_size,
        sha256=digest if exchange.status == 200 else None,
        peak_memory_mb=exchange.peak_memory_mb,
        verdict=verdict,
        detail=detail,
    )


def _verdict(exchange: Exchange, work: Workload) -> tuple[Verdict, str | None]:
    if exchange.fault:
        return "no_answer", exchange.fault
    if exchange.status != 200:
        return "http_error", _refusal(exchange)
    try:
        checks = check_clip(exchange.path, work.width, work.height, work.num_frames, work.fps)
    except InvalidClip as error:
        return "invalid", error.message
    return flag_of(checks) or "valid", None


def _refusal(exchange: Exchange) -> str:
    with exchange.path.open("rb") as file:
        return f"HTTP {exchange.status} {file.read(_DETAIL_BYTES).decode(errors='replace')}"
