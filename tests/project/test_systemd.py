"""The systemd units. systemd itself does not run here."""

import configparser
import re
import shlex
from pathlib import Path

import typer

from reelq.cli.main import app

ROOT = Path(__file__).parents[2]


def test_reelq_takes_the_units_command_lines_with_the_guides_variables():
    guide, commands = (ROOT / "docs/guides/systemd.md").read_text(), typer.main.get_command(app)
    variables = dict(re.findall(r'^(\w+_ARGS)="(.*)"', guide, re.MULTILINE))
    found = {}
    for path in ROOT.glob("deploy/systemd/*.service"):
        unit = configparser.ConfigParser(interpolation=None)
        unit.read(path)
        line = re.sub(r"\$(\w+)", lambda name: variables[name[1]], unit["Service"]["ExecStart"])
        _, name, *arguments = shlex.split(line.replace("%H", "node1.example.com"))
        found[name] = commands.commands[name].make_context(name, arguments).params
    assert (found["api"]["host"], found["worker"]["name"]) == ("0.0.0.0", "node1.example.com")
