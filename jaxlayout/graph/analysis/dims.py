"""Following dimensions through a graph, by the rule table."""

from collections.abc import Callable, Hashable, Sequence

from jaxlayout.graph.jaxpr import Graph, Link, Op, Value
from jaxlayout.graph.rules import Factors, Rule, is_elementwise, rule
from jaxlayout.graph.walk import propagate

Tags = tuple[frozenset[Hashable], ...]
"""For each dimension of a value, the tags of the dimensions that it corresponds to."""

NONE: frozenset[Hashable] = frozenset()


def follow_dims(
    graph: Graph,
    seeds: dict[Value, Tags],
    *,
    backward: bool = False,
    enter: Callable[[Op], bool] = lambda op: True,
    amend: Callable[[Op, Tags, dict[Value, Tags]], Tags] = lambda op, result, tags: result,
    keep: Callable[[Value, Tags], Tags] = lambda value, tags: tags,
) -> dict[Value, Tags]:
    """The tags of every value that has any, when they start at ``seeds`` and move from operands to results.

    ``backward`` moves them from results to operands instead. ``enter`` is as for ``propagate``. ``amend`` may correct
    the tags that an op's rule gives, seeing all so far, and ``keep`` has the last word on those that reach a value.
    """
    tags = dict(seeds)

    def add(value: Value, offered: Tags) -> bool:
        old, new = tags.get(value), keep(value, offered)
        merged = new if old is None else tuple(a | b for a, b in zip(old, new, strict=True))
        changed = any(merged) and merged != old
        if changed:
            tags[value] = merged
        return changed

    def on_op(op: Op) -> None:
        sources, targets = (op.outputs, op.inputs) if backward else (op.inputs, op.outputs)
        tagged = [value for value in sources if value in tags]
        if not tagged:
            return
        if not backward and is_elementwise(op) and all(value.shape == targets[0].shape for value in tagged):
            for target in targets:  # most ops; building their rule would only say the same, slowly
                for value in tagged:
                    add(target, tags[value])
            return
        found = rule(op)
        source_factors, target_factors = (found.outputs, found.inputs) if backward else (found.inputs, found.outputs)
        carried = _by_factor(sources, source_factors, tags)
        for target, factors in zip(targets, target_factors, strict=True):
            add(target, amend(op, tuple(NONE if f is None else carried.get(f, NONE) for f in factors), tags))

    def on_link(link: Link) -> bool:
        if backward:
            return link.target in tags and add(link.source, link.backward(tags[link.target], NONE))
        return link.source in tags and add(link.target, link.forward(tags[link.source], NONE))

    propagate(graph, on_op, on_link, backward=backward, enter=enter)
    return tags


def factor_tags(op: Op, found: Rule, tags: dict[Value, Tags]) -> dict[int, frozenset[Hashable]]:
    """The tags that an op's operands bring to each factor of its rule."""
    return _by_factor(op.inputs, found.inputs, tags)


def _by_factor(
    values: Sequence[Value], factors: Sequence[Factors], tags: dict[Value, Tags]
) -> dict[int, frozenset[Hashable]]:
    carried: dict[int, frozenset[Hashable]] = {}
    for value, own in zip(values, factors, strict=True):
        for factor, names in zip(own, tags.get(value, ()), strict=False):
            if factor is not None and names:
                carried[factor] = carried.get(factor, NONE) | names
    return carried
