import pytest

HEAVY = {"torch", "diffusers", "transformers"}


def imported(command):
    """The top-level modules in the log of a command run with PYTHONPROFILEIMPORTTIME."""
    lines = (line for line in command.log.splitlines() if line.startswith("import time:"))
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}


def test_the_api_never_imports_torch(new_site):
    site = new_site("embedded")
    api = site.api(PYTHONPROFILEIMPORTTIME=1).ready()
    site.get(site.submit())
    site.http.get("/openapi.json").raise_for_status()
    assert "fastapi" in imported(api) and not imported(api) & HEAVY


@pytest.mark.parametrize("deployment", ["embedded"])
def test_a_client_command_imports_neither_torch_nor_the_server(live, tmp_path):
    flags = ("--url", live.url, "-o", tmp_path / "clip.mp4")
    command = live.run("generate", "a ball", *flags, PYTHONPROFILEIMPORTTIME=1)
    assert command.exit_status() == 0
    assert "httpx" in imported(command)
    assert not imported(command) & (HEAVY | {"av", "boto3", "celery", "fastapi", "sqlalchemy"})


@pytest.mark.slow
def test_a_rank_starts_without_the_compiler(new_site):
    """Most arithmetic on the meta device imports it, which takes as long as all the rest."""
    server = new_site("embedded").serve(PYTHONPROFILEIMPORTTIME=1).ready()
    assert "torch" in imported(server) and "sympy" not in imported(server)
