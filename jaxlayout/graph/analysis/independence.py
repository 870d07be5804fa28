"""Where a dimension stays apart, and where its elements meet."""

from typing import NamedTuple


class Place(NamedTuple):
    dim: int
    major: int = 1
    minor: int = 1
