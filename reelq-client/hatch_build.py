"""Adds the client's part of reelq's source to the wheel or the sdist that is being built."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE = ("__init__.py", "__main__.py", "cli", "client", "llm.py", "py.typed", "spec")


class AddSource(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        here = Path(self.root)
        if not (here / "PKG-INFO").exists():  # An unpacked sdist has the source already.
            for name in SOURCE:
                build_data["force_include"][str(here.parent / name)] = f"reelq_client/reelq/{name}"
