"""What one device holds, computes and moves. To add a chip, add a row here; docs/hardware.md gives each source."""

import dataclasses
import math
import numbers
import re
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax

from jaxlayout.errors import LayoutError, integer, listing
from jaxlayout.hardware.achieved import AMPERE, AT_PEAK, BLACKWELL, HOPPER, Achieved

_MIB = 2**20

GPU_SHARE = 0.75
"""The share of a GPU's memory that JAX takes, unless ``XLA_CLIENT_MEM_FRACTION`` says otherwise."""


@dataclass(frozen=True)
class Chip:
    """The peak figures of one JAX device, for ``chip=``. Bandwidths are bytes per second in one direction.

    One that you make is priced at those peaks. ``Chip.like`` keeps what is known of a listed chip's real rates.

    >>> Chip("mine", memory=24e9, flops=165e12, memory_bandwidth=1e12, link_bandwidth=32e9, node_size=4).memory
    24000000000
    """

    name: str
    memory: int
    """Bytes that a program may use; 0 sets no limit."""
    flops: float
    """Dense matmul operations per second, on 16-bit floats."""
    memory_bandwidth: float
    """Between the device's main memory and its cores."""
    link_bandwidth: float
    """What a chip receives in a ring: over both links of one torus dimension, or over all of its NVLinks."""
    link_latency: float = 1e-6
    """Seconds per hop."""
    device_kind: str = ""
    """A regular expression for the whole of JAX's ``device.device_kind``."""
    _: KW_ONLY
    node_size: int | None = None
    """The most GPUs in a node. None for chips that are joined in a torus."""
    nvlink_size: int | None = None
    """How many neighbours NVLink joins, if not the whole node. The others are reached at ``host_bandwidth``."""
    host_bandwidth: float = 16e9
    """To and from the host's memory, usually over PCIe."""
    network_bandwidth: float = 12.5e9
    """What one device receives from other slices or nodes."""
    network_latency: float = 10e-6
    """Seconds per hop between slices or nodes."""
    float32_flops: float | None = None
    """Matmuls on float32 at JAX's default precision. This and the next two are ``flops`` if not given."""
    float8_flops: float | None = None
    int8_flops: float | None = None
    exact_flops: float | None = None
    """Matmuls on float32 at ``precision="highest"``. If not given, a sixth of ``flops``, as on a TPU."""
    vector_flops: float | None = None
    """Elementwise operations and reductions. If not given, a 32nd of ``flops``."""
    kernel_latency: float = 0.0
    """Seconds to start one kernel."""
    achieved: Achieved = dataclasses.field(default=AT_PEAK, repr=False)
    """The shares of these peaks that real kernels and collectives reach. Take it from a listed chip, or leave it."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not isinstance(self.device_kind, str):
            raise LayoutError(f"A Chip's name and device_kind must be text, not {self.name!r}, {self.device_kind!r}.")
        if not isinstance(self.achieved, Achieved):
            raise LayoutError(
                f'achieved must be a listed chip\'s, as Chip.like("h100").achieved is, not {self.achieved!r}.'
            )
        for field in dataclasses.fields(self):
            value, what = getattr(self, field.name), f"{field.name} of the chip {self.name!r}"
            if field.type in (str, Achieved) or (value is None and field.default is None):
                continue
            if field.name.endswith("_size"):
                integer(value, what, 1)
            else:
                _check_number(what, value, may_be_zero=field.name.endswith(("memory", "latency")))
        object.__setattr__(self, "memory", int(self.memory))

    @staticmethod
    def like(chip: "str | Chip", **changes: Any) -> "Chip":
        """A listed chip with some figures changed, such as your cloud's network.

        >>> Chip.like("h100", network_bandwidth=25e9).network_bandwidth
        25000000000.0
        """
        names = [field.name for field in dataclasses.fields(Chip)]
        if unknown := [name for name in changes if name not in names]:
            raise LayoutError(f"A Chip has no {listing(unknown)}. Its figures are {', '.join(names)}.")
        return dataclasses.replace(named(chip), **changes)

    def at_peak(self) -> "Chip":
        """The same chip, priced as if everything ran at its peaks."""
        return dataclasses.replace(self, achieved=AT_PEAK)

    def flops_for(self, kind: str) -> float:
        """The peak for "vector" work, or for matmuls that are "half", "float32", "float8", "int8" or "exact"."""
        rates = {
            "half": self.flops,
            "float32": self.float32_flops or self.flops,
            "float8": self.float8_flops or self.flops,
            "int8": self.int8_flops or self.flops,
            "exact": self.exact_flops or self.flops / 6,
            "vector": self.vector_flops or self.flops / 32,
        }
        return rates[kind]


def _check_number(what: str, value: Any, may_be_zero: bool) -> None:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 0 <= value < math.inf or (value == 0 and not may_be_zero):
        raise LayoutError(f"{what} must be a positive number, in bytes, operations and seconds, not {value!r}.")


def _tpu(name: str, kind: str, mebibytes: int, flops: float, hbm: float, ici: float, dcn: float, **rest: Any) -> Chip:
    return Chip(name, mebibytes * _MIB, flops, hbm, ici, 0.5e-6, kind, network_bandwidth=dcn, **rest)


def _gpu(name: str, kind: str, total: int, flops: float, hbm: float, link: float, core: float, **rest: Any) -> Chip:
    """``total`` is all of the memory, and ``core`` the float32 peak outside the tensor cores."""
    usual: dict[str, Any] = {
        "node_size": 8,
        "host_bandwidth": 64e9,
        "network_bandwidth": 50e9,
        "float32_flops": flops / 2,
        "float8_flops": 2 * flops,
        "int8_flops": 2 * flops,
        "exact_flops": core,
        "vector_flops": core / 2,  # the peak counts a fused multiply-add as two operations
        "kernel_latency": 1.5e-6,
        "achieved": HOPPER,
    }
    kind = rf".*\b{kind}\b(?!.*MIG).*"
    return Chip(name, int(GPU_SHARE * total), flops, hbm, link, 3.4e-6, kind, **(usual | rest))


_SHARED_NETWORK = 100e9 / 8 / 8
"""Hosts of small GPUs have one network card, of about 100 Gb/s, for up to eight of them."""

_A100: dict[str, Any] = {"host_bandwidth": 32e9, "network_bandwidth": 25e9, "float8_flops": None, "achieved": AMPERE}
_T4: dict[str, Any] = {"float8_flops": None, "float32_flops": 8.1e12}
_GRACE: dict[str, Any] = {"host_bandwidth": 450e9}
_B200: dict[str, Any] = {"achieved": BLACKWELL}
_GB200: dict[str, Any] = {**_B200, "node_size": 72, "host_bandwidth": 225e9}
_B300: dict[str, Any] = {**_B200, "network_bandwidth": 100e9}


def _card(
    name: str, kind: str, mebibytes: int, flops: float, rate: float, pcie: float, core: float, **rest: Any
) -> Chip:
    """A GPU with no NVLink. Nothing was found on such cards' achieved rates, so they borrow the A100's."""
    usual = {"nvlink_size": 1, "host_bandwidth": pcie, "network_bandwidth": _SHARED_NETWORK, "achieved": AMPERE}
    return _gpu(name, kind, mebibytes * _MIB, flops, rate, pcie, core, **(usual | rest))


# fmt: off
_TABLE = (
    #    name     device_kind       MiB    FLOP/s   HBM      ICI    DCN
    _tpu("v4",    "TPU v4",         31484, 275e12,  1.2e12,  90e9,  6.25e9),
    _tpu("v5e",   "TPU v5(e| lite)", 16125, 197e12, 0.81e12, 100e9, 3.125e9, int8_flops=394e12),
    _tpu("v5p",   "TPU v5p?",       98024, 459e12,  2.8e12,  200e9, 6.25e9, int8_flops=918e12),
    _tpu("v6e",   "TPU v6(e| lite)", 31991, 920e12, 1.6e12,  200e9, 12.5e9, int8_flops=1840e12, host_bandwidth=32e9),
    # A TPU7x chip is two devices. They share its ICI links, and have half of everything else.
    _tpu("tpu7x", "TPU7x?",         97012, 1153e12, 3.69e12, 200e9, 6.25e9, float8_flops=2307e12),
    # Of two rows that match a device, the first wins.
    #     name            device_kind         MiB    FLOP/s  memory    PCIe  float32
    _card("t4",           "T4",               14930, 65e12,  0.32e12,  16e9, 8.1e12, **_T4),
    _card("l4",           "L4",               22559, 121e12, 0.3e12,   32e9, 30.3e12),
    _card("a10g",         "A10G",             22563, 70e12,  0.6e12,   32e9, 31.2e12, float8_flops=None),
    _card("l40s",         "L40S",             45146, 362e12, 0.864e12, 32e9, 91.6e12),
    _card("rtx-4090",     "RTX 4090(?! (D|Laptop))", 24072, 165e12, 1.008e12, 32e9, 82.6e12, int8_flops=660e12),
    _card("rtx-pro-6000", "RTX PRO 6000",     96338, 500e12, 1.792e12, 64e9, 125e12),
    #    name         device_kind    bytes         FLOP/s   HBM       link   float32
    _gpu("a100-pcie-40gb", "A100-PCIE-40GB", 42298834944, 312e12, 1.555e12, 32e9, 19.5e12, nvlink_size=1, **_A100),
    _gpu("a100-pcie", "A100.*PCI[Ee]", 85100068864, 312e12, 1.935e12, 32e9,  19.5e12, nvlink_size=1, **_A100),
    _gpu("a100-40gb", "A100.*40GB",  42298834944,  312e12,  1.555e12, 300e9, 19.5e12, **_A100),
    _gpu("a100",      "A100",        85100068864,  312e12,  2.0e12,   300e9, 19.5e12, **_A100),
    _gpu("h100-pcie", "H100 PCIe",   84942979072,  757e12,  2.04e12,  64e9,  51e12, nvlink_size=1),
    _gpu("h100-nvl",  "H100 NVL",    95830 * _MIB, 835e12,  3.9e12,   300e9, 60e12, nvlink_size=2),
    _gpu("h100",      "H100",        84942979072,  990e12,  3.35e12,  450e9, 67e12),
    _gpu("h200-nvl",  "H200 NVL",    150109880320, 835e12,  4.8e12,   450e9, 60e12, nvlink_size=4),
    _gpu("h200",      "H200",        150109880320, 990e12,  4.8e12,   450e9, 67e12),
    _gpu("gh200-144gb", "GH200 144GB?", 150109880320, 990e12, 4.8e12, 450e9, 67e12, node_size=2, **_GRACE),
    _gpu("gh200",     "GH200",       97871 * _MIB, 990e12,  4.0e12,   450e9, 67e12, node_size=4, **_GRACE),
    _gpu("b200",      "B200",        191502876672, 2250e12, 8e12,     900e9, 74e12, **_B200),
    _gpu("gb200",     "GB200",       197897617408, 2400e12, 7.93e12,  900e9, 80e12, **_GB200),
    _gpu("b300",      "B300",        287416123392, 2300e12, 7.67e12,  900e9, 77e12, **_B300),
)
# fmt: on

CHIPS = {chip.name: chip for chip in _TABLE}

CPU = Chip("cpu", 0, 5e10, 2e10, 5e9, 1e-6, "cpu", exact_flops=5e10, vector_flops=5e10)
"""Round figures for one core, so that a plan for CPU devices weighs arithmetic against copying. It sets no limit."""


def of_kind(device_kind: str) -> Chip | None:
    """The chip behind a JAX device, or None for a CPU or a chip that is not in the table.

    >>> of_kind("TPU v5 lite").name, of_kind("cpu")
    ('v5e', None)
    """
    return next((chip for chip in CHIPS.values() if re.fullmatch(chip.device_kind, device_kind)), None)


def named(chip: "str | Chip") -> Chip:
    """What a ``chip`` argument means: a ``Chip``, a name in any case, or a ``device_kind``."""
    if isinstance(chip, Chip):
        return chip
    found = (CHIPS.get(chip.lower()) or of_kind(chip)) if isinstance(chip, str) else None
    if found is None:
        raise LayoutError(
            f"There are no figures for the chip {chip!r}. Use one of {', '.join(CHIPS)}, or give your own as a Chip. "
            'To compile for a slice such as "v5e-8", pass it as topology= to make_mesh.'
        )
    return found


def of_device(device: Any) -> Chip | None:
    """A device's own figures. A GPU of this process is asked how much of its memory JAX has taken."""
    if device.platform == "cpu":
        return CPU
    chip, limit = of_kind(device.device_kind), gpu_limit(device)
    return dataclasses.replace(chip, memory=limit) if chip and limit else chip


def within_limit(chip: Chip, device: Any) -> Chip:
    """A named chip with a real GPU's limit. Another chip than the GPU's own, or the user's, keeps a smaller memory."""
    limit = gpu_limit(device)
    if not limit:
        return chip
    stands_for_it = chip in CHIPS.values() and of_kind(device.device_kind) in (chip, None)
    return dataclasses.replace(chip, memory=limit if stands_for_it else min(chip.memory or limit, limit))


def gpu_limit(device: Any) -> int | None:
    """The bytes that JAX may use on a GPU of this process; None for any other device."""
    if device.platform != "gpu" or device not in jax.local_devices():
        return None
    return (device.memory_stats() or {}).get("bytes_limit")


def figures_for(device: Any, chip: "str | Chip | None" = None) -> Chip:
    """The figures to price with: those of a ``chip`` argument, or else the device's own."""
    found = of_device(device) if chip is None else within_limit(named(chip), device)
    if found is None:
        raise LayoutError(
            f"There are no figures for {device.device_kind!r}. Pass memory=, and as chip= the nearest of "
            f"{', '.join(CHIPS)}; or give your own figures as a Chip."
        )
    return found
