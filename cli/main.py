"""Registers the commands, and turns an expected failure into one line and exit status 1.

Command modules import heavy libraries inside their functions, so that `reelq --help` and the
client commands start quickly and never load torch.
"""

import io
import sys
from typing import Annotated

import typer

from .. import __version__
from ..client.installation import needing_the_server
from ..spec.errors import ReelqError
from .bench import commands, plan
from .client import batch, compare, export, generate, info, jobs, review, submit, workers
from .output import note
from .server import doctor, keys, service

app = typer.Typer(
    name="reelq",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # Rich's tables cut the names of long flags short.
    # Typer's own tracebacks can show local variables, among them keys and database URLs.
    pretty_exceptions_enable=False,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"reelq {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """A job queue that generates video with NVIDIA Cosmos 3."""


app.command()(generate.generate)
app.add_typer(jobs.app, name="jobs")
app.command(cls=submit.SubmitCommand)(submit.submit)
for verb in (review.rows, review.reject, review.accept, review.reseed, review.score, review.judge):
    batch.app.command()(verb)
batch.app.command()(compare.compare)
app.add_typer(batch.app, name="batch")
app.command()(export.export)
app.command()(info.models)
app.command()(info.usage)
app.add_typer(workers.app, name="workers")
app.add_typer(keys.app, name="keys")
app.add_typer(commands.app, name="bench")
app.command()(plan.plan)
for command in (service.serve, service.api, service.worker, service.migrate):
    app.command()(command)
app.command()(doctor.doctor)
app.command()(doctor.download)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # A Windows pipe's code page lacks most letters.
    try:
        with needing_the_server():
            app(prog_name="reelq")
    except ReelqError as error:
        note(f"error: {error}")
        sys.exit(1)
