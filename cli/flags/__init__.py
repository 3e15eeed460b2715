"""Flags that several commands share."""

import functools
import inspect
from collections.abc import Callable, Sequence


def with_parameters(
    wrapper: Callable[..., None],
    command: Callable[..., None],
    parameters: Sequence[inspect.Parameter],
) -> Callable[..., None]:
    """Give `wrapper` the name and help text of `command`, and these keyword parameters.

    Typer makes flags from a signature, and would see only the wrapper's `**values`.
    """
    functools.update_wrapper(wrapper, command)
    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    wrapper.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
