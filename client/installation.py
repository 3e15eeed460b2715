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
    return all(map(find_spec, EXTRAS[extra]))


def require(extra: str, purpose: str) -> None:
    """Call this before any work is done that needs the extra."""
    if missing := [module for module in EXTRAS[extra] if not find_spec(module)]:
        install = f"run: pip install 'reelq-client[{extra}]'"
        remedy = install if IS_CLIENT_ONLY else "install reelq again, with its dependencies"
        raise NotInstalled(f"{purpose} needs {', '.join(missing)}; {remedy}")


@contextlib.contextmanager
def needing_the_server(alternative: str = "") -> Iterator[None]:
    """For commands that import the server's modules and libraries when they are run."""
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
    """The whole reelq is used in place of reelq-client, wherever both are installed."""
    with contextlib.suppress(PackageNotFoundError):
        if not IS_CLIENT_ONLY and (hidden := version("reelq-client")) != __version__:
            warnings.warn(
                f"reelq-client {hidden} is installed but unused, since reelq {__version__} in "
                f"{_PACKAGE} comes first. Install the same version of both, or only one of them",
                stacklevel=2,
            )
