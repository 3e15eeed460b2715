"""`reelq bench`: the measurements."""

import typer

from . import bench_queue

app = typer.Typer(no_args_is_help=True, help="Measure the engine and the queue.")
app.command()(bench_queue.queue)
