from pathlib import Path

import pytest

from reelq.jobs.settings import Settings
from reelq.spec.job import Job
from reelq.spec.request import JobRequest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(("page", "model"), [("requests.md", JobRequest), ("api.md", Job)])
def test_every_field_has_a_row(page, model):
    rows = [
        line
        for line in (DOCS / "reference" / page).read_text().splitlines()
        if line.startswith("| `")
    ]
    first_cells = "".join(row.split("|")[1] for row in rows)
    assert [name for name in model.model_fields if f"`{name}`" not in first_cells] == []


def test_every_setting_has_a_row():
    page = (DOCS / "reference" / "settings.md").read_text()
    assert [name for name in Settings.model_fields if f"`REELQ_{name.upper()}`" not in page] == []
