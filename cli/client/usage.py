"""`reelq usage` shows a tenant's GPU hours and limits."""

from typing import Annotated

import typer

from ...client.admin import AdminClient
from ..output import ApiKey, AsJson, Url, print_json, print_table, reporting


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
