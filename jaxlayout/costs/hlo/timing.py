"""A model of a compiled program's time: its schedule, played through at the price list's rates.

The device runs one kernel at a time, in the printed order. A kernel takes the longer of its arithmetic and its memory
traffic. A transfer occupies a resource, which is main memory, the host's link or the links of some mesh axes, and waits
its turn there. The device carries on past a transfer's start, and stops at its end until the transfer is complete:

    all-gather-start   3 ms over "data"    the links are busy from 0 to 3 ms
    fusion             2 ms of arithmetic  the device is busy from 0 to 2 ms
    all-gather-done                        the device waits: 2 ms of arithmetic, 1 ms of collectives over data
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from jaxlayout.costs.hlo.collectives import CollectiveCall, chain_of
from jaxlayout.costs.hlo.flops import flops_of, unit_of
from jaxlayout.costs.hlo.memory_traffic import memory_traffic
from jaxlayout.costs.hlo.module import Computation, Instruction, Module, Site
from jaxlayout.costs.hlo.opaque import MARKERS
from jaxlayout.hardware import prices
from jaxlayout.hardware.chips import Chip

ARITHMETIC, MEMORY, HOST, LAUNCHES = "arithmetic", "memory traffic", "host transfers", "kernel launches"

_FREE = {
    *("add-dependency", "after-all", "bitcast", "constant", "domain", "get-tuple-element", "opt-barrier"),
    *("parameter", "partition-id", "replica-id", "send", "tuple"),
}
_LIBRARY_PRODUCTS = ("__cublas", "__cudnn$conv")


class _Transfer(NamedTuple):
    cause: str
    resources: Sequence[Hashable]
    seconds: float


class _Clock:
    """One pass through one computation."""

    def __init__(self) -> None:
        self.now = 0.0
        self.spent: dict[str, float] = defaultdict(float)
        self._free_at: dict[Hashable, float] = {}
        self._pending: dict[Hashable, list[tuple[float, str]]] = {}

    def spend(self, cause: str, seconds: float) -> None:
        if seconds > 0:
            self.spent[cause] += seconds
            self.now += seconds

    def book(self, transfer: _Transfer) -> float:
        """Queue a transfer, and give the time at which it is complete."""
        if transfer.seconds == 0:
            return self.now
        end = transfer.seconds + max([self.now, *(self._free_at.get(each, 0.0) for each in transfer.resources)])
        self._free_at.update(dict.fromkeys(transfer.resources, end))
        return end

    def start(self, key: Hashable, transfer: _Transfer) -> None:
        self._pending.setdefault(key, []).append((self.book(transfer), transfer.cause))

    def wait(self, key: Hashable) -> None:
        for end, cause in sorted(self._pending.pop(key, ())):
            self.spend(cause, end - self.now)

    def wait_for_all(self) -> None:
        for key in list(self._pending):
            self.wait(key)


def time_spent(
    module: Module, calls: Mapping[Instruction, CollectiveCall], chip: Chip, links: prices.Links
) -> dict[str, float]:
    """Seconds by what the device is doing or waiting for, longest first."""
    spent = _Player(module, calls, chip, links).play(module.entry, ())
    return dict(sorted(spent.items(), key=lambda item: -item[1]))


class _Player:
    def __init__(
        self, module: Module, calls: Mapping[Instruction, CollectiveCall], chip: Chip, links: prices.Links
    ) -> None:
        self.module, self.calls, self.chip, self.links = module, calls, chip, links

    def play(self, computation: Computation, callers: tuple[Instruction, ...]) -> dict[str, float]:
        clock = _Clock()
        for instruction in computation.instructions.values():
            opcode = instruction.opcode
            if opcode in _FREE or instruction.target in MARKERS:
                continue
            if opcode in ("while", "conditional", "call"):
                for cause, seconds in self._nested(Site(instruction, callers)).items():
                    clock.spend(cause, seconds)
            elif opcode.endswith("-done"):
                clock.wait(instruction.operands[0])
            elif opcode.endswith(("-start", "-update")) or opcode == "recv":
                self._start(clock, instruction)
            else:
                self._run(clock, instruction)
        clock.wait_for_all()
        return clock.spent

    def _nested(self, site: Site) -> dict[str, float]:
        instruction, inside = site.instruction, (*site.callers, site.instruction)
        if instruction.opcode != "while":
            branches = [self.play(body, inside) for body in self.module.bodies(instruction)]
            return max(branches, key=lambda spent: sum(spent.values()))
        known = self.module.trips(site)
        trips = 1 if known is None else known
        total: dict[str, float] = defaultdict(float, {LAUNCHES: prices.launch_seconds(self.chip, trips=trips)})
        for part in ("condition", "body"):
            for cause, seconds in self.play(self.module.callee(instruction, part), inside).items():
                total[cause] += seconds * trips
        return total

    def _start(self, clock: _Clock, instruction: Instruction) -> None:
        """A task whose operands come in later updates begins at the last of them."""
        if any(user.opcode.endswith("-update") for user in instruction.computation.users[instruction]):
            return
        first = instruction
        while first.opcode.endswith("-update") and first.operands:
            first = first.operands[0]
        inside = list(self.module.inside(first))
        transfers = [self._collective(self.calls[each]) for each in inside if each in self.calls]
        for transfer in transfers or self._background_work(instruction, inside):
            clock.start(instruction, transfer)

    def _background_work(self, start: Instruction, inside: Sequence[Instruction]) -> list[_Transfer]:
        """A copy, a slice or a task. Its bytes are those of the result that its end hands over."""
        ends = [user for user in start.computation.users[start] if user.opcode.endswith("-done")]
        if not ends or start.opcode == "recv":
            return []
        operands = start.operands or ends
        source = max(operands, key=lambda operand: sum(array.nbytes for array in operand.arrays))
        updates_in_place = any(each.opcode.startswith("dynamic-update-slice") for each in inside)
        changed = operands[1] if updates_in_place and len(operands) > 1 else ends[0]
        nbytes = sum(array.nbytes for array in changed.arrays)
        origin = (changed if updates_in_place else source).spaces[:1]
        spaces = [*origin, *ends[0].spaces[:1]]
        if "host" in spaces:
            direction = "from the host" if origin == ["host"] else "to the host"
            return [_Transfer(HOST, [direction], prices.host_seconds(self.chip, nbytes))]
        return [
            _Transfer(MEMORY, [MEMORY], prices.memory_seconds(self.chip, nbytes * spaces.count("main"))),
            _Transfer(ARITHMETIC, [ARITHMETIC], self._arithmetic(inside)),
        ]

    def _run(self, clock: _Clock, kernel: Instruction) -> None:
        """A kernel, which may be a collective, or may carry an overlapped TPU collective along."""
        inside = list(self.module.inside(kernel))
        chains = [chain for each in inside if (chain := chain_of(each))]
        targets = {each.target for each in inside}
        blocking = False
        for each in inside:
            if each in self.calls:
                clock.start(chain_of(each) or kernel, self._collective(self.calls[each]))
                blocking = blocking or chain_of(each) is None
        if "AsyncCollectiveDone" in targets:
            for chain in chains:
                clock.wait(chain)
        elif blocking:
            clock.wait(kernel)
        elif "AsyncCollectiveStart" not in targets:
            self._compute(clock, kernel, inside)

    def _compute(self, clock: _Clock, kernel: Instruction, inside: Sequence[Instruction]) -> None:
        moved = memory_traffic(self.module, kernel)
        clock.spend(LAUNCHES, prices.launch_seconds(self.chip, kernels=1))
        ends = {
            ARITHMETIC: clock.now + self._arithmetic(inside),
            MEMORY: clock.book(_Transfer(MEMORY, [MEMORY], prices.memory_seconds(self.chip, moved["main"]))),
            HOST: clock.now + prices.host_seconds(self.chip, moved["host"]),
        }
        bound = max(ends, key=ends.__getitem__)
        clock.spend(bound, ends[bound] - clock.now)

    def _arithmetic(self, instructions: Sequence[Instruction]) -> float:
        """Matrix and vector units work side by side."""
        vector, matrix = 0.0, 0.0
        for instruction in instructions:
            if not (operations := flops_of(instruction)):
                continue
            if (unit := unit_of(instruction)) == "vector":
                vector += prices.vector_seconds(self.chip, operations)
            elif instruction.opcode == "custom-call" and not instruction.target.startswith(_LIBRARY_PRODUCTS):
                matrix += prices.attention_seconds(self.chip, operations)
            else:
                outputs = instruction.arrays[0].size
                matrix += float(prices.matmul_seconds(self.chip, unit, outputs, 1, operations / 2 / outputs))
        return max(vector, matrix)

    def _collective(self, call: CollectiveCall) -> _Transfer:
        link = self.links.joining(call.groups)
        cause = f"collectives over {' × '.join(map(str, call.axes)) or 'all devices'} ({link.name})"
        seconds = prices.seconds(call.kind, call.nbytes, call.group_size, link)
        # A torus has links of its own for each axis. A switch or a network card serves every axis in turn.
        wires = link.name.split(" and ")
        resources = [each for wire in wires for each in (call.axes if wire.startswith("ICI") else [wire])]
        return _Transfer(cause, resources, seconds)
