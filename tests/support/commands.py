"""Runs `reelq` commands inside the test's process, which saves a second for each."""

import functools
import os
import sys

import pytest
import typer

from reelq.cli.main import main

# Building the commands from their signatures takes longer than running most of them.
_get_command = functools.cache(typer.main.get_command)


def runner(url, monkeypatch, capsys, folder):
    """Return `reelq(*arguments, status=0)`, which gives the command's `out` and `err`."""
    for name in [name for name in os.environ if name.startswith("REELQ_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("REELQ_URL", url)
    monkeypatch.setattr(typer.main, "get_command", _get_command)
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
