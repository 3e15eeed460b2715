"""Reads a checkpoint into the page cache while the ranks import their libraries."""

import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

# These threads mostly wait. A disk reaches its full rate only with several reads in its queue.
READERS = 8
PIECE_BYTES = 16 << 20


@contextmanager
def prefetching(files: Sequence[Path], most_bytes: int) -> Iterator[None]:
    """Read up to `most_bytes` of the files in order, in the background, until the block ends.

    A file that cannot be read is skipped, since loading it will report the cause.
    """
    pieces = deque(islice(_pieces_of(files), most_bytes // PIECE_BYTES))

    def read_pieces() -> None:
        buffer = bytearray(PIECE_BYTES)
        with suppress(IndexError):  # No piece is left.
            while True:
                path, start = pieces.popleft()
                with suppress(OSError), path.open("rb", buffering=0) as file:
                    os.preadv(file.fileno(), [buffer], start)

    for _ in range(min(READERS, len(pieces))):
        threading.Thread(target=read_pieces, name="prefetch", daemon=True).start()
    try:
        yield
    finally:
        pieces.clear()


def _pieces_of(files: Sequence[Path]) -> Iterator[tuple[Path, int]]:
    for path in files:
        with suppress(OSError):
            for start in range(0, path.stat().st_size, PIECE_BYTES):
                yield path, start
