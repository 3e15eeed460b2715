"""Times OpenPI calls on a running server, and how much of each is not spent on the GPU."""

import statistics
import time
from collections.abc import Callable

import numpy as np
from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

from ..api.openpi.droid import CAMERAS
from ..api.openpi.messages import pack
from ..client import Client
from ..spec.errors import ReelqError
from .results import FORMAT, OpenPiCall, OpenPiResults

_WARM_UP_CALLS = 2


def measure(url: str, api_key: str | None, calls: int, say: Callable[[str], None]) -> OpenPiResults:
    """Time that many calls. The tenant must have no other interactive jobs meanwhile."""
    random = np.random.default_rng(0)
    seconds = []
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
                answer = socket.recv()
                if isinstance(answer, str):  # The server sends its errors as text.
                    raise ReelqError(answer)
                seconds.append(time.perf_counter() - started)
    except (OSError, WebSocketException) as error:
        raise ReelqError(f"{address}: {error}") from None

    runs: list[OpenPiCall] = []
    with Client(url, api_key) as client:
        jobs = client.jobs(priority="interactive")  # The newest comes first.
        for total, job in zip(reversed(seconds[_WARM_UP_CALLS:]), jobs, strict=False):
            on_gpu = (job.timings.text or 0) + (job.timings.denoise or 0)
            runs.append({"seconds": total, "gpu_seconds": on_gpu, "added_seconds": total - on_gpu})
    assert job.provenance
    return {
        "format": FORMAT,
        "benchmark": "openpi",
        "model": job.provenance.model,
        "layout": job.provenance.layout,
        "device": job.provenance.device,
        "dtype": job.provenance.dtype,
        "versions": job.provenance.versions,
        "median": {
            "seconds": statistics.median(run["seconds"] for run in runs),
            "gpu_seconds": statistics.median(run["gpu_seconds"] for run in runs),
            "added_seconds": statistics.median(run["added_seconds"] for run in runs),
        },
        "runs": runs,
    }
