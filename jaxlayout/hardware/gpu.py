"""GPUs to compile for, from JAX's CUDA plugin, on a machine that has none."""

import importlib.metadata
import os
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from jaxlayout.errors import LayoutError
from jaxlayout.hardware.chips import CHIPS, GPU_SHARE
from jaxlayout.hardware.tpu import has_tpu

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/nvidia0", "/dev/dxg")


class _Architecture(NamedTuple):
    capability: tuple[int, int]
    shared_kib: int
    """Shared memory of one multiprocessor."""
    threads: int
    lanes: int


_TURING = _Architecture((7, 5), 64, 1024, 64)
_AMPERE = _Architecture((8, 0), 164, 2048, 64)
_AMPERE_CARD = _Architecture((8, 6), 100, 1536, 128)
_ADA = _Architecture((8, 9), 100, 1536, 128)
_HOPPER = _Architecture((9, 0), 228, 2048, 128)
_BLACKWELL = _Architecture((10, 0), 228, 2048, 128)
_BLACKWELL_ULTRA = _Architecture((10, 3), 228, 2048, 128)
_BLACKWELL_CARD = _Architecture((12, 0), 100, 1536, 128)


class _Board(NamedTuple):
    device_kind: str
    architecture: _Architecture
    multiprocessors: int
    gigahertz: float
    l2_mib: int


_BOARDS = {
    "t4": _Board("Tesla T4", _TURING, 40, 1.59, 4),
    "l4": _Board("NVIDIA L4", _ADA, 58, 2.04, 48),
    "a10g": _Board("NVIDIA A10G", _AMPERE_CARD, 80, 1.71, 6),
    "l40s": _Board("NVIDIA L40S", _ADA, 142, 2.52, 96),
    "rtx-4090": _Board("NVIDIA GeForce RTX 4090", _ADA, 128, 2.52, 72),
    "rtx-pro-6000": _Board("NVIDIA RTX PRO 6000 Blackwell", _BLACKWELL_CARD, 188, 2.6, 128),
    "a100-pcie-40gb": _Board("NVIDIA A100-PCIE-40GB", _AMPERE, 108, 1.41, 40),
    "a100-pcie": _Board("NVIDIA A100 80GB PCIe", _AMPERE, 108, 1.41, 40),
    "a100-40gb": _Board("NVIDIA A100-SXM4-40GB", _AMPERE, 108, 1.41, 40),
    "a100": _Board("NVIDIA A100-SXM4-80GB", _AMPERE, 108, 1.41, 40),
    "h100-pcie": _Board("NVIDIA H100 PCIe", _HOPPER, 114, 1.755, 50),
    "h100-nvl": _Board("NVIDIA H100 NVL", _HOPPER, 132, 1.78, 50),
    "h100": _Board("NVIDIA H100 80GB HBM3", _HOPPER, 132, 1.98, 50),
    "h200-nvl": _Board("NVIDIA H200 NVL", _HOPPER, 132, 1.78, 50),
    "h200": _Board("NVIDIA H200", _HOPPER, 132, 1.98, 50),
    "gh200-144gb": _Board("NVIDIA GH200 144G HBM3e", _HOPPER, 132, 1.98, 50),
    "gh200": _Board("NVIDIA GH200 480GB", _HOPPER, 132, 1.98, 50),
    "b200": _Board("NVIDIA B200", _BLACKWELL, 148, 1.965, 126),
    "gb200": _Board("NVIDIA GB200", _BLACKWELL, 152, 2.062, 129),
    "b300": _Board("NVIDIA B300", _BLACKWELL_ULTRA, 148, 2.032, 126),
}


def devices(chip: str, shape: tuple[int, ...], nodes: int) -> list[Any]:
    """``shape[0]`` GPUs in each of ``nodes``."""
    if not any("cuda" in plugin.name for plugin in importlib.metadata.entry_points(group="jax_plugins")):
        raise LayoutError(
            f"Compiling for {chip} needs JAX's CUDA plugin, which runs on Linux without a GPU. "
            f'Install jaxlayout\'s "gpu" extra, or run: pip install "jax[cuda12]=={jax.__version__}"'
        )
    # With no driver the plugin fails to load, unless it is told that nothing will run on a GPU.
    if not jax.config.jax_platforms and not any(map(os.path.exists, _DRIVER_FILES)):
        jax.config.update("jax_platforms", "tpu,cpu" if has_tpu() else "cpu")
    layout = f"{nodes}x1x{shape[0]}"  # NVLink domains × hosts in each × GPUs in each
    try:
        return list(topologies.get_topology_desc(chip, "cuda", target_config=_target(chip), topology=layout).devices)
    except (jax.errors.JaxRuntimeError, NotImplementedError) as error:
        raise LayoutError(
            f"The CUDA plugin cannot describe {chip}. On a machine with no GPU, call make_mesh before any other use of "
            f'JAX, or set JAX_PLATFORMS=cpu; and use the plugin of "jax[cuda12]=={jax.__version__}". It says: {error}'
        ) from None


def _target(name: str) -> str:
    """XLA's ``GpuTargetConfigProto``, as text."""
    chip, board = CHIPS[name], _BOARDS[name]
    (major, minor), shared_kib, threads, lanes = board.architecture
    reserved_kib = 1 if major >= 8 else 0
    return f"""
        gpu_device_info {{
          cuda_compute_capability {{ major: {major} minor: {minor} }}
          core_count: {board.multiprocessors} fpus_per_core: {lanes} clock_rate_ghz: {board.gigahertz}
          device_memory_size: {round(chip.memory / GPU_SHARE)} memory_bandwidth: {round(chip.memory_bandwidth)}
          l2_cache_size: {board.l2_mib * 2**20}
          shared_memory_per_core: {shared_kib * 1024} shared_memory_per_block: 49152
          shared_memory_per_block_optin: {(shared_kib - reserved_kib) * 1024}
          threads_per_core_limit: {threads} threads_per_block_limit: 1024 threads_per_warp: 32
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        }}
        platform_name: "CUDA"
        dnn_version_info {{ major: 9 minor: 10 }}
        runtime_version {{ major: 12 minor: 9 }}
        device_description_str: "{board.device_kind}"
    """
