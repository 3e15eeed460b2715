"""Finds the server programs that the tests run, and installs the missing ones.

They come from conda-forge through py-rattler, so pip is the only package manager needed.
`python tests/support/programs.py` installs them ahead of time and prints where each one is.
"""

import asyncio
import functools
import os
import shutil
from pathlib import Path

PACKAGES = {
    "postgres": "postgresql=18.6",
    "redis-server": "redis-server=8.8",
    "weed": "seaweedfs=4.18",
    "docker-compose": "docker-compose=5.5",
}


def install_folder():
    if chosen := os.environ.get("TEST_SERVERS_DIR"):
        return Path(chosen)
    # Postgres refuses to run as root, and the user it runs as instead cannot read root's home.
    cache = Path("/var/cache") if os.geteuid() == 0 else Path.home() / ".cache"
    return cache / "reelq-test-servers"


@functools.cache
def find(program):
    """The program's real path: its siblings, such as initdb, lie beside that."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    path = os.pathsep.join([os.environ.get("PATH", ""), *map(str, debian)])
    return Path(shutil.which(program, path=path) or _install(program)).resolve()


def _install(program):
    import filelock
    import rattler

    prefix = install_folder() / PACKAGES[program].replace("=", "-")
    prefix.parent.mkdir(parents=True, exist_ok=True)

    async def install():
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve(
            ["conda-forge"], [PACKAGES[program]], virtual_packages=machine
        )
        await rattler.install(records, prefix, show_progress=False)

    with filelock.FileLock(f"{prefix}.lock"):
        if not (done := prefix / ".complete").exists():
            try:
                asyncio.run(install())
            except Exception as error:
                raise RuntimeError(
                    f"{program} is not on PATH, and installing {PACKAGES[program]} from "
                    f"conda-forge failed ({error}). Install it by other means, onto PATH."
                ) from error
            done.touch()
    return prefix / "bin" / program


if __name__ == "__main__":
    for name in PACKAGES:
        print(f"{name}: {find(name)}")
