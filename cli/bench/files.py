"""The flags that the benchmark commands share, and the writing of their results."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from ..output import print_json, writing

Sizes = Annotated[
    list[str] | None,
    typer.Option("--size", help="A frame size to time. May be repeated. Default: the model's."),
]
Output = Annotated[
    Path | None, typer.Option("--output", "-o", help="Write the results to this JSON file.")
]


def deliver(results: Mapping[str, object], output: Path | None, as_json: bool) -> bool:
    """Write the file and print the JSON, as far as asked. Return whether it printed."""
    if output is not None:
        with writing(output):
            output.write_text(json.dumps(results, indent=1) + "\n")
    if as_json:
        print_json(results)
    return as_json
