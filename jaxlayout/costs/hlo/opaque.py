"""What the reader does not understand. An instruction is understood only if it is listed here or was counted."""

from collections.abc import Container

from jaxlayout.costs.hlo.collectives import is_between_slices
from jaxlayout.costs.hlo.flops import ELEMENTWISE, STAND_IN, flops_of, is_cumulative
from jaxlayout.costs.hlo.module import Instruction, Module, Occurrence, Site
from jaxlayout.hardware.prices import KINDS

_STRUCTURE = {
    *("add-dependency", "after-all", "async", "call", "conditional", "constant", "domain", "fusion"),
    *("get-dimension-size", "get-tuple-element", "opt-barrier", "parameter", "partition-id", "replica-id"),
    *("set-dimension-size", "tuple", "while"),
}
_MOVES = {
    *("bitcast", "bitcast-convert", "broadcast", "concatenate", "copy", "dynamic-reshape", "dynamic-slice"),
    *("dynamic-update-slice", "gather", "iota", "pad", "reshape", "reverse", "scatter", "slice", "transpose"),
}
_BOUND_BY_MEMORY = {
    *("and", "ceil", "compare", "complex", "convert", "count-leading-zeros", "floor", "imag", "is-finite", "mulhi"),
    *("not", "or", "popcnt", "real", "reduce-precision", "rng", "rng-bit-generator", "rng-get-and-update-state"),
    *("round-nearest-afz", "round-nearest-even", "select", "select-and-scatter", "shift-left"),
    *("shift-right-arithmetic", "shift-right-logical", "sign", "sort", "stochastic-convert", "topk", "xor"),
}
"""These do no floating-point arithmetic to speak of. Their time is that of their memory traffic."""
_COUNTED = {"convolution", "dot", "reduce", "reduce-window", *ELEMENTWISE, *KINDS}
_KNOWN = _STRUCTURE | _MOVES | _BOUND_BY_MEMORY | _COUNTED

MARKERS = {
    *("AllocateBuffer", "AssumeGatherIndicesInBound", "AsyncCollectiveDone", "AsyncCollectiveStart", "ConcatBitcast"),
    *("GatherScatterIndicesBitpacked", "MoveToDevice", "MoveToHost", "NopReturnToken", "SliceId", "ZeroCrop"),
}
"""Custom calls that are the compiler's notes to itself, and do no work."""
_KNOWN_CALLS = {*MARKERS, "TopK", "X64Combine", "X64SplitHigh", "X64SplitLow"}


def opaque(module: Module, collectives: Container[Instruction]) -> list[Occurrence[str]]:
    """The instructions whose arithmetic or traffic may be missing from the figures, each with a name for it."""

    def look(site: Site) -> str | None:
        instruction = site.instruction
        opcode = instruction.opcode.removesuffix("-start")
        if instruction in collectives or opcode in _KNOWN or opcode.endswith(("-update", "-done")):
            return None
        if is_cumulative(instruction):
            return None
        if opcode == "custom-call":
            understood = instruction.target in _KNOWN_CALLS or flops_of(instruction) or module.bodies(instruction)
            return None if understood else instruction.target
        if opcode == "send" and (is_between_slices(instruction) or not instruction.attribute("is_host_transfer")):
            return None  # its receive speaks for both
        return "a transfer through the host" if opcode in ("send", "recv") else opcode

    return module.runs(look, lambda _: 1)


def stand_ins(module: Module) -> list[Occurrence[str]]:
    """The instructions that were compiled in a kernel's place, each with the kernel's name."""

    def look(site: Site) -> str | None:
        return site.instruction.find(r'kernel = "([^"]*)') if site.instruction.target == STAND_IN else None

    return module.runs(look, lambda _: 1)


def expanded_ragged_dots(module: Module) -> list[Occurrence[str]]:
    """The dense products that the compiler made of a ``ragged_dot``, in which every row meets every group's matrix."""

    def look(site: Site) -> str | None:
        instruction = site.instruction
        is_dense = instruction.opcode == "dot" or instruction.target.startswith("__cublas")
        is_ragged = is_dense and "ragged_dot" in instruction.find(r'op_name="([^"]*)')
        return "ragged_dot" if is_ragged and "grouped" not in instruction.target.lower() else None

    return module.runs(look, lambda _: 1)
