"""How jaxlayout refuses and warns."""

import contextlib
import contextvars
import inspect
import operator
import reprlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from jaxlayout.source import is_library

_RECORD: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("record", default=None)


class LayoutError(ValueError):
    """A layout, mesh or tree that cannot be used. The message names the value and the remedy."""


class LayoutWarning(UserWarning):
    """The call goes ahead, but its result or its cost is probably not the one that the caller expects."""


def warn(message: str) -> None:
    """Warn at the user's own line, however many library frames lie between."""
    if (record := _RECORD.get()) is not None:
        record.append(message)
        return
    frame, level = inspect.currentframe(), 1
    while frame is not None and is_library(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, LayoutWarning, stacklevel=level)


@contextlib.contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    """Collect this thread's calls of ``warn`` in place of giving them, as while trying a candidate."""
    messages: list[str] = []
    token = _RECORD.set(messages)
    try:
        yield messages
    finally:
        _RECORD.reset(token)


def integer(value: Any, what: str, minimum: int | None = None) -> int:
    """``value`` as an ``int``, or a refusal that calls it ``what``."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise LayoutError(f"{what} must be an integer, not {brief(value)}.")
    if minimum is not None and value < minimum:
        raise LayoutError(f"{what} must be at least {minimum}, not {value}.")
    return operator.index(value)


def listing(names: Sequence[str], most: int = 5) -> str:
    """Names for a message, cut short when there are many."""
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest} more" if rest > 0 else "")


def brief(value: Any) -> str:
    """A user's value for a message: its ``repr``, cut short. It may be a whole batch or model."""
    shortened = reprlib.Repr()
    shortened.maxlevel, shortened.maxstring, shortened.maxother = 2, 80, 80
    text = shortened.repr(value)
    return text if len(text) <= 200 else f"{text[:200]}..."
