"""What the benchmark commands share: sizes to try, and a file for the results."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from ..output import print_json, writing

Sizes = Annotated[
    list[str] | None, typer.Option("--size", help="May repeat. The model's if left out.")
]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Write the results as JSON.")]


def deliver(results: dict[str, Any], output: Path | None, as_json: bool) -> bool:
    """Write the file, and print the JSON if that was asked for. Says whether it printed."""
    if output is not None:
        with writing(output):
            output.write_text(json.dumps(results, indent=1) + "\n")
    if as_json:
        print_json(results)
    return as_json
