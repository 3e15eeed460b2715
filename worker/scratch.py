"""A temporary folder that does not outlive a killed process for long."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_SUFFIX = ".scratch"


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Make a folder that is locked while in use, and remove those that dead processes left."""
    for abandoned in Path(tempfile.gettempdir()).glob(f"reelq-*{_SUFFIX}"):
        with suppress(OSError), _locked(abandoned):
            shutil.rmtree(abandoned)
    unnamed = Path(tempfile.mkdtemp(prefix="reelq-"))
    with _locked(unnamed):
        folder = unnamed.rename(unnamed.with_suffix(_SUFFIX))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
