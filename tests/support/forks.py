"""Starts `reelq` commands and their ranks by forking a process that has already done the imports.

Imports take about three seconds in each, which would be most of the suite's time. A forked
process is a real one in every other way: it has its own environment, files and exit status, and
signals reach it. This module is also the server's main program.
"""

import atexit
import contextlib
import fcntl
import functools
import gc
import importlib
import os
import pickle
import runpy
import select
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import psutil

_PRELOADED = [
    "celery.app.trace",
    "celery.worker.consumer",
    "kombu.transport.redis",
    "reelq.api.app",
    "reelq.api.server",
    "reelq.cli.main",
    "reelq.deployment",
    "reelq.worker.ranks.collective",
    "reelq.worker.ranks.handler",
    "reelq.worker.worker",
    "sqlalchemy.dialects.postgresql",
    "psycopg",
]
_NUMBER = struct.Struct("i")
_MOST_BYTES = 1 << 20


def can_fork(env):
    """Return whether a fork can have this environment. `PYTHON*` variables need a new
    interpreter."""
    return _python_variables(env) == _python_variables(os.environ)


def _python_variables(env):
    return {name: value for name, value in env.items() if name.startswith("PYTHON")}


@functools.cache
def server():
    """Start the server, and return our socket to it. It exits when every copy of that is closed."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    path = os.pathsep.join(filter(None, sys.path))
    with theirs:
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=theirs,
            env=os.environ | {"PYTHONPATH": path},
            start_new_session=True,
        )
    atexit.register(ours.close)
    return ours


class Forked:
    """As much of `subprocess.Popen` as we use, for `python -m MODULE ...`."""

    def __init__(self, via, args, *, env, stdout, cwd=None, pass_fds=(), owner=None, **_):
        self.args = args
        self._socket, theirs = socket.socketpair()
        request = args[args.index("-m") + 1 :], env, cwd or Path.cwd(), pass_fds, owner
        with theirs:
            output = stdout if isinstance(stdout, int) else stdout.fileno()
            descriptors = [theirs.fileno(), via.fileno(), output, *pass_fds]
            socket.send_fds(via, [pickle.dumps(request)], descriptors)
        (self.pid,) = _NUMBER.unpack(self._socket.recv(_NUMBER.size))

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._status(0)

    def wait(self, timeout):
        return self._status(timeout)

    def _status(self, seconds):
        ended = select.poll()
        ended.register(self._socket, select.POLLIN)
        if not ended.poll(seconds * 1000):
            raise subprocess.TimeoutExpired(self.args, seconds)
        # The status is left in the socket, so that any thread may ask at any time.
        return _NUMBER.unpack(self._socket.recv(_NUMBER.size, socket.MSG_PEEK))[0]

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __del__(self):
        self._socket.close()


def subprocess_for_ranks(via):
    """Return a stand-in for `subprocess` in `reelq.worker.ranks.processes`."""
    fork = functools.partial(Forked, via, owner=os.getpid())
    return types.SimpleNamespace(**vars(subprocess) | {"Popen": fork})


def ranks_of(pid):
    """Return a worker's forked ranks. They descend from the server, so they are found by name."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.name() == f"rank of {pid}":
                found.append(process)
    return sorted(found, key=lambda process: (process.create_time(), process.pid))


def _serve():
    """Fork for each request. Only the child returns, with the request and its descriptors."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            request, descriptors, *_ = socket.recv_fds(requests, _MOST_BYTES, 16)
            if not request:
                os._exit(0)
            if not os.fork():
                return pickle.loads(request), descriptors
            for descriptor in descriptors:
                os.close(descriptor)


def _report_exit(pid, caller):
    """Wait for a child and send its exit status to the caller, which is not its parent."""
    os.closerange(0, caller)
    os.closerange(caller + 1, 1024)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(OSError):
        os.write(caller, _NUMBER.pack(status))
    os._exit(0)


def _main():
    from reelq.worker.ranks import processes

    from . import hooks

    for module in _PRELOADED:
        importlib.import_module(module)
    hooks.install()
    gc.freeze()

    (argv, env, cwd, numbers, owner), (caller, via, output, *passed) = _serve()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():
        _report_exit(pid, caller)
    if owner:
        Path("/proc/self/comm").write_text(f"rank of {owner}")
    os.write(caller, _NUMBER.pack(os.getpid()))
    os.close(caller)
    via = _renumber(
        via,
        {0: os.open(os.devnull, os.O_RDONLY), 1: output, 2: os.dup(output)}
        | dict(zip(numbers, passed, strict=True)),
    )
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir, sys.argv = None, argv
    processes.subprocess = subprocess_for_ranks(socket.socket(fileno=via))
    runpy.run_module(argv[0], run_name="__main__")


def _renumber(kept, wanted):
    """Give each descriptor its wanted number. All move out of the way first, and `kept` too."""

    def move_up(descriptor):
        moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, max(wanted) + 1)
        os.close(descriptor)
        return moved

    kept = move_up(kept)
    moved = {number: move_up(original) for number, original in wanted.items()}
    for number, descriptor in moved.items():
        os.dup2(descriptor, number)
        os.close(descriptor)
    return kept


if __name__ == "__main__":
    _main()
