"""What tests add to forked commands and ranks, to steer and watch them without a clock."""

import logging
import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

HELD_PROMPT = "A robot waits at a gate."
POISON = "A prompt that kills the rank which is given it."
GATES = "TEST_GATES"
"""The variable that names a folder. A file there, named after a held job, releases that job."""
STEP_LIMIT = "step-limit"
"""A file in that folder. While it exists, no job goes beyond the step that it names."""
STEP_LOG = "steps-taken"
"""A file in that folder, which gets a line with the attempt's key for each step."""
TEAMS = "TEST_TEAMS"
"""With this variable, every interactive job takes a team if it can, however short it is."""
WOKEN = "A wake-up has reached the replica"


def install():
    """Patch this process, and so every process that is forked from it."""
    _use_one_thread()
    _hold_jobs()
    _limit_and_log_steps()
    _die_of_poison()
    _prefer_teams()
    _log_wake_ups()


def _use_one_thread():
    """Keep torch to one thread. A tiny model gains nothing from more, and a busy machine loses."""
    import torch

    torch.set_num_threads(1)
    torch.set_num_threads = lambda _: None


def _hold_jobs():
    """Make each step of a held job sleep for longer than the last one, until it is released.

    The job still steps, so it can be paused and cancelled. But it uses no CPU meanwhile, and its 40
    steps would outlast any test's timeout.
    """
    from reelq.worker.ranks.handler import Handler
    from reelq.worker.ranks.messages import Step

    def run(handler, command, run=Handler.run):
        if isinstance(command, Step) and HELD_PROMPT in handler.chains[command.key].recipe.prompt:
            gate = Path(os.environ[GATES], command.key.rpartition("-")[0])
            deadline = time.monotonic() + 0.03 * 1.2 ** handler.chains[command.key].steps
            while time.monotonic() < deadline and not gate.exists():
                time.sleep(0.01)
        return run(handler, command)

    Handler.run = run


def _limit_and_log_steps():
    """Obey `STEP_LIMIT` and write `STEP_LOG`. Under a limit, each step claims to take 0.4 s."""
    from reelq.worker.ranks.handler import Handler
    from reelq.worker.ranks.messages import Step

    def limit():
        with suppress(FileNotFoundError):
            return int(Path(os.environ[GATES], STEP_LIMIT).read_text() or 0)

    def run(handler, command, run=Handler.run):
        if not (isinstance(command, Step) and GATES in os.environ):
            return run(handler, command)
        most = limit()
        while most is not None and handler.chains[command.key].steps >= most:
            time.sleep(0.01)
            most = limit()
        answer = run(handler, command)
        if handler.chains[command.key].engine.mesh.world.rank == 0:
            with Path(os.environ[GATES], STEP_LOG).open("a") as log:
                log.write("".join(f"{key}\n" for key in (command.key, *command.others)))
        return answer if most is None else [replace(stepped, seconds=0.4) for stepped in answer]

    Handler.run = run


def _die_of_poison():
    from reelq.worker.ranks.handler import Handler
    from reelq.worker.ranks.messages import Begin

    def run(handler, command, run=Handler.run):
        if isinstance(command, Begin) and command.recipe.prompt == POISON:
            os._exit(70)
        return run(handler, command)

    Handler.run = run


def _prefer_teams():
    from reelq.jobs.fleet import dispatch
    from reelq.jobs.queue import mixed_pools

    def jobs_for(*arguments):
        if TEAMS in os.environ:
            dispatch.TEAM_SECONDS = -1e6
        return dispatch.jobs_for(*arguments)

    mixed_pools.jobs_for = jobs_for


def _log_wake_ups():
    from reelq.worker.replica import ReplicaLoop

    def wake(replica, wake=ReplicaLoop.wake):
        wake(replica)
        logging.getLogger("reelq.tests").info(WOKEN)

    ReplicaLoop.wake = wake
