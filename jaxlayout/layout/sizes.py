"""Reading an amount of memory."""

import math
import numbers
import re
from typing import Any

from jaxlayout.errors import LayoutError

_UNITS = {"": 1} | {p + i: (1024 if i else 1000) ** n for n, p in enumerate("kmgt", 1) for i in ("", "i")}


def memory_limit(memory: Any) -> int | None:
    """The bytes in a ``memory`` argument, which is a number, text with a unit, or None.

    >>> memory_limit("1.5 KiB"), memory_limit("2GB"), memory_limit(1e3)
    (1536, 2000000000, 1000)
    """
    if memory is None:
        return None
    amount = memory
    if isinstance(memory, str) and (
        found := re.fullmatch(r"(\d+(?:\.\d*)?|\.\d+)\s*(|[kmgt]i?)b?", memory.strip().lower())
    ):
        amount = float(found[1]) * _UNITS[found[2]]
    if isinstance(amount, bool) or not isinstance(amount, numbers.Real) or not 1 <= float(amount) < math.inf:
        raise LayoutError(
            f'memory must be a positive number of bytes per device, or text such as "16GiB", not {memory!r}.'
        )
    return int(float(amount))
