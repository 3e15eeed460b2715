"""Says what to install, where reelq-client lacks a library or the server's code."""

import contextlib
import warnings
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

from .. import __version__
from ..spec.errors import ReelqError

EXTRAS = {
    "judge": ("av", "PIL"),
    "lerobot": ("av", "numpy", "PIL", "pyarrow"),
    "npy": ("numpy",),
    "parquet": ("pyarrow",),
    "s3": ("boto3",),
    "video": ("av",),
    "xlsx": ("python_calamine",),
}
"""The modules that each extra of reelq-client brings. The whole reelq has them all."""

_PACKAGE = Path(__file__).parents[1]
IS_CLIENT_ONLY = not (_PACKAGE / "api" / "__init__.py").exists()


class NotInstalled(ReelqError):
    code = "not_installed"


def has(extra: str) -> bool:
    """Whether all modules of an extra are installed."""
    return all(map(find_spec, EXTRAS[extra]))


def require(extra: str, purpose: str) -> None:
    """Raise NotInstalled if an extra is missing. Call it before any work that needs it."""
    if missing := [module for module in EXTRAS[extra] if not find_spec(module)]:
        install = f"run: pip install 'reelq-client[{extra}]'"
        remedy = install if IS_CLIENT_ONLY else "install reelq again, with its dependencies"
        raise NotInstalled(f"{purpose} needs {', '.join(missing)}; {remedy}")


@contextlib.contextmanager
def needing_the_server(alternative: str = "") -> Iterator[None]:
    """Say what to install if reelq-client lacks a server module that the block imports."""
    try:
        yield
    except ModuleNotFoundError:
        if not IS_CLIENT_ONLY:
            raise
        raise NotInstalled(
            "This needs the whole reelq, and only reelq-client is installed. Install reelq with "
            f"`pip install .` in a clone of its repository{alternative}"
        ) from None


def warn_if_hiding_another_version() -> None:
    """Warn if this is the whole reelq, and it hides a reelq-client of another version."""
    if IS_CLIENT_ONLY:
        return
    with contextlib.suppress(PackageNotFoundError):
        hidden = version("reelq-client")
        if hidden != __version__:
            warnings.warn(
                f"reelq-client {hidden} is installed but unused, since reelq {__version__} in "
                f"{_PACKAGE} comes first. Install the same version of both, or only one of them",
                stacklevel=2,
            )
