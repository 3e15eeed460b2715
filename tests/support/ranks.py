"""Running a function on every rank of a layout, in real processes."""

import multiprocessing
import socket
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait

import torch

from reelq.engine.devices import take_device
from reelq.engine.engine import Engine
from reelq.engine.parallel.mesh import Mesh, connect
from reelq.engine.source import fetch

# Forked from a process that has done the imports, a rank starts in a blink.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "reelq.engine.engine",
        "reelq.engine.parallel.hsdp",
        "transformers.models.auto.tokenization_auto",
    ]
)


def on_ranks(plan, function, *arguments, timeout=240):
    """Each rank's result of `function(engine, *arguments)`."""
    size = plan.layout.gpus
    with socket.create_server(("127.0.0.1", 0)) as listener:
        pool = ProcessPoolExecutor(size, _CONTEXT, max_tasks_per_child=1)
        runs = [pool.submit(_rank, plan, r, listener, function, arguments) for r in range(size)]
        try:
            for run in wait(runs, timeout, FIRST_EXCEPTION).done:
                run.result()
            return [run.result(0) for run in runs]
        finally:
            for process in list(pool._processes.values()):  # The others may wait for a failed one.
                process.kill()
            pool.shutdown()


def _rank(plan, rank, listener, function, arguments):
    device, port = take_device(plan, rank), listener.getsockname()[1]
    connect(plan, rank, port, listener.detach() if rank == 0 else None)
    result = function(Engine(plan, fetch(plan.card), device, Mesh.join(plan.layout)), *arguments)
    torch.distributed.barrier()  # Rank 0 hosts the rendezvous, so it must not leave first.
    return result
