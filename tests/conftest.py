"""Fixtures for every test folder.

Imports stay inside the functions: the engine's tests also run on GPU machines that have no
database drivers.
"""

import pytest


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        import torch

        needed = marker.args[0] if marker.args else marker.kwargs.get("count", 1)
        if (found := torch.cuda.device_count()) < needed:
            pytest.skip(f"needs {needed} CUDA device(s); this machine has {found}")
