"""Over which ops a dimension stays apart, and where its elements meet.

Rows for micro-batches, tokens for logits and queries for attention scores are all this one question. For rows::

    h = tanh(x @ w)             apart: a piece of x gives that piece of h
    total = (h * mask).sum()    a piece gives one term of it
    count = mask.sum()          the same
    loss = total / count        linear in total, which may stay as terms; but here the rows meet, in count

The answer is exact, because values depend on it. It gives each value the ``Form`` in which a piece makes it, and each
operand the form in which it is wanted. Where the two differ, the pieces must first come together. Any choice of forms
is right, so the choices here affect only how often that happens.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from jaxlayout.graph.analysis.splits import SUM, Form, Place, Split, split_at
from jaxlayout.graph.analysis.sums import PendingSums
from jaxlayout.graph.factors import Groups
from jaxlayout.graph.jaxpr import LOOP, Graph, Link, Op, Value
from jaxlayout.graph.primitives import entries_by_operand
from jaxlayout.graph.rules import rule
from jaxlayout.graph.walk import SEPARATE, walk


class Meeting(NamedTuple):
    """``reader`` needs all of ``value``, of which each piece makes only ``form``."""

    reader: Op
    value: Value
    form: Place | str


class _Port(NamedTuple):
    """Values on the edge of an op's bodies that must share a form, and the links that feed them."""

    members: list[Value]
    sources: list[Link]


