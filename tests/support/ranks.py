"""Runs a function on every rank of a layout, in real processes."""

import faulthandler
import multiprocessing
import socket
from dataclasses import replace
from multiprocessing.connection import wait

import pytest
import torch

from reelq.engine.checkpoint.source import fetch
from reelq.engine.devices import take_device
from reelq.engine.engine import Engine
from reelq.engine.parallel.mesh import Mesh, connect

# Ranks start quickly because they are forked from a process that has already done the imports.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "pytest",
        "reelq.engine.engine",
        "reelq.engine.parallel.hsdp",
        "transformers.models.auto.tokenization_auto",
    ]
)


def on_gpus(plan):
    """Return the plan with a GPU for each rank. Ranks share the cards if there are too few."""
    gpus = tuple(rank % torch.cuda.device_count() for rank in range(plan.layout.gpus))
    return replace(plan, device="cuda", gpus=gpus)


over_gloo_and_nccl = pytest.mark.parametrize(
    "placed",
    [
        pytest.param(lambda plan: plan, id="gloo"),
        pytest.param(on_gpus, id="nccl", marks=pytest.mark.gpu),
    ],
)


def on_ranks(plan, function, *arguments):
    """Return each rank's result of `function(engine, *arguments)`."""
    ranks, results = {}, {}
    try:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            for rank in range(plan.layout.gpus):
                ours, theirs = _CONTEXT.Pipe()
                task = plan, rank, listener, theirs, function, arguments
                ranks[ours] = _CONTEXT.Process(target=_rank, args=task)
                ranks[ours].start()
                theirs.close()
        while waiting := [pipe for pipe in ranks if pipe not in results]:
            # An EOFError means that a rank failed or hung; the captured output has its traceback.
            results |= {pipe: pipe.recv() for pipe in wait(waiting)}
        return [results[pipe] for pipe in ranks]
    finally:
        for process in ranks.values():
            process.kill()
            process.join()


def wait_for_all(engine):
    """Return once every rank is here, so that the files which rank 0 has written can be read."""
    engine.mesh.world.gather(torch.zeros(1, device=engine.device)).cpu()


def _rank(plan, rank, listener, pipe, function, arguments):
    faulthandler.dump_traceback_later(200, exit=True)
    device, port = take_device(plan, rank), listener.getsockname()[1]
    connect(plan, rank, port, listener.detach() if rank == 0 else None)
    pipe.send(function(Engine(plan, fetch(plan.card), device, Mesh.join(plan.layout)), *arguments))
    pipe.recv()  # Stay alive, since the other ranks may still need this one's connections.
