"""Finding the parameters that an optimizer treats alike, so that its update is traced on only a few of them.

Two parameters are *twins* if their paths differ only in numbers, as those of two layers do, and they have the same
shape, type and split, and ``init`` gives them the same state under the same names. A mask or a partition that tells
them apart shows in that state. The *sample* keeps the first and the last of each set of twins, and has None for the
rest.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxlayout.layout.specs import Dims
from jaxlayout.trees import Leaf, Path


class Counterpart(NamedTuple):
    """The state leaves of the sample that stand for one of the whole state."""

    parameter: int | None
    """The number of the parameter that the leaf is named for, unless the leaf is itself in the sample."""
    twins: Sequence[tuple[int | None, Path]]
    """For each twin in the sample, its number and the path of its own such leaf."""


def named_in(leaf: Leaf, numbers: Mapping[Path, int]) -> Iterator[tuple[int, Path, Path]]:
    """The parameters whose path is part of this leaf's, the likeliest first, each with what comes before and after."""
    for end in range(len(leaf.path), -1, -1):
        for start in range(end + 1):
            if leaf.path[start:end] in numbers:
                yield numbers[leaf.path[start:end]], leaf.path[:start], leaf.path[end:]


def sample(params: Sequence[Leaf], dims: Sequence[Dims], state: Sequence[Leaf]) -> tuple[list[int], list[Counterpart]]:
    """The numbers of the parameters to keep, and a counterpart for each state leaf."""
    numbers = {leaf.path: i for i, leaf in enumerate(params)}
    names = [next(named_in(leaf, numbers), None) for leaf in state]
    held: dict[int, list[Hashable]] = defaultdict(list)
    for leaf, name in zip(state, names, strict=True):
        if name:
            held[name[0]].append((*name[1:], leaf.value.shape, leaf.value.dtype))
    twins: dict[Hashable, list[int]] = defaultdict(list)
    for i, leaf in enumerate(params):
        twins[re.sub(r"\d+", "#", leaf.name), leaf.value.shape, leaf.value.dtype, dims[i], *held[i]].append(i)
    stand_for = {i: (group[0], group[-1]) for group in twins.values() for i in group[1:-1]}

    def counterpart(leaf: Leaf, name: tuple[int, Path, Path] | None) -> Counterpart:
        if name is None or name[0] not in stand_for:
            return Counterpart(None, [(None, leaf.path)])
        i, before, after = name
        return Counterpart(i, [(twin, before + params[twin].path + after) for twin in stand_for[i]])

    return [i for i in range(len(params)) if i not in stand_for], list(map(counterpart, state, names))
