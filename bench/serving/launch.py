"""Starts `reelq serve` on this node, in a process of its own as an operator would."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ...spec.errors import CannotServe
from ...spec.options import EngineOptions
from ...spec.speedups import approximations
from ...worker.scratch import scratch_folder

_VALUE_OPTIONS = (
    "revision",
    "base_model",
    "device",
    "dtype",
    "replicas",
    "max_gpu_memory",
    "init_timeout",
)


@contextmanager
def launched(options: EngineOptions) -> Iterator[str]:
    """Yield the server's URL once all replicas are ready. Then stop it and delete its files."""
    with scratch_folder() as folder, serving(options, folder) as (url, _):
        yield url


@contextmanager
def serving(
    options: EngineOptions, folder: Path, **settings: float
) -> Iterator[tuple[str, "subprocess.Popen[bytes]"]]:
    """Yield the URL and the process of a server with that data folder, once it is ready."""
    port = free_port()
    env = environment_without_settings()
    env |= {f"REELQ_{name.upper()}": str(value) for name, value in settings.items()}
    with ExitStack() as cleanup:
        before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
        cleanup.callback(signal.signal, signal.SIGTERM, before)
        log = folder / "server.log"
        place = f"--port={port}", f"--data-dir={folder}"
        with log.open("wb") as file:
            command = [sys.executable, "-m", "reelq", "serve", *place, *_flags(options)]
            server = subprocess.Popen(command, env=env, stdout=file, stderr=file)
        cleanup.callback(server.wait)
        cleanup.callback(server.send_signal, signal.SIGINT)
        _wait_until_ready(server, log)
        yield f"http://127.0.0.1:{port}", server


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port: int = probe.getsockname()[1]
    return port


def environment_without_settings() -> dict[str, str]:
    """Return the environment without REELQ_*, so that a benchmark never joins a real deployment."""
    return {name: value for name, value in os.environ.items() if not name.startswith("REELQ_")}


def _flags(options: EngineOptions) -> list[str]:
    """Return the options as flags, without the negative prompt, which each request brings."""
    flags = []
    for name in _VALUE_OPTIONS:
        value = getattr(options, name)
        if value is not None:
            flags.append(f"--{name.replace('_', '-')}={value}")
    flags += [f"--lora={name}={path}" for name, path in options.adapters]
    flags += options.layout.flags.split()
    if not options.guardrails:
        flags.append("--no-guardrails")
    if options.require_guardrails:
        flags.append("--require-guardrails")
    if "fp8" in approximations(options.speedup):
        flags.append("--quantization=fp8")
    if "cache" in approximations(options.speedup):
        flags.append("--cache-backend=sea_cache")
    return [*flags, options.model]


def _wait_until_ready(server: "subprocess.Popen[bytes]", log: Path) -> None:
    """Wait for the log's line, since `/health` succeeds as soon as one replica is ready."""
    while b"Application startup complete." not in log.read_bytes():
        if server.poll() is not None:
            last = log.read_bytes()[-2000:].decode(errors="replace")
            raise CannotServe(f"The server did not start. Its log ends:\n{last}")
        time.sleep(0.1)
