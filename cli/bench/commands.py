"""Registers the subcommands of `reelq bench`."""

import typer

from . import engine, jobs, queue, serve

app = typer.Typer(no_args_is_help=True, help="Measure the engine, the queue or a whole server.")
app.command("engine")(engine.bench_engine)
app.command("ranks")(engine.bench_ranks)
app.command("quality")(engine.bench_quality)
app.command("jobs")(jobs.bench_jobs)
app.command("actions")(engine.bench_actions)
app.command("weights")(engine.bench_weights)
app.command("transfer")(engine.bench_transfer)
app.command("openpi")(jobs.bench_openpi)
app.command("resume")(jobs.bench_resume)
app.command()(queue.queue)
app.command("serve")(serve.bench_serve)
app.command("report")(serve.bench_report)
