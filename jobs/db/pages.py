"""Keeps the pages of lists within a size, without first loading the rows that do not fit."""

from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from .tables import jobs, texts

PAGE_BYTES = 8 << 20


class _Bytes(FunctionElement[int]):
    type = sa.Integer()
    inherit_cache = True


@compiles(_Bytes, "postgresql")
def _postgres_bytes(element: _Bytes, compiler: SQLCompiler, **options: Any) -> str:
    return f"octet_length(CAST({compiler.process(element.clauses, **options)} AS text))"


@compiles(_Bytes)
def _sqlite_bytes(element: _Bytes, compiler: SQLCompiler, **options: Any) -> str:
    return f"length(CAST({compiler.process(element.clauses, **options)} AS blob))"


def bytes_of(*values: sa.ColumnElement[Any]) -> sa.ColumnElement[int]:
    """Return how many bytes these texts take together. A null takes none."""
    zero = sa.literal_column("0", sa.Integer)
    return sum((sa.func.coalesce(_Bytes(value), zero) for value in values), zero)


def _text_bytes(digest: sa.ColumnElement[str]) -> sa.ColumnElement[int]:
    size = sa.select(_Bytes(texts.c.body)).where(texts.c.digest == digest)
    return sa.func.coalesce(size.correlate(jobs).scalar_subquery(), 0)


# The request counts twice, since an answer repeats the metadata that it holds.
JOB_BYTES = (
    bytes_of(jobs.c.request, jobs.c.request, jobs.c.recipe, jobs.c.warnings, jobs.c.error_message)
    + bytes_of(jobs.c.upsampled_prompt)
    + _text_bytes(jobs.c.request_negative)
    + _text_bytes(jobs.c.recipe_negative)
)
"""The size of those parts of a job's answer that a caller can make large."""


def fitting(sizes: Iterable[int], limit: int) -> int:
    """Return how many entries of these sizes fit a page: at least one, and at most `limit`."""
    total = 0
    for index, size in enumerate(list(sizes)):  # `list` reads a query's result to its end.
        total += size
        if total > PAGE_BYTES:
            return max(index, 1)
    return limit
