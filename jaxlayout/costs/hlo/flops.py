"""The arithmetic of a compiled program on one device. A multiply-add is two operations."""

import math
import re

import numpy as np

from jaxlayout.costs.hlo.module import ArrayType, Instruction, Module, Occurrence, integers
from jaxlayout.graph.kernels.cudnn import attention_flops

ELEMENTWISE = {
    *("add", "subtract", "multiply", "divide", "remainder", "negate", "abs", "maximum", "minimum", "clamp", "power"),
    *("exponential", "exponential-minus-one", "log", "log-plus-one", "logistic", "sqrt", "rsqrt", "cbrt", "erf"),
    *("sine", "cosine", "tan", "tanh", "atan2", "fma"),
}
STAND_IN = "jaxlayout_stand_in"
"""The custom call that takes the place of a kernel which needs its device to compile."""
_CUDNN_ROLES = {"BackwardInput": (2, 1, 0), "BackwardFilter": (0, 2, 1)}
"""Where the forward convolution's input, kernel and output are, among a call's two operands and its result."""


def arithmetic(module: Module) -> list[Occurrence[int]]:
    """Every instruction that computes in floating point, or multiplies matrices."""
    return module.runs(lambda site: flops_of(site.instruction) or None, float)


def unit_of(instruction: Instruction) -> str:
    """Which of a chip's peaks applies to an instruction's arithmetic, as ``Chip.flops_for`` names them."""
    if instruction.opcode not in ("dot", "convolution", "custom-call"):
        return "vector"
    types = {operand.arrays[0].dtype for operand in instruction.operands[:2]}
    if "f32" in types or types & {"f64", "c64", "c128"}:
        precision = instruction.find(r'operand_precision(?:=\{|\\?":\[)([^\]}]*)')
        return "exact" if "highest" in precision.lower() or "f32" not in types else "float32"
    if all(dtype.startswith(("f8", "f4")) for dtype in types):
        return "float8"
    return "int8" if types <= {"s8", "u8", "s4", "u4"} else "half"


def flops_of(instruction: Instruction) -> int:
    """The operations of one instruction, leaving out any that it calls."""
    opcode, target = instruction.opcode, instruction.target
    if opcode in ELEMENTWISE or opcode == "reduce" or is_cumulative(instruction):
        array = (instruction if opcode in ELEMENTWISE else instruction.operands[0]).arrays[0]
        return array.size if array.dtype.startswith(("f", "bf", "c")) else 0
    if opcode == "reduce-window":
        window = integers(instruction.find(r"window=\{size=([\dx]+)"))
        result = instruction.arrays[0]
        return result.size * math.prod(window) if result.dtype.startswith(("f", "bf")) else 0
    if opcode == "dot" or (opcode == "custom-call" and target.startswith("__cublas")):
        contracted = integers(instruction.find(r"lhs_contracting_dim(?:s=\{|ensions\\?\":\[)([^\]}]*)"))
        left = instruction.operands[0].arrays[0]
        return 2 * instruction.arrays[0].size * math.prod(left.shape[dim] for dim in contracted)
    if opcode == "convolution" or target.startswith("__cudnn$conv"):
        arrays = [each.arrays[0] for each in (*instruction.operands[:2], instruction)]
        roles = _CUDNN_ROLES.get(target.removeprefix("__cudnn$conv"), (0, 1, 2))
        return _convolution(instruction, *(arrays[role] for role in roles))
    if target.startswith("__cudnn$fmha"):
        return _attention(instruction)
    if target in (STAND_IN, "tpu_custom_call"):  # the second is Pallas's, which may have a cost estimate
        return int(instruction.find(r'\bflops\\?"? ?[=:] ?\\?"?(\d+)') or 0)
    return 0


def _attention(call: Instruction) -> int:
    """cuDNN's configuration has the shape of the scores."""
    batch, heads, queries, keys = integers(call.find(r'intermediate_tensor_shape.*?"dimensions\\?": ?\[([^\]]*)'))
    query, _, value = (operand.arrays[0].shape for operand in call.operands[:3])
    window = int(call.find(r'sliding_window_length\\?": ?(\d+)') or 0)
    causal, backward = "CAUSAL" in call.find(r'mask_type\\?": ?\\?"(\w+)'), "Backward" in call.target
    pairs, widths = (batch, heads, queries, keys), (query[-1], value[-1])
    return int(attention_flops(pairs, widths, causal=causal, window=window, backward=backward))


def is_cumulative(instruction: Instruction) -> bool:
    """Whether it is a ``cumsum`` or the like, as the GPU compiler writes one. A ``lax.scan`` is a ``while``."""
    return instruction.opcode == "scan" and instruction.attribute("is_associative") == "true"


def _convolution(instruction: Instruction, image: ArrayType, kernel: ArrayType, result: ArrayType) -> int:
    """Only taps that meet real input count. TPU writes every batched matmul as a convolution that is mostly holes."""
    labels = re.split(r"_|->", instruction.attribute("dim_labels"))
    inputs, taps, outputs = (
        dict(zip(n, a.shape, strict=True)) for n, a in zip(labels, (image, kernel, result), strict=True)
    )
    window = dict(item.split("=") for item in instruction.find(r"window=\{([^}]*)").split())
    total = 2 * outputs["b"] * outputs["f"] * taps["i"]
    for dim in filter(str.isdigit, taps):
        stride, holes, spread, padding = (
            int(window[key].split("x")[int(dim)].partition("_")[0]) if key in window else default
            for key, default in (("stride", 1), ("lhs_dilate", 1), ("rhs_dilate", 1), ("pad", 0))
        )
        few, many = sorted((np.arange(outputs[dim]) * stride - padding, np.arange(taps[dim]) * spread), key=len)
        reached = (many + offset for offset in few)
        total *= sum(int(((at >= 0) & (at < inputs[dim] * holes) & (at % holes == 0)).sum()) for at in reached)
    return total
