"""The form in which each request field is written in a flag or a cell, going by its annotation."""

from enum import Enum, auto
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

from ...spec.request import JobRequest


class Form(Enum):
    TEXT = auto()
    KEYWORD = auto()
    """One of a few words, whose case does not matter in a table."""
    INTEGER = auto()
    DECIMAL = auto()
    SWITCH = auto()
    INTERVAL = auto()
    """Two decimals."""
    INTEGERS = auto()
    DECIMALS = auto()
    JSON = auto()
    """An object, or a list of anything but numbers."""


_PLAIN_FORMS = {str: Form.TEXT, int: Form.INTEGER, float: Form.DECIMAL, bool: Form.SWITCH}


def form_of(annotation: Any) -> Form:
    """Return the form of a type, or of a union's first member. Raise TypeError if it has none."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, Union, UnionType):
        return form_of(arguments[0])
    if origin is Literal:
        return Form.KEYWORD
    if origin in (tuple, list):
        item = form_of(arguments[0])
        is_any_length = origin is list or arguments[-1] is ...
        if item is Form.INTEGER and is_any_length:
            return Form.INTEGERS
        if item is Form.DECIMAL and is_any_length:
            return Form.DECIMALS
        if item is Form.DECIMAL and len(arguments) == 2:
            return Form.INTERVAL
        return Form.JSON
    if origin is dict or (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        return Form.JSON
    if annotation not in _PLAIN_FORMS:
        raise TypeError(f"Flags and tables have no form for {annotation}")
    return _PLAIN_FORMS[annotation]


FORMS = {name: form_of(field.annotation) for name, field in JobRequest.model_fields.items()}
"""The form of each request field."""
