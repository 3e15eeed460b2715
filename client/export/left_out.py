"""The list of the rows that an export leaves out, for people to open in a spreadsheet."""

import codecs
import csv
import re
from collections import Counter
from typing import BinaryIO

from ...spec.job import Failure
from .samples import Sample

# A spreadsheet may see a formula at the start of a cell, or after any separator that it may use.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")


class LeftOut:
    def __init__(self, file: BinaryIO) -> None:
        # Without the byte order mark, Excel takes UTF-8 for its own code page.
        self._csv = csv.writer(codecs.getwriter("utf-8-sig")(file))
        self._csv.writerow(["id", "output_index", "reason", "message", "job_id"])
        self.counts: Counter[str] = Counter()

    def add(self, row_id: str, output_index: int, job_id: str, reason: Failure) -> None:
        self.counts[reason.code] += 1
        cells = row_id, str(output_index), reason.code, reason.message, job_id
        self._csv.writerow(_FORMULA.sub(r"\1'", cell) for cell in cells)

    def add_sample(self, sample: Sample, reason: Failure) -> None:
        record = sample.record
        self.add(record["id"], record["output_index"], record["job_id"], reason)