class Independence:
    """A dimension of ``length`` elements, followed from ``seeds`` through the ops that ``allows`` accepts.

    ``padded`` is as for ``split_at``.
    """

    def __init__(
        self,
        graph: Graph,
        seeds: Mapping[Value, Place],
        length: int,
        padded: bool = False,
        allows: Callable[[Op], bool] = lambda op: True,
    ) -> None:
        self.graph, self.length, self._allows = graph, length, allows
        self.places = dict(seeds)
        """Where the dimension lies in each value that has it, also in one that is made whole."""
        self.splits: dict[Op, Split] = {}
        self.opened: set[Op] = set()
        """The loops, branches and calls in which elements meet. Each runs once, with pieces only inside its bodies."""
        self._split_at = functools.cache(functools.partial(split_at, length=length, padded=padded))
        self._ports: dict[Op, list[_Port]] = {}
        self._readers: dict[Value, list[tuple[Op, int]]] = defaultdict(list)
        self._links: dict[Value, list[Link]] = defaultdict(list)
        self._lost: set[Value] = set()
        self._index(graph)
        known = -1
        while known != (known := len(self.places) + len(self.splits)):
            self._forward(graph)
            self._backward(graph)
        while True:
            self._decide_forms()
            if not (opened := {op for op in self._ports if op not in self.opened and self._has_meeting(op)}):
                break
            self.opened |= opened

    def form(self, value: Value) -> Form:
        return self._forms.get(value)

    def wants(self, op: Op) -> tuple[Form, ...]:
        """The form in which the op takes each operand."""
        return self._wants.get(op) or (None,) * len(op.inputs)

    def wanted_of(self, op: Op, body: Graph) -> list[Form]:
        """The form in which the op takes each output of one of its bodies."""
        if op.name == "while" and body is op.bodies[0]:
            forms = self._forms_at_test(op)
            return list(forms) if len(forms) == 1 else [None]
        pairs = zip(body.outputs, op.outputs, strict=True)
        return [_shifted(self.form(y), len(x.shape) - len(y.shape)) for x, y in pairs]

    def is_piecewise(self, op: Op) -> bool:
        """Whether the op runs once for each piece."""
        return op in self._wants

    def meetings(self, graph: Graph | None = None) -> Iterator[Meeting]:
        """Those among the ops of ``graph``, at any depth."""
        for op, _ in walk(graph or self.graph):
            yield from self._mismatches(op, op.inputs, self.wants(op))

    def _mismatches(self, op: Op, values: list[Value], wanted: tuple[Form, ...] | list[Form]) -> Iterator[Meeting]:
        for value, want in zip(values, wanted, strict=True):
            if (form := self.form(value)) not in (None, want):
                yield Meeting(op, value, form)

    def _has_meeting(self, op: Op) -> bool:
        def meets(body: Graph) -> bool:
            at_end = self._mismatches(op, body.outputs, self.wanted_of(op, body))
            return any(at_end) or any(self.meetings(body)) or not self.opened.isdisjoint(body.ops)

        return any(map(meets, op.bodies)) or (op.name == "while" and len(self._forms_at_test(op)) > 1)

    def _forms_at_test(self, op: Op) -> set[Form]:
        """A ``while`` under ``vmap`` tests each entry of its carries' leading dimensions, so those must agree."""
        rank = len(op.bodies[0].outputs[0].shape)
        return {form if isinstance(form, Place) and form.dim < rank else None for form in map(self.form, op.outputs)}

    def _index(self, graph: Graph) -> None:
        for op in graph.ops:
            if not (self._allows(op) and is_transparent(op)):
                for at, value in enumerate(op.inputs):
                    self._readers[value].append((op, at))
                continue
            self._ports[op] = _ports(op)
            for link in (*op.entries, *op.carries, *op.exits):
                self._links[link.source].append(link)
            for body in op.bodies:
                self._index(body)

    # Places: forward from the operands that have one, and backward to values such as cotangents, masks and draws.

    def _forward(self, graph: Graph) -> None:
        for op in graph.ops:
            if op in self._ports:
                self._offer(op)
                while True:
                    for body in op.bodies:
                        self._forward(body)
                    if not (self._offer(op) and op.carries):
                        break
            elif op.name in SEPARATE and self._allows(op):
                if any(places := tuple(map(self.places.get, op.inputs))):
                    self._adopt(op, Split(places, places))
            elif op not in self.splits and self._allows(op):
                self._follow(op)

    def _offer(self, op: Op) -> bool:
        offers = (
            (port, next(filter(None, (_shifted(self.places.get(x.source), x.shift) for x in port.sources)), None))
            for port in self._ports[op]
        )
        return any([self._place(port, place) for port, place in offers])  # noqa: C419 (every port, not the first)

    def _place(self, port: _Port, place: Form) -> bool:
        if not isinstance(place, Place) or port.members[0] in self.places:
            return False
        if any(link.shift > place.dim for link in port.sources):  # a scan over the dimension stacks it whole
            return False
        self.places.update(dict.fromkeys(port.members, place))
        return True

    def _follow(self, op: Op) -> None:
        """Of operands that disagree, follow one whose dimension survives, and then the largest."""
        placed = [at for at, value in enumerate(op.inputs) if value in self.places]
        found = [(split, at) for at in placed if (split := self._split_at(op, at, self.places[op.inputs[at]]))]
        if found:
            best = max(found, key=lambda x: (isinstance(x[0].outputs[0], Place), op.inputs[x[1]].nbytes))
            self._adopt(op, best[0])
        elif placed or not self._lost.isdisjoint(op.inputs):
            # After a sort or a shuffle, the work on each element may go on. Any dimension of the right size will do.
            for value in op.outputs:
                sizes = [(size, dim) for dim, size in enumerate(value.shape) if size and size % self.length == 0]
                exact = [pair for pair in sizes if pair[0] == self.length]
                if sizes and (sizes[0][1] == 0 or exact):
                    size, dim = sizes[0] if sizes[0][1] == 0 else exact[0]
                    self.places.setdefault(value, Place(dim, minor=size // self.length))
                elif value.shape:
                    self._lost.add(value)

    def _adopt(self, op: Op, split: Split) -> None:
        self.splits[op] = split
        for value, form in zip(op.outputs, split.outputs, strict=True):
            if isinstance(form, Place):
                self.places[value] = form

    def _backward(self, graph: Graph) -> None:
        for op in reversed(graph.ops):
            if op in self._ports:
                for body in (None, *op.bodies):
                    if body is not None:
                        self._backward(body)
                    for port in self._ports[op]:
                        self._place(port, self._demand(port.members))
            elif op not in self.splits and self._allows(op):
                for at, value in enumerate(op.outputs, len(op.inputs)):
                    if (place := self._demand([value])) and (split := self._split_at(op, at, place)):
                        self._adopt(op, split)
                        break

    def _demand(self, values: list[Value]) -> Place | None:
        """The place in which readers want these values, if no other reader would then need them joined."""
        readers = [reader for value in values for reader in self._readers.get(value, ())]
        links = [link for value in values for link in self._links.get(value, ()) if link.target in self.places]
        wanted = {self.splits[op].inputs[at] for op, at in readers if op in self.splits}
        wanted |= {_shifted(self.places[link.target], -link.shift) for link in links}
        if len(wanted) != 1 or not isinstance(place := wanted.pop(), Place):
            return None
        undecided = ((op, at) for op, at in readers if op not in self.splits)
        return place if all(self._allows(op) and self._split_at(op, at, place) for op, at in undecided) else None

    # Forms

    def _decide_forms(self) -> None:
        entered = {op: ports for op, ports in self._ports.items() if op not in self.opened}
        complete = [*self.places, *(x.source for op in self.opened for x in (*op.entries, *op.carries, *op.exits))]
        complete += [op.inputs[0] for op in self._ports if op.name == "cond"]
        complete += [op.bodies[0].outputs[0] for op in self._ports if op.name == "while"]
        exits = {link for op in entered for link in op.exits}
        sums = PendingSums(self.graph, complete, self._added, self._linear, self._ports.__contains__, exits)

        self._forms: dict[Value, Form] = {}
        self._wants: dict[Op, tuple[Form, ...]] = {}
        for op, taken in sums.operands.items():
            self._wants[op] = tuple(SUM if at in taken else None for at in range(len(op.inputs)))
            self._forms.update(dict.fromkeys(op.outputs, SUM))
        for op, split in self.splits.items():
            self._wants[op] = split.inputs
            self._forms.update(zip(op.outputs, split.outputs, strict=True))
        for op, ports in entered.items():
            for members, sources in ports:
                inside = members if members[0] not in op.outputs else [link.source for link in sources]
                form = self.places.get(members[0]) or (None if sums.values.isdisjoint(inside) else SUM)
                self._forms.update(dict.fromkeys(members, form))
            if any(self.form(port.members[0]) for port in ports):
                links = (each[0] if each else None for each in entries_by_operand(op))
                self._wants[op] = tuple(x and _shifted(self.form(x.target), -x.shift) for x in links)

    def _added(self, op: Op) -> tuple[int, ...] | None:
        if op not in self.splits or SUM not in self.splits[op].outputs:
            return None
        return tuple(at for at, form in enumerate(self.splits[op].inputs) if form == SUM)

    def _linear(self, op: Op) -> Groups:
        if op in self.splits:
            return (self._added(op) or (),)
        return () if op.bodies or op.has_effects or not self._allows(op) else rule(op).linear


def is_transparent(op: Op) -> bool:
    """Whether an op does just what its bodies do. Once a gradient has been traced, so does a custom derivative."""
    is_readable = op.can_rebuild or (op.is_custom and bool(op.bodies))
    return is_readable and op.name not in ("shard_map", LOOP) and not op.has_effects


def _ports(op: Op) -> list[_Port]:
    """One for each operand that enters the bodies, and one for each result that is not carried."""
    fed_back, results = {link.target for link in op.carries}, iter(op.outputs)
    groups = [[link.target for link in links] for links in entries_by_operand(op) if links]
    groups = [group if fed_back.isdisjoint(group) else [*group, next(results)] for group in groups]
    feeding = defaultdict(list)
    for link in (*op.entries, *op.carries, *op.exits):
        feeding[link.target].append(link)
    if op.name == "while" and (test := op.bodies[0].outputs[0]).shape:
        for value in op.outputs:
            feeding[value].append(Link(test, value))
    return [_Port(group, [x for y in group for x in feeding[y]]) for group in (*groups, *([y] for y in results))]


def _shifted(form: Form, shift: int) -> Form:
    """The same across a link. A scan over the dimension itself needs it whole."""
    if not isinstance(form, Place):
        return form
    return form._replace(dim=form.dim + shift) if form.dim + shift >= 0 else None
