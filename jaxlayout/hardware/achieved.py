"""How much of its peaks a chip reaches. docs/hardware.md gives each figure's source.

All but the last two fields come from published timings of single kernels and collectives. Those two are fitted to
whole training runs, by ``python -m benchmarks.published``.
"""

from typing import NamedTuple


class Achieved(NamedTuple):
    """The defaults lose nothing, so that a chip with no measurements is priced at its peaks."""

    matmul: float = 1
    """The share of the peak that a large matmul on 16-bit floats reaches."""
    other_matmul: float = 1
    """The same on float32 and on 8-bit types."""
    ramp: int = 0
    """Filling the pipeline and writing the result cost as much as this many more contracted elements."""
    least_outputs: int = 0
    """A matmul with fewer results than this leaves cores idle, and takes as long as one with this many."""
    attention: float = 1
    """The share of the peak in fused causal attention, forward and backward, at about 4,096 tokens."""
    memory: float = 1
    launch: float = 0
    """The seconds of a kernel that does next to nothing, where they are more than ``Chip.kernel_latency``."""
    nvlink: float = 1
    """NCCL's bus bandwidth on a ring, as a share of the link's. Likewise the next two."""
    pcie: float = 1
    network: float = 1
    sustained: float = 1
    """A matmul's or an attention's rate in a long run, over its rate when it is timed alone."""
    streaming: float = 1
    """The same for a kernel that is bound by memory."""


AT_PEAK = Achieved()

# fmt: off
#                    matmul other ramp outputs attention memory launch NVLink PCIe  network sustained streaming
AMPERE =    Achieved(0.88,  0.88, 120, 2**19,  0.58,     0.95,  9e-6,  0.77,  0.63, 0.94,   0.84,     1)
HOPPER =    Achieved(0.82,  0.72, 120, 2**19,  0.50,     0.95,  6e-6,  0.82,  0.63, 0.94,   0.76,     0.86)
BLACKWELL = Achieved(0.69,  0.69, 170, 2**20,  0.50,     0.96,  6e-6,  0.60,  0.63, 0.94,   1,        1)
# fmt: on
