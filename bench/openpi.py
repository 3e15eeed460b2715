"""Times OpenPI calls on a running server, and how much of each is not spent on the GPU."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

from ..api.openpi.droid import CAMERAS
from ..api.openpi.messages import pack
from ..client import Client
from ..spec.errors import ReelqError

_WARM_UP_CALLS = 2


def measure(
    url: str, api_key: str | None, calls: int, say: Callable[[str], None]
) -> dict[str, Any]:
    """The server must have no other interactive jobs of this tenant meanwhile."""
    random, seconds = np.random.default_rng(0), []
    images = {name: random.integers(0, 256, (360, 640, 3), np.uint8) for name in CAMERAS}
    state = {"observation/joint_position": np.zeros(7), "observation/gripper_position": np.zeros(1)}
    address = f"{url.replace('http', 'ws', 1).rstrip('/')}/v1/realtime/robot/openpi"
    headers = {"Authorization": f"Api-Key {api_key}"} if api_key else None
    say(f"Making {calls} calls")
    try:
        with connect(address, additional_headers=headers, compression=None) as socket:
            socket.recv()
            for _ in range(_WARM_UP_CALLS + calls):
                started = time.perf_counter()
                socket.send(pack({"prompt": "Put the pot on the stove.", **images, **state}))
                if isinstance(answer := socket.recv(), str):
                    raise ReelqError(answer)
                seconds.append(time.perf_counter() - started)
    except (OSError, WebSocketException) as error:
        raise ReelqError(f"{address}: {error}") from None

    runs = []
    with Client(url, api_key) as client:
        jobs = client.jobs(priority="interactive")
        for total, job in zip(seconds[: -calls - 1 : -1], jobs, strict=False):
            on_gpu = (job.timings.text or 0) + (job.timings.denoise or 0)
            runs.append({"seconds": total, "gpu_seconds": on_gpu, "added_seconds": total - on_gpu})
    assert job.provenance
    made = job.provenance.model_dump(include={"model", "layout", "device", "dtype", "versions"})
    median = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    return {"format": 1, "benchmark": "openpi", **made, "median": median, "runs": runs}
