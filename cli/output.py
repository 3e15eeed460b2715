"""The flags that name a server, and the functions that print answers."""

import contextlib
import functools
import json
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Annotated
from urllib.parse import urlsplit

import typer
from pydantic_core import to_jsonable_python

from ..client.installation import needing_the_server
from ..spec.errors import ReelqError
from ..spec.job import Job

Url = Annotated[
    str | None,
    typer.Option(envvar="REELQ_URL", help="The server's URL. Default: http://127.0.0.1:8000."),
]
ApiKey = Annotated[
    str | None, typer.Option(envvar="REELQ_API_KEY", help="Your API key, if the server has keys.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the answer, or the error, as JSON.")]


def has_subcommand(context: typer.Context) -> bool:
    """Whether a group that lists by itself was given a subcommand.

    Options before the subcommand are refused, since `reelq jobs --url U show ID` would ignore them.
    """
    sources = map(context.get_parameter_source, context.params)
    given = any(source and source.name == "COMMANDLINE" for source in sources)
    command = context.invoked_subcommand
    if command and given:
        context.fail(
            f"Put the options after {command}, as in: {context.command_path} {command} --json"
        )
    return command is not None


@contextlib.contextmanager
def reporting(as_json: bool) -> Iterator[None]:
    """Under --json, print an error on stdout as well, in the same form as the API's errors."""
    try:
        with needing_the_server():
            yield
    except ReelqError as error:
        if as_json:
            print_json({"error": {"code": error.code, "message": error.message}})
        raise


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write the file into an error that names it."""
    try:
        yield
    except OSError as error:
        raise ReelqError(f"Cannot write {path}: {error.strerror}") from None


def writable(path: Path) -> Path:
    """Check that a file can be written, before minutes of GPU time are spent on it."""
    with writing(path):
        if path.exists() and not path.is_file():
            raise ReelqError(f"{path} is not a plain file; name one, such as clip.mp4")
        tempfile.TemporaryFile(dir=path.parent).close()
    return path


def file_name(job: Job) -> Path:
    """Return the default name of a job's clip: its id, with the stored file's suffix."""
    stored = urlsplit(job.output.url).path if job.output else ""
    return Path(job.id + PurePosixPath(stored).suffix)


def print_json(value: object) -> None:
    print(json.dumps(to_jsonable_python(value)))


def print_json_list(values: Iterable[object]) -> None:
    """Print a JSON array as its items arrive, so that memory does not grow with their number."""
    opening = "["
    for value in values:
        print(opening, json.dumps(to_jsonable_python(value)), sep="", end="")
        opening = ", "
    print("[]" if opening == "[" else "]")


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns. No cell is cut or wrapped, so that an id can be copied or piped."""
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def note(text: str) -> None:
    """Print a message on stderr, which keeps stdout for the command's answer."""
    print("\n".join(map(printable, text.split("\n"))), file=sys.stderr)


def warn(text: str) -> None:
    note(f"warning: {text}")


def warn_once() -> Callable[[str], None]:
    """Return a function that prints each warning only the first time that it gets it."""
    return functools.cache(warn)


def say(lines: Iterable[str], as_json: bool) -> None:
    """Print sentences of the answer. Under --json they go to stderr, since stdout is for JSON."""
    for line in lines:
        print(printable(line), file=sys.stderr if as_json else sys.stdout, flush=True)


def printable(text: str) -> str:
    """Replace control characters with spaces, so that users' text cannot command a terminal."""
    return "".join(char if char.isprintable() else " " for char in text)


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return value.astimezone().strftime("%Y-%m-%d %H:%M:%S")
    return "-" if value is None else printable(str(value))
