"""Finds the programs that the tests run, and installs the missing ones.

Servers come from conda-forge through py-rattler. It lacks Chromium and PgBouncer, so those come
through apt.
`python tests/support/programs.py` installs them ahead of time and prints where each one is.
"""

import asyncio
import functools
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PACKAGES = {
    "postgres": "postgresql=18.6",
    "redis-server": "redis-server=8.8",
    # Versions 4.12 to 4.20 keep a core busy while idle, and conda-forge has no later one.
    "weed": "seaweedfs=4.09",
    "docker-compose": "docker-compose=5.5",
}
# Only slow tests need these, so they are installed on first use and not ahead of time.
_FOR_SLOW_TESTS = {
    "helm": "kubernetes-helm=4.2",
    "kube-apiserver": "kubernetes-server=1.34",
    "etcd": "etcd=3.4",
    "nginx": "nginx=1.31",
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

    package = (PACKAGES | _FOR_SLOW_TESTS)[program]
    prefix = install_folder() / package.replace("=", "-")
    prefix.parent.mkdir(parents=True, exist_ok=True)

    async def install():
        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], [package], virtual_packages=machine)
        await rattler.install(records, prefix, show_progress=False)

    with filelock.FileLock(f"{prefix}.lock"):
        if not (done := prefix / ".complete").exists():
            try:
                # Playwright keeps an event loop running in a browser test's own thread.
                with ThreadPoolExecutor() as thread:
                    thread.submit(asyncio.run, install()).result()
            except Exception as error:
                raise RuntimeError(
                    f"{program} is not on PATH, and installing {package} from "
                    f"conda-forge failed ({error}). Install it by other means, onto PATH."
                ) from error
            done.touch()
    return prefix / "bin" / program


@functools.cache
def chromium():
    """The system's own build, which plays H.264. `CHROMIUM` may name one."""
    mac = "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome"
    names = os.environ.get("CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome", mac
    return _find_or_apt_install("chromium", names)


@functools.cache
def pgbouncer():
    return _find_or_apt_install("pgbouncer", ("pgbouncer", "/usr/sbin/pgbouncer"))


def _find_or_apt_install(package, names):
    if not any(map(shutil.which, names)):
        sudo = [] if os.geteuid() == 0 else ["sudo", "--non-interactive"]
        apt = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
        try:
            for verb in (["update"], ["install", "--yes", "--no-install-recommends", package]):
                subprocess.run([*apt, *verb], check=True, stdout=subprocess.DEVNULL)
        except (OSError, subprocess.CalledProcessError) as error:
            raise RuntimeError(
                f"{package} is not on PATH, and installing it with apt failed ({error}). Install "
                "it by other means, onto PATH."
            ) from error
    return next(filter(None, map(shutil.which, names)))


if __name__ == "__main__":
    for name in PACKAGES:
        print(f"{name}: {find(name)}")
    print(f"chromium: {chromium()}")
    print(f"pgbouncer: {pgbouncer()}")
