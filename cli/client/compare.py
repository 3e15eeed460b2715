"""`reelq batch compare` sets the same rows of two batches side by side."""

from functools import partial
from typing import Annotated

import typer

from ...client import Client
from ...client.comparison import Comparison, Means, PixelError
from ..output import ApiKey, AsJson, Url, print_json, print_table, reporting
from .progress import ProgressDisplay


def compare(
    a: Annotated[str, typer.Argument(help="The batch to compare with, such as the exact one.")],
    b: Annotated[str, typer.Argument(help="Another batch of the same rows.")],
    pixels: Annotated[
        bool, typer.Option(help="Download the clips, and measure how far apart they are.")
    ] = True,
    limit: Annotated[int | None, typer.Option(min=1, help="The most pairs to compare.")] = None,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Compare the time, cost, scores and pixels of the rows that have a clip in two batches."""
    with reporting(as_json), Client(url, api_key) as client, ProgressDisplay() as progress:
        report = partial(progress.report, "Comparing")
        found = client.batches.side_by_side(a, b, pixels=pixels, limit=limit, on_progress=report)
    if as_json:
        return print_json(found)
    differences = ", ".join(f"{name} ({pairs:,})" for name, pairs in found.differences.items())
    print(f"{found.pairs:,} pair(s) of clips compared.", end=" ")
    print(f"They differ in: {differences}." if differences else "No request is known to differ.")
    _print_means(found)
    if found.pixels:
        _print_pixels(found, found.pixels)


def _print_means(found: Comparison) -> None:
    measures = {
        "seconds": found.seconds,
        "GPU seconds": found.gpu_seconds,
        "flagged": found.flagged,
    }
    measures |= {f"score {name}": means for name, means in found.scores.items()}
    lines = [
        (
            name,
            f"{means.a:.4g}",
            f"{means.b:.4g}",
            _change(means),
            means.lower,
            means.higher,
            means.pairs,
        )
        for name, means in measures.items()
        if means.pairs
    ]
    if lines:
        print()
        print_table([("MEAN", found.a, found.b, "CHANGE", "LOWER", "HIGHER", "PAIRS"), *lines])


def _change(means: Means) -> str | None:
    return f"{(means.b - means.a) / abs(means.a):+.1%}" if means.a else None


def _print_pixels(found: Comparison, pixels: PixelError) -> None:
    print()
    if pixels.pairs:
        psnr = "" if pixels.psnr is None else f"PSNR {pixels.psnr:.1f} dB; "
        print(f"Pixels: {psnr}{pixels.identical:,} of {pixels.pairs:,} pair(s) are identical.")
    if others := found.pairs - pixels.pairs:
        print(
            f"{others:,} pair(s) have no pixel error, since they differ in seed, size or length, "
            "or a clip was deleted."
        )
    if pixels.worst:
        lines = [
            (pair.id, pair.output_index, f"{pair.psnr:.1f}", *pair.job_ids) for pair in pixels.worst
        ]
        print_table([("WORST ID", "OUTPUT", "PSNR", found.a, found.b), *lines])
