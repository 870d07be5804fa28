"""Training text, and batches of its tokens."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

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


class Examples(NamedTuple):
    """Rows of unequal length, each a run of ``tokens``."""

    tokens: np.ndarray
    runs: np.ndarray
    """The start and the length of each."""
    sequence: int

    def batch(self, numbers: np.ndarray) -> dict[str, np.ndarray]:
        """These rows, padded to ``sequence + 1`` tokens. The mask says which of the predicted ones are real."""
        (starts, lengths), places = self.runs[numbers].T[..., None], np.arange(self.sequence + 1)
        is_real = places < lengths
        return {"tokens": self.tokens[np.where(is_real, starts + places, 0)], "mask": is_real[:, 1:]}

    def at_random(self, rows: int, seed: int = 0) -> Iterator[dict[str, np.ndarray]]:
        """Batches without end."""
        rng = np.random.default_rng(seed)
        return (self.batch(rng.integers(len(self.runs), size=rows)) for _ in itertools.count())

    def in_order(self, rows: int) -> list[dict[str, np.ndarray]]:
        """Every row once. The last batch may be short."""
        numbers = np.arange(len(self.runs))
        return [self.batch(numbers[start : start + rows]) for start in numbers[::rows]]


def paragraphs(
    text: str, encode: Callable[[str], Sequence[int]], sequence: int, most_held_out: int
) -> tuple[Examples, Examples]:
    """A row for each distinct paragraph, or several for a long one: to train on, and a tenth or less to hold out."""
    distinct = dict.fromkeys(" ".join(paragraph.split()) for paragraph in text.split("\n\n"))
    tokens, runs = list[int](), []
    for encoded in map(encode, distinct):
        starts = range(0, len(encoded) - 1, sequence + 1)
        runs += [(len(tokens) + start, min(sequence + 1, len(encoded) - start)) for start in starts]
        tokens += encoded
    if len(runs) < 2:
        raise LayoutError(f"The text has {len(tokens)} tokens, too few to hold some out. Pass a longer text.")
    array, shuffled = np.array(tokens, np.int32), np.random.default_rng(0).permutation(runs)
    held_out = min(max(len(runs) // 10, 1), most_held_out)
    return Examples(array, shuffled[held_out:], sequence), Examples(array, shuffled[:held_out], sequence)
