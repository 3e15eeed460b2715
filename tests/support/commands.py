"""Runs `reelq` commands inside the test's process, which saves a second for each."""

import os
import sys

import pytest

from reelq.cli.main import main


def runner(url, monkeypatch, capsys, folder):
    """Returns `reelq(*arguments, status=0)`, which gives the command's `out` and `err`."""
    for name in [name for name in os.environ if name.startswith("REELQ_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("REELQ_URL", url)
    monkeypatch.chdir(folder)

    def reelq(*arguments, status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["reelq", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        output = capsys.readouterr()
        assert (stopped.value.code or 0) == status, output.err
        return output

    return reelq
