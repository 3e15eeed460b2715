"""What is imported is declared, and the pins for a GPU are the tested ones."""

import re
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from reelq.client.installation import EXTRAS

ROOT = Path(__file__).parents[2]


def pins(name):
    lines = (ROOT / name).read_text().splitlines()
    pairs = (line.split("==") for line in lines if line and not line.startswith("#"))
    return {canonicalize_name(package): version for package, version in pairs}


def test_every_library_that_the_package_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"].values()
    declared = {
        canonicalize_name(Requirement(line).name)
        for lines in (project["dependencies"], *extras)
        for line in lines
    }
    folders = {path.parent.name for path in ROOT.glob("*/__init__.py")} - {"tests", "training"}
    files = [
        *ROOT.glob("*.py"),
        *(file for name in folders for file in (ROOT / name).rglob("*.py")),
    ]
    statement = re.compile(r"^ *(?:import (\w+)[\w.]*(?: as \w+)?$|from (\w+)[\w.]* import )", re.M)
    modules = {"".join(found) for file in files for found in statement.findall(file.read_text())}
    providers = packages_distributions()
    undeclared = {
        module
        for module in modules & providers.keys()
        if not declared & set(map(canonicalize_name, providers[module]))
    }
    # torch brings the Triton that it needs, and only mypy imports the stubs.
    assert undeclared - {"reelq", "triton"} == {"mypy_boto3_s3"}


def test_the_client_asks_for_what_reelq_does_and_knows_its_extras():
    whole, client = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "reelq-client")
    )
    extras, providers = client["optional-dependencies"], packages_distributions()
    assert set(client["dependencies"]).union(*extras.values()) < set(whole["dependencies"])
    assert {extra: [Requirement(line).name for line in extras[extra]] for extra in extras} == {
        extra: [providers[module][0] for module in modules] for extra, modules in EXTRAS.items()
    }


@pytest.mark.parametrize("name", ["constraints.txt", "constraints-gpu.txt"])
def test_each_lock_file_pins_all_that_is_declared(name):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())
    locked = pins(name)
    for line in declared["project"]["dependencies"] + declared["dependency-groups"]["dev"]:
        needed = Requirement(line)
        assert locked[canonicalize_name(needed.name)] in needed.specifier, "run `make lock`"


def test_the_apis_image_has_the_tested_versions_and_neither_torch_nor_opencv():
    api = pins("requirements-api.txt")
    assert api.items() < pins("constraints.txt").items(), "run `make lock`"
    assert "fastapi" in api and not api.keys() & {"torch", "opencv-python-headless"}


def test_only_torch_and_what_it_pins_differ_on_a_gpu():
    cpu, gpu = pins("constraints.txt"), pins("constraints-gpu.txt")
    differing = {name for name in cpu if gpu.get(name) != cpu[name]}
    of_torch = {name for name in cpu if name.startswith("nvidia-")} | {"triton", "setuptools"}
    assert differing - of_torch == {"torch"}
