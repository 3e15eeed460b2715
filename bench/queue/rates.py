"""Measures submissions and polls a second over HTTP, and compares them with `bare.py`."""

import asyncio
import json
import re
import time
from statistics import median
from urllib.parse import urlsplit

import httpx

from ...jobs.fleet import pools
from ...jobs.settings import Settings
from ...spec.errors import CannotServe
from .figures import Figure
from .sandbox import CARD, PROMPT, REPLICA, sandbox

_CONNECTIONS = 8
_BODY = {"prompt": PROMPT}
_TARGETS = {"submit": 0.35, "poll": 0.5}


def measure(settings: Settings, rounds: int, seconds: float) -> list[Figure]:
    with sandbox(settings) as box:
        # Bind the pool to a model, so that each submission is validated as in production.
        pools.join(box.db, CARD, [REPLICA])
        our_url, bare_url = box.serve("reelq", "api"), box.serve(f"{__package__}.bare")
        our_requests, bare_requests = _requests(our_url), _requests(bare_url)
        figures = []
        for name, target in _TARGETS.items():
            our_rates, bare_rates = [], []
            for _ in range(1 + rounds):
                our_rates.append(asyncio.run(_rate(our_url, our_requests[name], seconds)))
                bare_rates.append(asyncio.run(_rate(bare_url, bare_requests[name], seconds)))
            # The first round is a warm-up.
            ours, bare = median(our_rates[1:]), median(bare_rates[1:])
            detail = f"{ours:,.0f} a second, bare {bare:,.0f}"
            figures.append(
                Figure(f"{name} rate over bare", ours / bare, "x", detail, at_least=target)
            )
    return figures


def _requests(url: str) -> dict[str, bytes]:
    """Return the raw bytes of each request. An HTTP library would use more CPU than a server."""
    job = httpx.post(f"{url}/jobs", json=_BODY, trust_env=False).raise_for_status().json()
    body, host = json.dumps(_BODY), f"HTTP/1.1\r\nHost: {urlsplit(url).netloc}\r\n"
    content = f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    return {
        "submit": f"POST /jobs {host}{content}".encode(),
        "poll": f"GET /jobs/{job['id']} {host}\r\n".encode(),
    }


async def _rate(url: str, request: bytes, seconds: float) -> float:
    started = time.perf_counter()
    connections = (_repeat(url, request, started + seconds) for _ in range(_CONNECTIONS))
    return sum(await asyncio.gather(*connections)) / (time.perf_counter() - started)


async def _repeat(url: str, request: bytes, until: float) -> int:
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
    answers = 0
    while time.perf_counter() < until:
        writer.write(request)
        head = await reader.readuntil(b"\r\n\r\n")
        length = re.match(rb"HTTP/1.1 20[02] .*?content-length: (\d+)", head, re.DOTALL)
        if not length:
            raise CannotServe(f"{url} answered {head.splitlines()[0].decode()}")
        await reader.readexactly(int(length[1]))
        answers += 1
    writer.close()
    return answers
