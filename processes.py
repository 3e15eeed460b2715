"""Starts child processes that import the same reelq as their parent, however it was installed."""

import os
import sys


def python_command(module: str, *arguments: object) -> list[str]:
    # Without -P, a file in the working directory could take the place of a library.
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def python_path() -> dict[str, str]:
    """Return the variable that gives a child its parent's import path."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
