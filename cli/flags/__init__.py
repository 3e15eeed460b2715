"""Flags that several commands share."""

import functools
import inspect
from collections.abc import Callable, Sequence


def with_parameters(
    wrapper: Callable[..., None],
    command: Callable[..., None],
    parameters: Sequence[inspect.Parameter],
) -> Callable[..., None]:
    """Give `wrapper` the name and help text of `command`, and these keyword parameters."""
    functools.update_wrapper(wrapper, command)
    keywords = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters]
    wrapper.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper
