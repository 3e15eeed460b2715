"""Reads the limits that a container, Slurm or systemd has set on this process."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MEMBERSHIP = Path("/proc/self/cgroup")
ROOT = Path("/sys/fs/cgroup")


def limits(name: str) -> Iterator[list[int]]:
    """Yield the numbers in a limit's file, for the process's cgroup and each one above it."""
    for group in _groups():
        with suppress(OSError, ValueError):  # Without a limit, the file has the word "max".
            yield [int(word) for word in (ROOT / group / name).read_text().split()]


def _groups() -> list[Path]:
    own = Path()
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            if line.startswith("0::/"):
                own = Path(line.removeprefix("0::/"))
    return [own, *own.parents]
