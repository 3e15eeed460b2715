import json

import pytest

from reelq.worker.hardware import Machine
from support.commands import runner


@pytest.fixture
def reelq(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(Machine, "detect", lambda with_gpus=True: Machine((), 16 << 30, 1))
    return runner("", monkeypatch, capsys, tmp_path)


@pytest.fixture
def doctor(reelq, monkeypatch):
    """Runs `reelq doctor`, requires that exactly the checks in `faults` fail, and returns all."""

    def run(*arguments, faults=(), **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name if name.isupper() else f"REELQ_{name.upper()}", str(value))
        run.output = reelq("doctor", "--json", *arguments, status=int(bool(faults)))
        report = json.loads(run.output.out)
        findings = {finding["check"]: finding for finding in report["findings"]}
        assert [name for name in findings if findings[name]["status"] == "fault"] == list(faults)
        assert report["ok"] == (not faults)
        for finding in findings.values():
            assert bool(finding["remedy"]) == (finding["status"] in ("warning", "fault"))
        return {name: "{status}: {detail}. {remedy}".format(**findings[name]) for name in findings}

    return run
