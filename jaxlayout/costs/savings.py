"""What ``layered`` and ``remat`` would save in a compiled step. Its parts are told apart by their name scopes."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from jaxlayout import compat
from jaxlayout.costs.hlo.collectives import Collective
from jaxlayout.costs.hlo.module import Instruction, Module, Site
from jaxlayout.costs.measure import Program
from jaxlayout.graph.jaxpr import LOOP
from jaxlayout.graph.nodes import GATHER, REDUCE
from jaxlayout.graph.rules import PRODUCTS


class Repeat(NamedTuple):
    """A weight's gather or a gradient's reduction, in ``value_and_grad``'s loop over micro-batches."""

    collective: Collective
    is_gather: bool
    trips: int

    @property
    def avoidable_bytes(self) -> float:
        return self.collective.bytes_received * (1 - 1 / self.trips)


def repeats(program: Program) -> Iterator[Repeat]:
    """The collectives that ``layered=True`` would run once, instead of on every trip."""
    for run, collective in zip(program.exchanges, program.collectives, strict=True):
        loop = _microbatch_loop(run.site)
        trips = program.module.trips(loop) if loop else None
        # A TPU's reduce-scatter is a fusion, which has the name in place of the collective inside it.
        names = " ".join(x.scope for x in (run.site.instruction, *run.site.callers))
        found = re.search(rf"({GATHER}|{REDUCE})\S*/shard_map", names)
        if found and trips and trips > 1:
            yield Repeat(collective, found[1] == GATHER, trips)


def _microbatch_loop(site: Site) -> Site | None:
    while site.callers:
        site = site.caller
        if site.instruction.opcode == "while" and site.instruction.scope.endswith(f"{LOOP}/while"):
            return site
    return None


def residual_bytes(module: Module) -> int:
    """What the layers' forward pass has made, and a device still holds, as the backward pass begins."""

    def look(site: Site) -> str | None:
        scope = site.instruction.scope
        is_product = scope.rpartition("/")[2] in PRODUCTS
        return compat.differentiation_pass(scope) if is_product else None

    # For each computation, by the way to it: the passes to which the products in each instruction belong.
    passes: dict[tuple[Instruction, ...], dict[Instruction, set[str]]] = defaultdict(lambda: defaultdict(set))
    for run in module.runs(look, lambda _: 1):
        path = *run.site.callers, run.site.instruction
        for depth, instruction in enumerate(path):
            passes[path[:depth]][instruction].add(run.found)
    return max((_held_at_turn(module, callers, own) for callers, own in passes.items()), default=0)


def _held_at_turn(module: Module, callers: tuple[Instruction, ...], passes: dict[Instruction, set[str]]) -> int:
    """The same for one computation, whose instructions are in the order in which they run."""
    order = list(next(iter(passes)).computation.instructions.values())
    turn = next((at for at, x in enumerate(order) if "backward" in passes.get(x, ())), 0)
    forward = [at for at, x in enumerate(order[:turn]) if x in passes]
    if not forward:
        return 0
    # The output layer, which is the last product unless that is in a loop, is never recomputed.
    stop = forward[-1] + (order[forward[-1]].opcode == "while")
    layers = {x for x in order[forward[0] : stop] if x in passes or _is_forward(module, x)}
    held: dict[tuple[Instruction, str], int] = {}
    for operand in {operand for reader in order[stop:] for operand in reader.operands}:
        site = module.origin(Site(operand, callers))
        value = site.instruction
        is_element = value.opcode == "get-tuple-element"
        maker = module.origin(site.operand(0)).instruction if is_element else value
        if maker in layers and not value.result.startswith("("):
            placed = zip(value.arrays, value.spaces, strict=True)
            held[maker, value.attribute("index")] = sum(array.nbytes for array, space in placed if space == "main")
    return sum(held.values())


def _is_forward(module: Module, instruction: Instruction) -> bool:
    return any(compat.differentiation_pass(x.scope) == "forward" for x in module.inside(instruction))
