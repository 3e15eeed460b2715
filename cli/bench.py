"""`reelq bench`: the measurements."""

import typer

from . import bench_engine, bench_jobs, bench_queue, bench_serve

app = typer.Typer(no_args_is_help=True, help="Measure the engine, the queue or a whole server.")
app.command("engine")(bench_engine.bench_engine)
app.command("ranks")(bench_engine.bench_ranks)
app.command("quality")(bench_engine.bench_quality)
app.command("jobs")(bench_jobs.bench_jobs)
app.command()(bench_queue.queue)
app.command("serve")(bench_serve.bench_serve)
app.command("report")(bench_serve.bench_report)
