"""`reelq models` and `reelq usage` show what a server offers, and how much of it was used."""

from typing import Annotated

import typer

from ...client import Client
from ...client.admin import AdminClient
from ...spec.models import Model
from ..flags.request import as_flags
from ..output import ApiKey, AsJson, Url, note, print_json, print_table, reporting


def models(url: Url = None, api_key: ApiKey = None, as_json: AsJson = False) -> None:
    """Show each pool's model, with its modes, adapters, defaults and limits."""
    with reporting(as_json), Client(url, api_key) as client:
        found = client.models()
    if as_json:
        return print_json(found)
    if not found:
        note("No pool has had a worker yet.")
    for number, model in enumerate(found):
        if number:
            print()
        print_table((label, value) for label, value in _model_rows(model) if value != "")


def _model_rows(model: Model) -> list[tuple[str, object]]:
    defaults = {name: value for name, value in model.defaults.items() if value is not None}
    rows: list[tuple[str, object]] = [
        ("pool", model.pool),
        ("model", model.model),
        ("ready replicas", model.replicas),
        ("modes", ", ".join(model.modes)),
        ("adapters", ", ".join(model.adapters)),
        ("domains", ", ".join(model.domains)),
        ("defaults", as_flags(defaults)),
    ]
    return rows + [(name.replace("_", " "), f"{limit:,}") for name, limit in model.limits]


def usage(
    tenant: Annotated[
        str | None, typer.Option(help="With an admin key, show this tenant instead of your own.")
    ] = None,
    url: Url = None,
    api_key: ApiKey = None,
    as_json: AsJson = False,
) -> None:
    """Show the GPU hours that your tenant has used this month, and its limits."""
    with reporting(as_json), AdminClient(url, api_key) as client:
        found = client.usage(tenant)
    if as_json:
        return print_json(found)
    budget = "no budget" if found.max_gpu_hours is None else f"a budget of {found.max_gpu_hours:g}"
    print_table(
        [
            ("tenant", found.tenant),
            ("month", f"{found.since:%Y-%m}, in UTC"),
            ("GPU hours", f"{found.gpu_hours:g}, with {budget}"),
            ("max queued", found.max_queued),
            ("max priority", found.max_priority),
        ]
    )
