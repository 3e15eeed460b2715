"""The commands that prepare a node: doctor and download."""

import shlex
from functools import partial
from typing import Annotated

import typer

from ...spec.errors import CannotServe
from ...spec.job import DEFAULT_POOL
from ...spec.options import EngineOptions
from ..flags.engine import with_engine_flags
from ..output import AsJson, note, print_json, reporting, say
from .service import DataDir, Pools


@partial(with_engine_flags, default_model="", worker=True)
def doctor(
    engine: EngineOptions,
    data_dir: DataDir = None,
    pools: Pools = None,
    url: Annotated[
        str | None, typer.Option(help="Your running API, to play a folder store's link through it.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a report with no secrets, for a bug report.")
    ] = False,
) -> None:
    """Check that this machine, its REELQ_* settings and, if given, a model will work.

    Give it the model and flags that you give to `reelq worker`. It exits with 1 on a fault.
    """
    from ...doctor.examine import examine, report

    findings = []
    for finding in examine(engine, pools or [DEFAULT_POOL], data_dir, url):
        findings.append(finding)
        say([f"{finding.status:8}{finding.check:15}{finding.detail}"], as_json)
        if finding.remedy:
            say([f"{'':23}Remedy: {finding.remedy}"], as_json)
    if as_json:
        print_json(report(findings))
    if faults := [finding.check for finding in findings if finding.status == "fault"]:
        raise CannotServe(f"These checks failed: {', '.join(faults)}")


def download(
    model: Annotated[str, typer.Argument(help="A Hugging Face model id, or a model's folder.")],
    revision: Annotated[
        str | None, typer.Option(help="The branch, tag or commit to fetch. Default: main.")
    ] = None,
    guardrails: Annotated[
        bool | None,
        typer.Option(help="Whether to fetch the guardrails. Default: for NVIDIA's models."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Fetch a model and its guardrails into HF_HOME, for nodes with no network. Needs no GPU."""
    from huggingface_hub.constants import HF_HOME

    from ...engine.checkpoint.loading import require_weights
    from ...engine.checkpoint.source import describe, fetch
    from ...worker.guardrails.policy import require_guardrails_load, with_policy

    unguarded = ["--no-guardrails"] if guardrails is False else []
    with reporting(as_json):
        card = describe(model, revision)
        if guardrails is None:
            guardrails = with_policy(card, EngineOptions()).guardrails
        if guardrails:
            note("Fetching and trying the guardrails")
            require_guardrails_load()
        if folder := fetch(card):
            require_weights(card, folder)
    if as_json:
        found = {"revision": card.revision, "folder": folder, "guardrails": guardrails}
        return print_json({"model": card.name, **found})
    pinned = ["--revision", card.revision] if card.revision else []
    command = shlex.join(["reelq", "serve", card.name, *pinned, *unguarded])
    print(f"{card.name} is ready{', with its guardrails' if guardrails else ''}.")
    print(f"On a node that shares or has a copy of {HF_HOME}, run:\n")
    print(f"HF_HOME={shlex.quote(HF_HOME)} HF_HUB_OFFLINE=1 {command}")
