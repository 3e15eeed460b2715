"""Imports pyarrow, which only LeRobot datasets need, and which a plain install therefore lacks."""

from typing import Any

from ..spec.errors import ReelqError


def import_pyarrow() -> Any:
    try:
        import pyarrow
        import pyarrow.compute
        import pyarrow.parquet
    except ImportError:
        raise ReelqError(
            "LeRobot datasets need pyarrow; install reelq's extra with: pip install '.[lerobot]'"
        ) from None
    return pyarrow
