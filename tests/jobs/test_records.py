"""The records and the filter name the same things as the tables and calls that they stand for."""

import dataclasses
import inspect
from types import NoneType, UnionType
from typing import Literal, Union, get_args, get_origin

import pytest
import sqlalchemy as sa

from reelq.cli.client.jobs import list_jobs
from reelq.client import Client
from reelq.jobs.db import tables
from reelq.jobs.db.tables import BatchRecord, JobRecord, RowRecord
from reelq.jobs.db.texts import Packed
from reelq.jobs.queue.new_jobs import JobForecast, NewJob
from reelq.jobs.storage.states import SavedState
from reelq.spec.filters import JobFilter
from reelq.spec.upload import INPUT_NAMES

CONTROL_INPUTS = set(INPUT_NAMES) - {"input"}


def kind_of_field(annotation):
    """Return a field's plain type, or "json", and whether it may be None."""
    is_union = get_origin(annotation) in (Union, UnionType)
    options = get_args(annotation) if is_union else (annotation,)
    (kind,) = set(options) - {NoneType}
    if get_origin(kind) is Literal:
        kind = str
    elif get_origin(kind) in (dict, list):
        kind = "json"
    return kind, NoneType in options


def kind_of_column(column):
    kind = getattr(column.type, "impl", column.type)
    return "json" if isinstance(kind, sa.JSON) else kind.python_type, column.nullable


@pytest.mark.parametrize(
    ("record", "table"),
    [
        (JobRecord, tables.jobs),
        (BatchRecord, tables.batches),
        (RowRecord, tables.batch_rows),
        (SavedState, tables.states),
    ],
)
def test_a_record_has_its_tables_columns_with_their_types(record, table):
    fields = {field.name: kind_of_field(field.type) for field in dataclasses.fields(record)}
    columns = [column for column in table.c if column.name not in CONTROL_INPUTS]
    assert fields == {column.name: kind_of_column(column) for column in columns}


def test_a_row_record_has_the_order_of_its_table():
    assert [field.name for field in dataclasses.fields(RowRecord)] == tables.batch_rows.c.keys()


def test_a_new_job_stores_all_of_its_fields_in_columns_that_exist():
    needs = JobForecast(release=2, inputs={}, steps=None)
    job = NewJob(pool="p", priority="bulk", tenant="t", request=Packed("{}", None), forecast=needs)
    fields = {field.name for field in (*dataclasses.fields(job), *dataclasses.fields(needs))}
    assert fields - {"forecast", "inputs"} <= job.columns().keys() <= set(tables.jobs.c.keys())


@pytest.mark.parametrize("function", [Client.jobs, list_jobs])
def test_the_client_and_the_command_take_every_filter(function):
    assert JobFilter.model_fields.keys() <= inspect.signature(function).parameters.keys()
