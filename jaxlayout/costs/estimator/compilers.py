"""What differs between XLA's back ends."""

from typing import NamedTuple


class Compiler(NamedTuple):
    fuses_into: frozenset[str]
    """Which kernels take light ops in: "products", "reductions". The others need their operands in memory."""
    is_eager: bool
    """Whether it fuses every cheap op into each of its readers, and runs each kernel as soon as its operands exist.

    Otherwise it fuses where that saves memory traffic, and keeps about the program's order.
    """
    slack: float
    """The compiled temporaries, as a multiple of the estimate's. ``benchmarks/estimates.py`` fits this and the rest."""
    traffic: float
    """The compiled kernels' memory traffic, as a multiple of the estimate's."""
    overlap: float
    """The share of the kernels' time that can hide a weight's gather or a gradient's reduction."""


_COMPILERS = {
    "cpu": Compiler(frozenset(), is_eager=True, slack=1.0, traffic=1.0, overlap=0.0),
    "gpu": Compiler(frozenset({"reductions"}), is_eager=False, slack=1.1, traffic=0.9, overlap=0.25),
    "tpu": Compiler(frozenset({"products", "reductions"}), is_eager=False, slack=1.0, traffic=1.0, overlap=0.25),
}


def compiler_of(platform: str) -> Compiler:
    return _COMPILERS.get(platform, _COMPILERS["gpu"])
