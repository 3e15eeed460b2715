"""`reelq bench queue` times the queue and the admin routes."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated, Literal

import typer

from ...spec.errors import CannotServe
from ..output import AsJson, note, print_json, print_table, reporting

Part = Literal["depth", "batches", "rates", "handover", "bulk", "commands", "admin", "streams"]


def queue(
    jobs: Annotated[
        int, typer.Option(min=1000, help="How many jobs to fill the queue with.")
    ] = 1_000_000,
    rounds: Annotated[int, typer.Option(min=1, help="How many times to repeat each timing.")] = 5,
    seconds: Annotated[
        float, typer.Option(min=0.01, max=600, help="Seconds of load in each round.")
    ] = 2,
    only: Annotated[Part | None, typer.Option(help="Run only this part.")] = None,
    as_json: AsJson = False,
) -> None:
    """Time the queue on REELQ_DATABASE_URL and REELQ_REDIS_URL, in temporary schemas."""
    from ...bench.queue import admin, bulk, commands, depth, handover, rates, streams
    from ...bench.queue.figures import Figure
    from ...jobs.settings import load_settings

    with reporting(as_json):
        settings = load_settings()
        if not (settings.database_url or "").startswith("postgres") or not settings.redis_url:
            raise CannotServe(
                "This measures Postgres and Redis; set REELQ_DATABASE_URL and REELQ_REDIS_URL"
            )
        parts: dict[Part, Callable[[], list[Figure]]] = {
            "depth": lambda: depth.measure(settings, jobs, rounds),
            "batches": lambda: depth.measure_batches(settings, jobs, rounds),
            "rates": lambda: rates.measure(settings, rounds, seconds),
            "handover": lambda: handover.measure(settings, jobs=6 * rounds),
            "bulk": lambda: bulk.measure(settings, jobs),
            "commands": lambda: commands.measure(settings, jobs // 10),
            "admin": lambda: admin.measure(settings, jobs, rounds),
            "streams": lambda: streams.measure(settings),
        }
        figures = []
        for part in [only] if only else parts:
            note(f"Measuring {part}")
            figures += parts[part]()
    if as_json:
        return print_json([asdict(figure) | {"met": figure.met} for figure in figures])
    rows = [
        (
            figure.name,
            f"{figure.value:.2f} {figure.unit}",
            figure.target,
            "met" if figure.met else "MISSED",
            figure.detail,
        )
        for figure in figures
    ]
    print_table([("MEASURE", "RESULT", "TARGET", "", "FROM"), *rows])
