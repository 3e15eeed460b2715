"""The pins for a GPU are the tested ones, apart from torch and what the guardrails add."""

from importlib.metadata import distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support.guardrail_models import PACKAGE

ROOT = Path(__file__).parents[2]


def pins(name):
    lines = (ROOT / name).read_text().splitlines()
    pairs = (line.split("==") for line in lines if line and not line.startswith("#"))
    return {canonicalize_name(package): version for package, version in pairs}


def test_only_torch_differs_on_a_gpu():
    cpu, gpu = pins("constraints.txt"), pins("constraints-gpu.txt")
    assert [name for name in cpu if gpu.get(name) != cpu[name]] == ["torch"], "run `make pins`"


def test_every_dependency_of_the_guardrails_is_pinned_to_a_version_that_they_allow():
    if not PACKAGE.is_dir():
        pytest.skip("needs cosmos-guardrail where `make setup` puts it")
    (package,) = distributions(path=[str(PACKAGE)])
    gpu = pins("constraints-gpu.txt")
    for needed in map(Requirement, package.requires):
        assert gpu[canonicalize_name(needed.name)] in needed.specifier
