"""Records the model, software and hardware of the server that a run measured."""

import platform
import subprocess
from contextlib import suppress
from importlib.metadata import version
from typing import TypedDict

from pydantic import BaseModel, ValidationError

from ... import __version__
from .record import Environment, GpuRecord
from .server import Exchange, Server

_GPU_QUERY = "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader,nounits"


class _Hardware(TypedDict, total=False):
    gpus: list[GpuRecord]
    driver: str


class Origin(BaseModel):
    """What a server says of itself. reelq sends `X-Provenance`; vLLM-Omni names only its model."""

    model: str | None = None
    revision: str | None = None
    layout: str | None = None
    gpus: int | None = None
    device: str | None = None
    dtype: str | None = None
    versions: dict[str, str] = {}


async def origin_of(exchanges: list[Exchange], server: Server) -> Origin:
    """Return what the answers say of the server. Replicas that differ in layout give none."""
    answers = [exchange.headers for exchange in exchanges if exchange.status == 200]
    with suppress(KeyError, ValidationError):
        origins = [Origin.model_validate_json(headers["X-Provenance"]) for headers in answers]
        if len({origin.layout for origin in origins}) > 1:
            return origins[0].model_copy(update={"layout": None, "gpus": None})
        if origins:
            return origins[0]
    vllm = await server.vllm_version()
    model = answers[0].get("X-Model") if answers else None
    return Origin(model=model, versions={"vllm": vllm} if vllm else {})


def describe(origin: Origin, *, on_this_node: bool) -> Environment:
    """Return a run's environment, with this node's GPUs if the server runs on them."""
    client = {"reelq": __version__, "python": platform.python_version(), "av": version("av")}
    hardware: _Hardware = _hardware() if on_this_node and origin.device != "cpu" else {}
    return Environment(**origin.model_dump(exclude={"layout", "gpus"}), **hardware, client=client)


def _hardware() -> _Hardware:
    with suppress(OSError, subprocess.SubprocessError, ValueError, IndexError):
        listing = subprocess.check_output(["nvidia-smi", *_GPU_QUERY], text=True, timeout=30)
        rows = [line.rsplit(", ", 2) for line in listing.splitlines()]
        gpus = [GpuRecord(name=name, memory_mb=int(memory)) for name, memory, _ in rows]
        return {"gpus": gpus, "driver": rows[0][2]}
    return {}
