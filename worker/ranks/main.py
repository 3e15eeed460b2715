"""The main function of a rank process. `RankGroup` starts it, and talks to it over a socket."""

import os
import select
import signal
import socket
import sys
import threading
import traceback

from ...spec.errors import ReelqError
from .messages import Channel, Failed

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "alloc_failed", "bad_alloc")


def main(descriptor: int) -> None:
    """Load the model, and answer the worker's commands on that socket until it hangs up."""
    # The worker decides when ranks stop: it may want to finish the clip first.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    watchdog = threading.Thread(target=_die_with_worker, args=(descriptor,), daemon=True)
    watchdog.start()
    channel = Channel(socket.socket(fileno=descriptor))
    try:
        # The watchdog starts first, since these imports take seconds.
        from .collective import join_ranks
        from .handler import Handler

        load = channel.receive()
        handler = Handler(load, join_ranks(load, channel))
        channel.send(handler.ready())
        while True:
            channel.send(handler.run(channel.receive()))
    except Exception as error:
        # The worker hanging up looks like an error too; then the watchdog ends us quietly.
        watchdog.join(0.1)
        channel.send(_report(error))
    # Exiting would break the other ranks' collectives, and hide which rank failed first.
    watchdog.join()


def _die_with_worker(descriptor: int) -> None:
    """Exit once the socket hangs up. That happens however the worker ends, even in a collective."""
    hang_up = select.poll()
    hang_up.register(descriptor, select.POLLHUP)
    hang_up.poll()
    os._exit(0)


def _report(error: Exception) -> Failed:
    if isinstance(error, ReelqError):
        return Failed(error.message, out_of_memory=False)
    traceback.print_exception(error)
    cause = f"{type(error).__name__}: {error}"
    says_so = any(phrase in cause.lower() for phrase in _OUT_OF_MEMORY)
    return Failed(cause[:500], out_of_memory=says_so or isinstance(error, MemoryError))


if __name__ == "__main__":
    main(int(sys.argv[1]))
