"""Training text, and batches of its tokens."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from jaxlayout.errors import LayoutError

MAX_BYTES = 64 * 2**20


def english() -> str:
    """The topics of Python's own ``help()``: about half a megabyte that every installation has."""
    from pydoc_data.topics import topics

    return "\n".join(topics.values())


def read(path: str | os.PathLike[str]) -> str:
    if os.path.getsize(path) > MAX_BYTES:
        raise LayoutError(f"{path} is over the demo's limit of {MAX_BYTES >> 20} MiB. Pass a part of it.")
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise LayoutError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None


def batches(tokens: Sequence[int] | np.ndarray, rows: int, sequence: int, seed: int = 0) -> Iterator[np.ndarray]:
    """Random windows without end, shaped (rows, sequence + 1)."""
    if len(tokens) <= sequence:
        raise LayoutError(f"The text has {len(tokens)} tokens, but a row takes {sequence + 1}. Pass a longer text.")
    windows = np.lib.stride_tricks.sliding_window_view(np.asarray(tokens, np.int32), sequence + 1)
    rng = np.random.default_rng(seed)
    return (windows[rng.integers(len(windows), size=rows)] for _ in itertools.count())
